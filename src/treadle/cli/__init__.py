"""The `treadle` command."""

from typing import Any

import click

from treadle.cli.migrate import migrate
from treadle.cli.worker import worker
from treadle.model.errors import TreadleError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TreadleError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, commands=[migrate, worker], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="treadle")
def main() -> None:
    """Treadle, a typed and durable job queue."""
