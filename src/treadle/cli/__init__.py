"""The `treadle` command."""

import io
import sys
from typing import Any

import click

from treadle import TreadleError
from treadle.cli.connect import store_options
from treadle.cli.dashboard import dashboard
from treadle.cli.enqueue import enqueue
from treadle.cli.ignored import refuse_repeats
from treadle.cli.jobs import jobs
from treadle.cli.limits import limits
from treadle.cli.logs import printable
from treadle.cli.migrate import migrate
from treadle.cli.problems import show_problems
from treadle.cli.release import release
from treadle.cli.schedules import schedules
from treadle.cli.status import health, queues, stats, workers
from treadle.cli.tasks import tasks
from treadle.cli.transfer import copy, export, import_, unseal
from treadle.cli.worker import worker


class _Commands(click.Group):
    """The command group, which prints Treadle's errors and usage errors as one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # which is on while a shell completes a word
            refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TreadleError as error:
            raise click.ClickException(printable(str(error))) from error
        except click.UsageError as error:
            if not isinstance(error, click.exceptions.NoArgsIsHelpError):
                error.ctx = None  # with no context, it prints one line
            raise


@click.group(
    cls=_Commands,
    commands=[
        copy,
        dashboard,
        enqueue,
        export,
        health,
        import_,
        jobs,
        limits,
        migrate,
        queues,
        release,
        schedules,
        stats,
        show_problems,
        tasks,
        unseal,
        worker,
        workers,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@store_options
@click.version_option(package_name="treadle")
def main(**where: str | None) -> None:
    """Treadle, a typed and durable job queue."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe's encoding lacks most characters
