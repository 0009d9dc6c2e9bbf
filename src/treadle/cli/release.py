"""`treadle release`"""

import click

from treadle import App
from treadle.cli.connect import with_app
from treadle.cli.logs import printable


@click.command()
@click.argument("tasks", nargs=-1, required=True)
@with_app
def release(app: App, tasks: tuple[str, ...]) -> None:
    """Free task names that a named app holds, for another app to take."""
    if not (released := app.release(*tasks)):
        raise click.ClickException("No app holds any of these task names.")
    click.echo(printable(f"Released {', '.join(released)}."))
