"""`treadle jobs logs`"""

import click

from treadle import App
from treadle.cli.connect import with_app
from treadle.cli.logs import printable
from treadle.cli.output import json_option, print_json
from treadle.jobs.job import follow_logs


@click.command()
@click.argument("id")
@click.option("--follow", "-f", is_flag=True, help="Print new lines too, until the job has finished.")
@json_option
@with_app
def logs(app: App, id: str, follow: bool, as_json: bool) -> None:
    """Print what a job has logged."""
    job, line = app.job(id), None
    for line in follow_logs(job) if follow else job.logs():
        if as_json:
            print_json(line)
        else:
            text = f"{line.at:%Y-%m-%d %H:%M:%S} UTC #{line.attempt} {line.level} {line.logger}: {line.message}"
            click.echo(printable(text).replace("\n", "\n    "))  # so that no message passes for a line of its own
    if line is None:
        click.echo("The job has no log lines. They are kept only for a task with logs=True.", err=True)
