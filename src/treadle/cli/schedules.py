"""The `schedules` command."""

import click

from treadle import App, ScheduleInfo
from treadle.app import context_of
from treadle.cli.connect import with_app
from treadle.cli.logs import printable
from treadle.cli.output import json_option, print_json, print_table, span
from treadle.schedules.controls import check_exists
from treadle.schedules.report import read_schedules

_HEADINGS = "Name", "Task", "When", "Next", "Ticks", "Last", "Outcome", "Last job", "Note"


@click.command()
@click.argument("action", type=click.Choice(["list", "pause", "resume", "run"], case_sensitive=False), default="list")
@click.argument("names", nargs=-1)
@json_option
@with_app
def schedules(app: App, action: str, names: tuple[str, ...], as_json: bool) -> None:
    """List the schedules, or pause, resume or run some now."""
    context, names = context_of(app), tuple(dict.fromkeys(name.strip() for name in names))
    if action != "list" and not names:
        raise click.UsageError(f"Name the schedule to {action}.")
    for name in names:
        check_exists(context, name)
    for name in names if action != "list" else ():
        if action != "run":
            getattr(app.schedules, action)(name)
        elif not (job := app.schedules.run_now(name)).created:
            click.echo(printable(f"No job was made for {name!r}, since job {job.id} stands for this run."), err=True)
    # A name sorts before all the others that start with it.
    named = [each for name in names for each in next(read_schedules(context, 10, name), ()) if each.name == name]
    found = named if names else list(app.schedules)
    if as_json:
        for each in found:
            print_json(each)
    else:
        print_table(_HEADINGS, list(map(_row, found)), "There are no schedules.")


def _row(each: ScheduleInfo) -> list[object]:
    note = "paused" if each.paused else f"overdue by {span(each.overdue.total_seconds())}" if each.overdue else ""
    upcoming = each.next_local and f"{each.next_local:%Y-%m-%d %H:%M:%S %Z}"
    return [each.name, each.task, each.when, upcoming, each.ticks, each.last_at, each.last_state, each.last_job, note]
