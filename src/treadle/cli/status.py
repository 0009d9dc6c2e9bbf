"""The commands that say how the queue is doing: `queues`, `workers`, `stats` and `health`."""

import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from treadle import App, QueueInfo, State
from treadle.app import context_of
from treadle.cli import parsing
from treadle.cli.connect import with_app
from treadle.cli.limits import note
from treadle.cli.logs import printable
from treadle.cli.output import console, json_option, print_json, print_table, span, table
from treadle.jobs.blockers import explain_seal
from treadle.jobs.lost import Attendance
from treadle.jobs.problems import schedule_problems, worker_problems
from treadle.jobs.space import read_space
from treadle.model.errors import suggest

if TYPE_CHECKING:
    from rich.console import Group

_SHOWN: tuple[State, ...] = "waiting", "scheduled", "ready", "running", "retrying", "failed"
_QUEUE_HEADINGS = "Queue", *(state.capitalize() for state in _SHOWN), "Oldest", "Workers", "Note"


def _print(items: Sequence[Any], as_json: bool, headings: Sequence[str], rows: Sequence[Any], empty: str) -> None:
    if not as_json:
        return print_table(headings, rows, empty)
    for item in items:
        print_json(item)
    return None


def _unused(app: App) -> str:
    """The message for an empty store.

    Redis has no tables to miss, so there it is the only sign of a mistyped namespace.
    """
    return f"No queue has had a job in this namespace of {app.store.description}."


def _queue_row(queue: QueueInfo) -> list[object]:
    note = "paused" if queue.paused else f"no worker for {', '.join(queue.unserved)}" if queue.unserved else ""
    return [queue.name, *(queue.stats.counts[state] for state in _SHOWN), queue.stats.oldest_ready, queue.workers, note]


@click.command()
@click.argument("action", type=click.Choice(["list", "pause", "resume"], case_sensitive=False), default="list")
@click.argument("names", nargs=-1)
@json_option
@with_app
def queues(app: App, action: str, names: tuple[str, ...], as_json: bool) -> None:
    """List the queues, or pause or resume some for every worker."""
    found = app.queues()
    names, known = tuple(name.strip() for name in names), [queue.name for queue in found]
    for name in names:
        if name not in known:
            raise click.ClickException(f"There is no queue {name!r}.{suggest(name, known)}")
    if action != "list":
        if not names:
            raise click.UsageError(f"Name the queue to {action}.")
        for name in names:
            getattr(app.queue(name), action)()
        found = app.queues()
    found = [queue for queue in found if queue.name in names or not names]
    _print(found, as_json, _QUEUE_HEADINGS, list(map(_queue_row, found)), _unused(app))


@click.command()
@json_option
@with_app
def workers(app: App, as_json: bool) -> None:
    """List the live workers, and those that were lost."""
    attendance = Attendance(app.store)
    found = [worker for worker in app.workers() if worker.id not in attendance.silent]
    rows = [
        (
            each.id,
            each.host,
            str(each.pid),
            each.running,
            each.seen_at,
            ", ".join(each.queues or ["all"]),
            len(each.tasks),
        )
        for each in found
    ]
    _print(found, as_json, ("ID", "Host", "PID", "Running", "Seen", "Queues", "Tasks"), rows, "No worker is running.")
    if not as_json and (lost := attendance.lost_workers()):
        click.echo("\nLost workers:")
        traces = [(each.id, each.host, str(each.pid), each.held, each.recovered, each.seen_at) for each in lost]
        print_table(("ID", "Host", "PID", "Held", "Taken back", "Seen"), traces, "")


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Go on, once a second.")
@json_option
@with_app
def stats(app: App, watch: bool, as_json: bool) -> None:
    """Show the totals, each queue, and the limits that hold jobs back."""
    from rich.live import Live

    with suppress(KeyboardInterrupt):
        if watch and not as_json and sys.stdout.isatty():
            with Live(console=console(), auto_refresh=False) as live:
                while True:
                    live.update(_summary(app), refresh=True)
                    time.sleep(1)
        while True:
            print_json(app.stats()) if as_json else console().print(_summary(app))
            if not watch:
                return
            time.sleep(1)


def _summary(app: App) -> "Group":
    from rich.console import Group
    from rich.text import Text

    warnings = [Text(printable(f"Warning: {warning}")) for warning in app.warnings()]
    if not (found := app.queues()):
        return Group(Text(_unused(app)), *warnings)
    totals = app.stats()
    headline = (
        f"{totals.total_completed:,} completed and {totals.total_failed:,} failed in all. "
        f"Mean run {span(totals.mean_time.total_seconds())}.\n"
        f"{totals.throughput:,.1f} completed a second over the last minute."
    )
    parts: list[Any] = [headline, "", table(_QUEUE_HEADINGS, map(_queue_row, found))]
    if sealed := explain_seal(app.store):
        parts += ["", Text(printable(f"No job starts, since {sealed}."))]
    if limits := [each for each in app.limits(10) if each.backlog or each.paused or each.problem]:
        rows = [
            (each.backlog, each.first, f"held back by {each.name}" + (note(each) and f": {note(each)}"))
            for each in limits
        ]
        parts += ["", table(("Backlog", "In front", "Note"), rows)]
    return Group(*parts, *warnings)


@click.command()
@click.option("--worker", "needs_worker", is_flag=True, help="Also require a live worker on this host.")
@click.option(
    "--max-wait",
    callback=parsing.duration,
    metavar="DURATION",
    help="Also fail if a job that could start has waited longer.",
)
@json_option
@with_app
def health(app: App, needs_worker: bool, max_wait: float | None, as_json: bool) -> None:
    """Exit with 0 if the store answers and is neither sealed nor full, and 1 if not."""
    problems = [
        f"a job has waited {span(waited)} in queue {queue.name!r}"
        for queue in app.queues()
        if max_wait is not None and (waited := queue.stats.oldest_startable.total_seconds()) > max_wait
    ]
    if read_space(app.store).is_full:
        problems.append("the store is full, and takes no new jobs")
    if sealed := explain_seal(app.store):
        problems.append(sealed)
    attendance = Attendance(app.store)
    if needs_worker and all(worker.host != socket.gethostname() for worker in attendance.present):
        problems.append("no worker is running on this host")
    warnings = app.warnings()  # these fail no probe, since a restart would not mend them
    noticed = worker_problems(attendance, attendance.lost_workers()) + schedule_problems(context_of(app))
    warnings += [f"{each.title}. {each.detail}" for each in noticed]
    if as_json:
        print_json({"healthy": not problems, "problems": problems, **({"warnings": warnings} if warnings else {})})
    else:
        click.echo(printable(f"Unhealthy: {'; '.join(problems)}.") if problems else "Healthy.")
        for warning in warnings:
            click.echo(printable(f"Warning: {warning}"))
    raise SystemExit(bool(problems))
