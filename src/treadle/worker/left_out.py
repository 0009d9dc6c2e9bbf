"""The isolated tasks that an embedded worker leaves to `treadle worker`, since it has no process to give them."""

from collections.abc import Collection
from dataclasses import replace

from treadle.context import AppContext
from treadle.jobs.backlog import paused_among
from treadle.jobs.workers import live_workers
from treadle.model.errors import InvalidOption, TreadleError
from treadle.worker.settings import WorkerSettings

_REMEDY = "Run `treadle worker`, or in a test, use Sandbox.drain() from treadle.testing."


def leave_out_isolated(context: AppContext, settings: WorkerSettings) -> tuple[WorkerSettings, list[str]]:
    """Returns the settings of an embedded worker, and the isolated tasks that were taken out of them."""
    tasks = settings.task_names(context)
    if not (isolated := [task for task in tasks if context.definitions[task].needs_isolation]):
        return settings, []
    if settings.tasks or isolated == tasks:
        raise InvalidOption(f"app.worker() has no process for the isolated {_named(isolated)}. {_REMEDY}")
    queues = settings.queues
    if expected := [task for task in isolated if not queues or context.definitions[task].manifest.queue in queues]:
        context.logger.warning("app.worker() leaves the isolated %s to `treadle worker`.", _named(expected))
    return replace(settings, tasks=[task for task in tasks if task not in isolated]), isolated


def unserved(context: AppContext, tasks: Collection[str]) -> set[str]:
    """The names of these tasks, aliases too, that no live worker runs."""
    names = set(context.aliases.all_names(tasks))
    return names and names - {task for worker in live_workers(context.store) for task in worker.tasks}


def raise_if_stranded(context: AppContext, settings: WorkerSettings, left_out: Collection[str]) -> None:
    """Raises if the worker's queues have jobs to run that it left out, and that no other worker is there for."""
    if not (names := unserved(context, left_out)):
        return
    lanes = [
        lane
        for lane in context.store.stats().lanes
        if lane.task in names
        and (not settings.queues or lane.queue in settings.queues)
        and (lane.counts.get("ready") or lane.counts.get("retrying"))
    ]
    paused = paused_among(context.store, {lane.queue for lane in lanes})
    if stranded := sorted({lane.task for lane in lanes if lane.queue not in paused}):
        raise TreadleError(
            f"Jobs of the isolated {_named(stranded)} are left, and app.worker() has no process for them. {_REMEDY}"
        )


def _named(tasks: list[str]) -> str:
    return ("task " if len(tasks) == 1 else "tasks ") + ", ".join(map(repr, tasks))
