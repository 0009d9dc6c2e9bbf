"""`treadle tasks`: each task's history."""

import click

from treadle import App
from treadle.app import context_of
from treadle.cli import parsing
from treadle.cli.connect import with_app
from treadle.cli.output import json_option, print_json, print_table
from treadle.jobs.history import Comparison, compare_tasks
from treadle.jobs.history_summary import FIGURES, SORTS, duration_text, rate_text, ratio, sort_tasks, trend
from treadle.model.errors import suggest

_TIMES = [name for name in FIGURES if "-" in name]
_HEADINGS = (
    *("Task", "Completed", "Throughput", "Failed", "Retried"),
    *(name.replace("-", " ").capitalize() for name in _TIMES),
    "Note",
)


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--span", callback=parsing.duration, default="1d", metavar="DURATION", help="Up to 30d. The default is 1d."
)
@click.option("--sort", type=click.Choice(SORTS, case_sensitive=False), default="task", help="Highest first.")
@json_option
@with_app
def tasks(app: App, names: tuple[str, ...], span: float, sort: str, as_json: bool) -> None:
    """Show each task's throughput, failures, run time and wait, and how it compares with the span before."""
    context = context_of(app)
    found = sort_tasks(compare_tasks(context, span), sort)
    wanted, known = [context.aliases.current(name.strip()) for name in names], [each.latest.task for each in found]
    for name in wanted:
        if name not in known:
            raise click.ClickException(f"There is no task {name!r}.{suggest(name, known)}")
    found = [each for each in found if each.latest.task in wanted or not wanted]
    if as_json:
        for latest, before in found:
            print_json({**vars(latest), "before": before})
    else:
        print_table(_HEADINGS, list(map(_row, found)), "No task has had a job.")


def _row(comparison: Comparison) -> list[object]:
    latest, change = comparison.latest, trend(ratio(comparison))
    return [
        *(latest.task, latest.completed, rate_text(latest.throughput), latest.failed, latest.retried),
        *(duration_text(FIGURES[name](latest)) for name in _TIMES),
        f"run p95 is {change}" if change else "",
    ]
