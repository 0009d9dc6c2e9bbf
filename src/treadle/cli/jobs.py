"""`treadle jobs`"""

import json
import sys
from collections.abc import Callable
from itertools import islice
from typing import Any

import click

from treadle import App, InvalidArguments, JobInfo, Jobs, StepInfo
from treadle.cli import parsing
from treadle.cli.connect import with_app
from treadle.cli.exact_json import loads
from treadle.cli.job_logs import logs
from treadle.cli.logs import printable
from treadle.cli.output import console, json_option, print_json, print_table, progress_bar, shortened
from treadle.jobs.arguments import readable_arguments
from treadle.jobs.bulk import describe_done
from treadle.jobs.celery_call import celery_call
from treadle.jobs.controls import is_dismissed
from treadle.jobs.info import stored_job_of
from treadle.jobs.job import send_json
from treadle.jobs.query import bulk_action
from treadle.jobs.stamps import stamp
from treadle.model.errors import suggest
from treadle.model.words import counted
from treadle.stores.types import FINISHED, STATES

_FIELDS = [name for name in JobInfo.__annotations__ if not name.startswith("_")] + [
    "first_started_at",
    "args",
    "result",
    "result_error",
    "errors",
]
_ERASES = "Retrying a completed job erases its result."
_FILTERS = [
    click.option("--state", "-s", multiple=True, callback=parsing.names, help="Repeatable."),
    click.option("--task", "-t"),
    click.option("--queue", "-q"),
    click.option("--arg", "args", multiple=True, callback=parsing.terms, metavar="NAME=VALUE", help="Repeatable."),
    click.option("--meta", multiple=True, callback=parsing.terms, metavar="NAME=VALUE", help="Repeatable."),
    click.option("--error", metavar="TYPE", help="The type of the last error."),
    click.option("--error-group", metavar="GROUP", help="One error, as `treadle status` names it."),
    click.option("--parent", metavar="ID"),
    click.option("--correlation-id"),
    click.option("--archived/--not-archived", default=None),
    click.option("--dismissed/--not-dismissed", default=None, help="Archived, and not failed since."),
    click.option("--since", callback=parsing.moment_or_age, metavar="TIME", help="Or an age, such as 2h."),
    click.option("--until", callback=parsing.moment_or_age, metavar="TIME"),
]


def _with_filters(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def _given(filters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}


def _nothing_matches(app: App, filters: dict[str, Any]) -> str:
    known = {"queue": app.stats().queues, "task": app.stats().tasks}
    advice = (suggest(filters[kind], names) for kind, names in known.items() if filters.get(kind) not in (None, *names))
    return "No jobs match." + "".join(advice)


def _record(info: JobInfo[Any]) -> dict[str, Any]:
    return {name: None if name == "result" and info.result_error else getattr(info, name) for name in _FIELDS}


@click.group()
def jobs() -> None:
    """Find, inspect and mend jobs."""


jobs.add_command(logs)


@jobs.command("list")
@_with_filters
@click.option("--limit", "-n", type=click.IntRange(min=0), help="0 is all. [default: 50, or all with --json]")
@json_option
@with_app
def list_jobs(app: App, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    query = app.jobs.filter(**_given(filters))
    if as_json:
        for info in islice(query, limit or None):
            print_json(_record(info))
        return
    limit = 50 if limit is None else limit
    found = query.take(limit + 1) if limit else list(query)
    rows = [
        (each.id, each.task, each.queue, _state(each), f"{each.attempt}/{each.attempts}", each.enqueued_at, _note(each))
        for each in found[: limit or None]
    ]
    headings = "ID", "Task", "Queue", "State", "Try", "Enqueued", "Note"
    print_table(headings, rows, "" if rows else _nothing_matches(app, filters))
    if len(found) > len(rows):
        click.echo(f"These are the newest {limit}. For all, give --limit 0.", err=True)


def _state(info: JobInfo[Any]) -> str:
    return "lost" if info.lost else info.state


def _note(info: JobInfo[Any]) -> str:
    if info.blocked_by:
        return info.blocked_by
    if info.errors and info.state in ("failed", "retrying", "cancelled"):
        return shortened(f"{info.errors[-1].type}: {info.errors[-1].message}", 100)
    if info.state == "running" and info.progress is not None:
        return shortened(f"{info.progress:.0f}% {info.progress_message or ''}", 100)
    return shortened(celery_call(info) or json.dumps(readable_arguments(stored_job_of(info)), ensure_ascii=False), 60)


@jobs.command()
@click.argument("id")
@json_option
@with_app
def show(app: App, id: str, as_json: bool) -> None:
    """Show all of one job, with its steps and errors."""
    from rich.text import Text

    info = app.job(id).info()
    record = _record(info)
    if as_json:
        return print_json(record | {"steps": info.steps})
    record["args"] = readable_arguments(stored_job_of(info))
    errors, screen = record.pop("errors"), console()
    record |= {"state": _state(info), "lost": None}
    for name, value in record.items():
        if name == "args" or (name == "result" and record["state"] == "completed" and not record["result_error"]):
            value = (name == "args" and celery_call(info)) or json.dumps(value, ensure_ascii=False)
        if value not in (None, [], {}):
            text = ", ".join(value) if name == "needs" else str(value)
            screen.print(Text.assemble((f"{name.replace('_', ' '):17}", "bold"), printable(text)), soft_wrap=True)
    if info.steps:
        rows = [
            (each.name, each.kind, each.state, each.started_at, each.finished_at, _step_note(each))
            for each in info.steps
        ]
        click.echo()
        print_table(("Step", "Kind", "State", "Started", "Finished", "Note"), rows, "")
    for error in errors:
        screen.print(Text(f"\nAttempt {error.attempt}, {error.at:%Y-%m-%d %H:%M:%S} UTC", "bold red"))
        screen.print(Text(printable(error.traceback.rstrip() or f"{error.type}: {error.message}")), soft_wrap=True)
    return None


def _step_note(step: StepInfo) -> str:
    if step.error:
        return shortened(f"{step.error.type}: {step.error.message}", 100)
    return "" if step.result is None else shortened(json.dumps(step.result, ensure_ascii=False), 60)


@jobs.command(context_settings={"ignore_unknown_options": True})  # so that VALUE can be a negative number
@click.argument("job_id")
@click.argument("signal")
@click.argument("value")
@click.option("--id", help="A second send with this id does nothing.")
@json_option
@with_app
def send(app: App, job_id: str, signal: str, value: str, id: str | None, as_json: bool) -> None:
    """Give a job a value, in JSON, for a wait."""
    try:
        loads(value)
    except (ValueError, RecursionError) as error:
        advice = "" if isinstance(error, InvalidArguments) else """. Write text in double quotes: '"yes"'."""
        raise click.BadParameter(f"{error}{advice}", param_hint="VALUE") from None
    job = app.job(job_id)
    steps = job.info().steps  # raises for a mistyped id
    sent = send_json(job, signal, value, id)
    if as_json:
        print_json({"sent": sent})
    elif sent:
        click.echo("Sent.")
    awaited = {step.signal for step in steps if step.signal and step.state == "waiting"}
    if sent and awaited and signal not in awaited:
        names = " and ".join(map(repr, sorted(awaited)))
        hint = f"The job waits for {names}, so it keeps this value for a later wait.{suggest(signal, awaited)}"
        click.echo(printable(hint), err=True)
    if not sent:
        repeat = "" if id is None else f", or was sent the id {id!r} before"
        raise click.ClickException(f"Nothing was sent: the job is completed or cancelled{repeat}.")


def _add_action(name: str, summary: str, *options: Callable[[Any], Any]) -> None:
    @click.argument("ids", nargs=-1)
    @_with_filters
    @click.option("--all", "everything", is_flag=True, help="Every job, with no filter.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    @json_option
    @with_app
    def act(app: App, ids: tuple[str, ...], everything: bool, yes: bool, as_json: bool, **given: Any) -> None:
        arguments = {"reason": given.pop("reason")} if "reason" in given else {}
        if (from_step := given.pop("from_step", None)) is not None:
            if not ids:
                raise click.UsageError("--from-step takes job ids, and no filters.")
            arguments["from_step"] = from_step
        if given.pop("upstream", False):
            if not ids:
                raise click.UsageError("--upstream takes job ids, and no filters.")
            arguments["upstream"] = True
        moving = _given({"queue": given.pop("to_queue", None)})
        filters = _given(given)
        if bool(ids) + bool(filters) + everything != 1:
            raise click.UsageError("Give either job ids, or filters such as --state failed, or --all.")
        if ids:
            changed, stopping = _act_on_each(app, ids, name, arguments | moving, ask=not yes)
        else:
            query = app.jobs.filter(**filters)
            if name in ("retry", "move") and "state" not in filters:
                _say_what_is_left(query, "run them again" if name == "retry" else "move them too")
            changed, stopping = _act_on_all(query, name, arguments | moving, ask=not yes)
            if not changed and not query.take(1):
                click.echo(_nothing_matches(app, filters), err=True)
        print_json({"changed": changed}) if as_json else click.echo(describe_done(name, changed, stopping))
        if changed < len(set(ids)):
            raise SystemExit(1)

    for option in options:
        act = option(act)
    jobs.command(name, help=f"{summary} Takes ids, or filters.")(act)


def _act_on_each(app: App, ids: tuple[str, ...], name: str, arguments: dict[str, Any], *, ask: bool) -> tuple[int, int]:
    """Returns how many jobs it changed, and how many of those still run."""
    found = [app.job(id).info() for id in dict.fromkeys(ids)]  # so that a mistyped id changes nothing
    if name == "retry" and ask and (completed := sum(info.state == "completed" for info in found)):
        _confirm(f"Retry {counted(len(found))}? ({completed:,} completed) {_ERASES}")
    changed = stopping = 0
    for info in found:
        if name == "retry":
            is_changed = _retry_as_seen(app, info, arguments)
        else:
            is_changed = getattr(app.job(info.id), name)(**arguments)
        job = app.store.get([info.id], payloads=False).get(info.id)
        is_stopping = job is not None and job.state == "running" and job.request is not None
        if is_changed:
            changed, stopping = changed + 1, stopping + is_stopping
            continue
        if job is None:
            now = "no longer exists"
        elif is_stopping:
            now = "is running, and has already been asked to stop"
        elif name == "move" and job.queue == arguments["queue"]:
            now = "is in that queue"
        elif name == "archive" and job.state in FINISHED and is_dismissed(job):
            now = "is archived already"
        elif stamp(job) != stamp(stored_job_of(info)):
            now = f"has changed meanwhile, and is now {job.state}"
        else:
            now = f"is {job.state}"
        click.echo(f"Cannot {name} job {info.id}, which {now}.", err=True)
    return changed, stopping


def _retry_as_seen(app: App, info: JobInfo[Any], arguments: dict[str, Any]) -> bool:
    """Retries a job unless it has changed since it was read, so that no result is erased without the question."""
    seen = stamp(stored_job_of(info))
    if "from_step" not in arguments:
        return bool(bulk_action(app.jobs.filter(state=STATES), "retry", **arguments).run_on([{info.id: seen}]))
    job = app.job(info.id)
    return stamp(stored_job_of(job.info())) == seen and job.retry(**arguments)


def _confirm(question: str) -> None:
    try:
        click.confirm(question, abort=True, err=True)
    except click.Abort:
        raise click.ClickException("Nothing was changed." + ("" if sys.stdin.isatty() else " Give --yes.")) from None


def _say_what_is_left(query: Jobs[Any], purpose: str) -> None:
    if query.filter(state="completed").search(1)[0]:
        click.echo(f"Completed jobs are left out. To {purpose}, give --state completed.", err=True)


def _act_on_all(query: Jobs[Any], name: str, arguments: dict[str, Any], *, ask: bool) -> tuple[int, int]:
    """Returns how many jobs it changed, and how many of those were running."""
    action = bulk_action(query, name, **arguments)
    if not ask:  # nobody saw a count, so a job that starts meanwhile is taken too
        with progress_bar(name.capitalize(), query.count()) as advance:
            return action.run(advance), action.stopping
    states = action.count()
    if not (count := states.total()):
        return 0, 0
    by_state = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    warning = f" {_ERASES}" if name == "retry" and states["completed"] else ""
    _confirm(f"{name.capitalize()} {counted(count)}? ({by_state}){warning}")
    with progress_bar(name.capitalize(), count) as advance:
        changed = action.run(advance)
    if changed < count:
        click.echo(f"Left {counted(count - changed)} that had changed since the count.", err=True)
    return changed, action.stopping


_add_action(
    "retry",
    "Run jobs now, finished ones afresh.",
    click.option("--to-queue", help="Move them."),
    click.option("--from-step", metavar="NAME", help="Forget this step and the later ones."),
)
_add_action("move", "Put jobs in another queue, as they are.", click.option("--to-queue", required=True))
_add_action(
    "cancel",
    "Cancel jobs, running ones too.",
    click.option("--upstream", is_flag=True, help="Also cancel the jobs that only these need."),
)
_add_action("fail", "Move jobs to the dead-letter queue.", click.option("--reason", default="Failed by hand."))
_add_action("archive", "Keep finished jobs for ever.")
_add_action("remove", "Delete jobs.")
