"""What a supervisor does about handlers that were asked to stop, and have not."""

import time
from collections.abc import Container, Iterable

from treadle.worker.executor import AttemptKey
from treadle.worker.processes.child import Child
from treadle.worker.settings import WorkerSettings

_MOST_RETIRED = 2  # for each of `processes`
CROWDED_SECONDS = 60.0  # for which hung jobs may have more than half of the slots


class HungJobs:
    """Retires the children that have hung jobs, and kills them when it must. The pool's lock guards it.

    Only its process's end frees a hung job's slot. That waits for the other jobs there, while the worker can afford to.
    """

    def __init__(self, settings: WorkerSettings, loop_tasks: Container[str]) -> None:
        self._settings = settings
        self._loop_tasks = loop_tasks
        self._crowded_since: float | None = None

    def check(self, all_children: Iterable[Child]) -> list[tuple[str, Child]]:
        """Enforces timeouts and stops. Returns each child that it retired, after the id of the job that was why."""
        children = [child for child in all_children if child.phase != "killed"]
        for child in children:
            child.stop_timed_out()
            if child.stopping:
                child.ping()
        hung = {child: overdue for child in children if (overdue := child.overdue())}
        retired = []
        for child, overdue in hung.items():
            must_end = child.holds_gil() or not self._can_still_finish(child, overdue)
            if child.phase == "serving" and (must_end or child.group or self._may_retire(children)):
                job_id, _ = overdue[0]
                retired.append((job_id, child))
                child.retire()
            if must_end:
                child.kill()
        self._free_slots({child: overdue for child, overdue in hung.items() if child.phase != "killed"})
        return retired

    def _may_retire(self, children: list[Child]) -> bool:
        """Past this bound a child serves on beside its hung jobs, since each replacement is one more process."""
        retired = sum(child.phase == "retired" and not child.group for child in children)
        return retired < _MOST_RETIRED * self._settings.processes

    def _can_still_finish(self, child: Child, overdue: list[AttemptKey]) -> bool:
        """Whether a child has another job worth waiting for. An async job is not, if an overdue one blocks the loop."""
        loop_is_lost = child.loop_blocker() in overdue
        return any(
            key not in overdue and not (loop_is_lost and claim.task in self._loop_tasks)
            for key, claim in child.jobs.items()
        )

    def _free_slots(self, hung: dict[Child, list[AttemptKey]]) -> None:
        """Stops the other jobs of the child with the most hung ones, if hung jobs have too many of the slots."""
        taken = {child: len(set(overdue) - child.lent) for child, overdue in hung.items()}
        total, now = sum(taken.values()), time.monotonic()
        if total <= self._settings.slots / 2:
            self._crowded_since = None
            return
        self._crowded_since = self._crowded_since or now
        if total >= self._settings.slots or now - self._crowded_since >= CROWDED_SECONDS:
            child = max(taken, key=taken.__getitem__)
            child.retire()
            for key in child.jobs:
                child.ask_to_stop(key, "shutdown")
