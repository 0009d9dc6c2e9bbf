"""A worker's options, checked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

from treadle.context import AppContext
from treadle.enqueue.by_name import unknown_task
from treadle.model.errors import InvalidOption
from treadle.model.names import check_count, check_name
from treadle.model.times import Duration, to_seconds

GRACE = 25  # seconds, by default
STOP_PATIENCE = 1.0  # seconds that a handler gets to stop, once it is asked
RETRY_SECONDS = 0.25  # between a call of the store that failed and the next try
_LOANS_PER_SLOT = 10
_LEAST_LOANS = 100


@dataclass(frozen=True)
class WorkerSettings:
    """The options that every worker has, embedded or supervised. Times are in seconds."""

    queues: list[str] | None
    tasks: list[str] | None
    concurrency: int
    lease: float
    poll: float
    grace: float
    processes: int = 1
    isolated: int = 0  # the most isolated jobs at once; 0 in an embedded worker, which has no processes for them

    @classmethod
    def checked(
        cls,
        context: AppContext,
        queues: Sequence[str] | None,
        tasks: Sequence[str] | None,
        concurrency: int,
        lease: Duration,
        poll: Duration,
        grace: Duration,
    ) -> Self:
        """Builds the settings from a user's values, and raises for any that is invalid."""
        if task_names := _names(tasks, "task"):
            task_names = list(dict.fromkeys(map(context.aliases.current, task_names)))
        for name in task_names or ():
            if name not in context.definitions:
                raise unknown_task(name, context.definitions)
        return cls(
            _names(queues, "queue"),
            task_names,
            check_count(concurrency, "The concurrency"),
            to_seconds(lease, "The lease", positive=True),
            to_seconds(poll, "The poll", positive=True),
            to_seconds(grace, "The grace"),
        )

    @property
    def slots(self) -> int:
        """The most handlers that run at once."""
        return self.processes * self.concurrency

    @property
    def most_loans(self) -> int:
        """The most handlers that may have lent their slots at once."""
        return max(_LEAST_LOANS, _LOANS_PER_SLOT * self.slots)

    @property
    def exit_grace(self) -> float:
        """How long a child with no job may take to end. It has a limit even if running jobs have none."""
        return GRACE if self.grace == inf else self.grace

    def task_names(self, context: AppContext) -> list[str]:
        """The tasks that the worker runs: those that it was given, or else all of the app's."""
        return self.tasks or list(context.definitions)


def _names(given: object, kind: str) -> list[str] | None:
    if given is None:
        return None
    if not isinstance(given, Iterable):
        raise InvalidOption(f"A worker's {kind}s must be a list of names, not {given!r:.80}.")
    names = [check_name(name, f"A {kind}'s name") for name in ([given] if isinstance(given, str) else given)]
    if not names:
        raise InvalidOption(f"A worker with an empty list of {kind}s would run nothing. Leave it out to serve all.")
    return list(dict.fromkeys(names))
