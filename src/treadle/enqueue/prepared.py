"""Prepared calls, and the order in which to store those that depend on one another."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Final, Self

from treadle.enqueue.target import EnqueueTarget
from treadle.tasks.settings import Dependency


class FirstJob:
    """What this process knows of the first job that a call made. All the call's dependants wait for that job."""

    id: str | None = None
    is_stored = False  # for certain, and not in a transaction that may yet roll back
    stored_by_dependant = False  # the call has not been enqueued itself, so its first enqueue returns this job


class PreparedCall(Dependency):
    """The fields of a Call, which never change and are no part of its public API."""

    def __init__(
        self, target: EnqueueTarget, args: str, placeholders: tuple[Dependency, ...] = (), tag: str | None = None
    ) -> None:
        self.target: Final = target
        self.encoded_args: Final = args
        # Placeholders come first, because the stored arguments refer to them by position.
        self.dependencies: Final = placeholders + target.after
        self.placeholder_tag: Final = tag
        self.first_job: Final = FirstJob()

    def __copy__(self) -> Self:
        """A copy is a call in its own right, whose later jobs are not the original's."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), first_job=copy(self.first_job))
        return other


class DependencyOrder:
    """Some calls along with those of their dependencies that are not stored yet, each after its own dependencies."""

    def __init__(self, calls: Sequence[PreparedCall]) -> None:
        self.calls: list[PreparedCall] = []
        self.reused_ids: dict[int, str] = {}  # by position: the id from an earlier write, which may not have landed
        self._first_jobs: dict[FirstJob, int] = {}  # the position of each that is in `calls`
        self.positions = [self._add(call) for call in calls]  # of each given call's job; None if it is stored already

    def _add(self, call: PreparedCall) -> int | None:
        """Adds a call that is enqueued itself, and returns the position of its job.

        That is a new job, unless only a dependant has stored the call so far. The call then takes that job as its own.
        """
        first = call.first_job
        if first.stored_by_dependant:
            first.stored_by_dependant = False
            if not self._is_missing(call):
                return self._first_jobs.get(first)
            is_first_job = True  # the dependant's write may not have landed, so the job is sent again under its id
        else:
            is_first_job = first.id is None and first not in self._first_jobs
        for dependency in self._missing_dependencies(call):
            if dependency.first_job.id is None:
                dependency.first_job.stored_by_dependant = True
            self._append(dependency, is_first_job=True)
        return self._append(call, is_first_job=is_first_job)

    def _missing_dependencies(self, call: PreparedCall) -> Iterator[PreparedCall]:
        """Yields each after its own dependencies. It keeps its own stack, since a chain may be deeper than Python's."""
        stack = [(call, iter(call.dependencies))]
        while stack:
            current, rest = stack[-1]
            missing = next((each for each in rest if isinstance(each, PreparedCall) and self._is_missing(each)), None)
            if missing:
                stack.append((missing, iter(missing.dependencies)))
                continue
            stack.pop()
            if stack:
                yield current

    def _is_missing(self, call: PreparedCall) -> bool:
        return not call.first_job.is_stored and call.first_job not in self._first_jobs

    def _append(self, call: PreparedCall, *, is_first_job: bool) -> int:
        position = len(self.calls)
        self.calls.append(call)
        if is_first_job:
            self._first_jobs[call.first_job] = position
            if call.first_job.id is not None:
                self.reused_ids[position] = call.first_job.id
        return position
