"""`treadle worker`"""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from treadle.app import context_of
from treadle.cli import parsing
from treadle.cli.connect import given_anywhere, load_agreeing_app
from treadle.cli.logs import set_up_logging
from treadle.cli.main_process import reap_orphans_as_init, restore_signals, stop_on_sigterm_as_init
from treadle.context import AppContext
from treadle.model.errors import suggest
from treadle.worker.processes.child import ChildSettings
from treadle.worker.processes.cpus import usable_cpus
from treadle.worker.processes.import_threads import exit_despite_import_threads
from treadle.worker.processes.output import write_lines_at_once
from treadle.worker.processes.supervisor import supervise
from treadle.worker.settings import GRACE, WorkerSettings

_POLL = 1
_COUNT = click.IntRange(min=1)
_LEVELS = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)


def _bytes(ctx: click.Context, parameter: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([mg])i?b?)?\s*", given.lower())
    if not found or not float(found[1]):
        raise click.BadParameter(f"{given!r} is not a size, such as 512, 512MB or 2GB.")
    if not found[2] and float(found[1]) >= 2**17:
        raise click.BadParameter(f"{given!r} could be bytes or megabytes. Write it with its unit, such as 512MB.")
    return round(float(found[1]) * 2 ** (30 if found[2] == "g" else 20))


@click.command(context_settings={"show_default": True})
@click.argument("target", metavar="MODULE:APP", required=False)
@click.option("--app", metavar="MODULE:APP", help="The same as the argument. [env: TREADLE_APP]")
@click.option("--concurrency", "-c", type=_COUNT, default=10, help="Jobs at once in each process.")
@click.option("--processes", "-p", type=_COUNT, default=1, help="Processes that run handlers.")
@click.option("--isolated", type=_COUNT, show_default="the usable CPUs", help="Most processes for isolated tasks.")
@click.option(
    "--queue", "-q", "queues", multiple=True, callback=parsing.names, help="Serve only these queues. Repeatable."
)
@click.option("--task", "-t", "tasks", multiple=True, callback=parsing.names, help="Run only these tasks. Repeatable.")
@click.option("--lease", type=float, default=15, help="Seconds until others take over, should this worker die.")
@click.option("--grace", type=float, default=GRACE, help="Seconds that running jobs get at shutdown.")
@click.option("--until-empty", is_flag=True, help="Exit once nothing is ready, running or retrying.")
@click.option("--max-jobs", type=_COUNT, help="Replace a process after this many jobs.")
@click.option("--max-memory", callback=_bytes, metavar="MB", help="Replace a process that a job leaves above this.")
@click.option("--log-level", type=_LEVELS, show_default="the app's, or info", help="The root logger's level.")
@click.option("--log-format", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
def worker(target: str | None, app: str | None, reload: bool, until_empty: bool, **options: Any) -> None:
    """Run an app's jobs, in child processes that are replaced if they die or hang."""
    if not (target := given_anywhere("target", target, app) or os.environ.get("TREADLE_APP")):
        raise click.UsageError("A worker needs its app, such as `treadle worker jobs:app`, or TREADLE_APP.")
    store, namespace = given_anywhere("store"), given_anywhere("namespace")
    if reload and (until_empty or store or namespace):
        raise click.UsageError("--reload takes none of --until-empty, --store and --namespace.")
    stop_on_sigterm_as_init()
    if reload:
        from treadle.cli.reload import run_reloading

        reap_orphans_as_init()
        if _is_left_out("concurrency"):
            options["concurrency"] = None  # so that the app's hooks may still choose it
        return run_reloading(["worker", target, *_as_flags(options)])
    load = partial(_load, target, store, namespace, Path.cwd(), options["log_level"], options["log_format"])
    context = load()
    restore_signals()
    reap_orphans_as_init()  # not before the import, since gevent can patch only a process that has one thread
    graceful = False
    exit_despite_import_threads(lambda: 0 if graceful else 1)
    if not context.store.shared:
        raise click.ClickException(
            f"{context.store.description} belongs to one process, so this worker could never get a job. "
            "Run app.worker() in that process, or use a store that processes share, such as sqlite:///jobs.db."
        )
    if not context.definitions:
        raise click.ClickException(f"{target} has no tasks. Import the modules that declare them, or register them.")
    given_grace = options["grace"]  # only a hook's may be infinite
    for hooks in context.worker_hooks:
        options |= {name: value for name, value in hooks.defaults().items() if _is_left_out(name)}
    settings = WorkerSettings.checked(
        context, options["queues"], options["tasks"], options["concurrency"], options["lease"], _POLL, given_grace
    )
    isolated = options["isolated"] or usable_cpus()
    settings = replace(settings, processes=options["processes"], isolated=isolated, grace=options["grace"])
    _introduce(context, settings, as_log=options["log_format"] == "json")
    children = ChildSettings(load, options["max_jobs"], options["max_memory"])
    if not (graceful := supervise(context, settings, children, until_empty=until_empty)):
        raise SystemExit(1)
    return None


def _is_left_out(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is ParameterSource.DEFAULT


def _as_flags(options: dict[str, Any]) -> list[str]:
    given = {name: ",".join(value) if isinstance(value, list) else value for name, value in options.items()}
    given |= {"queue": given.pop("queues"), "task": given.pop("tasks")}
    if given["max_memory"]:
        given["max_memory"] = f"{options['max_memory'] / 2**20:f}MB"
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]


def _load(
    target: str, store: str | None, namespace: str | None, folder: Path, log_level: str | None, log_format: str
) -> AppContext:
    os.chdir(folder)  # a child starts wherever the supervisor's own import has left it
    write_lines_at_once()
    app = load_agreeing_app(target, store, namespace)
    write_lines_at_once()  # again, in case the import replaced a stream
    for hooks in context_of(app).worker_hooks:
        hooks.loaded(log_level)
    set_up_logging(log_level, log_format)  # after the import, so that the app's own set-up wins
    return context_of(app)


def _introduce(context: AppContext, settings: WorkerSettings, *, as_log: bool) -> None:
    declared = sorted({*context.queues, *(each.manifest.queue for each in context.definitions.values())})
    queues = ", ".join(settings.queues) if settings.queues else f"all ({', '.join(declared)})"
    tasks = settings.task_names(context)
    isolated = f", up to {settings.isolated} isolated" * any(context.definitions[name].isolated for name in tasks)
    (context.logger.info if as_log else click.echo)(
        f"Treadle worker: {settings.processes} x {settings.concurrency} jobs at once{isolated}\n"
        f"  store   {context.store.description}\n"
        f"  queues  {queues}\n"
        f"  tasks   {', '.join(tasks)}"
    )
    for name in settings.queues or ():
        if name not in declared and (advice := suggest(name, declared)):
            context.logger.warning("No task is declared on queue %r.%s", name, advice)
