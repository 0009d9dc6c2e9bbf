"""`treadle status`"""

import click

from treadle import App
from treadle.app import context_of
from treadle.cli.connect import with_app
from treadle.cli.logs import printable
from treadle.cli.output import json_option, print_json
from treadle.jobs.failures import FailedJobReader
from treadle.jobs.problems import read_problems


@click.command("status")
@json_option
@with_app
def show_problems(app: App, as_json: bool) -> None:
    """List what needs attention, as the dashboard's overview does."""
    problems = read_problems(context_of(app), app.queues(), app.warnings(), FailedJobReader(is_bounded=False)).problems
    for each in problems:
        if as_json:
            print_json(each)
            continue
        lines = [each.detail]
        if each.at:
            lines.append(f"Last seen at {each.at:%Y-%m-%d %H:%M:%S} UTC.")
        if each.about:
            lines.append(", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in each.about.items()))
        click.secho(printable(each.title).replace("\n", " "), bold=True)
        for line in lines:
            click.echo("  " + printable(line).replace("\n", " "))
    if not problems and not as_json:
        click.echo("Nothing needs attention.")
