"""One call of a batch handler, and an outcome for each of its jobs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from treadle.jobs.outcomes import Fail
from treadle.model.errors import InvalidArguments, TreadleError
from treadle.stores.types import Claim, Micros, Outcome
from treadle.worker.attempt import AttemptHost, WorkerAttempt


class BatchAttempt(WorkerAttempt):
    """Calls the handler once, and ends an attempt for each member. The handler and middleware see the first job."""

    def __init__(self, host: AttemptHost, first: Claim, others: Sequence[Claim]) -> None:
        super().__init__(host, first)
        self.batch = (first, *others)
        self._members = [WorkerAttempt(host, claim) for claim in self.batch]
        self._rejected: dict[WorkerAttempt, Exception] = {}  # the members that the handler was not given

    def timeout(self) -> Micros | None:
        """The shortest of the members' timeouts."""
        return min(filter(None, (member.timeout() for member in self._members)), default=None)

    def announce_start(self) -> None:
        """Tells the listeners of each member."""
        for member in self._members:
            member.announce_start()

    def report_progress(self, progress: str) -> None:
        """Gives each member the same progress."""
        for member in self._members:
            member.report_progress(progress)

    def end(self, value: Any, error: BaseException | None) -> None:
        """Gives each member its item of the handler's result, or else the handler's error."""
        self.asyncio_task = None
        self._wait_for_subprocesses()
        given = [member for member in self._members if member not in self._rejected]
        results: Sequence[Any] = ()
        if error is None:
            try:
                results = self._results(value, len(given))
            except Fail as refused:
                error = refused.with_traceback(None)
        if error is not None:
            results = [error] * len(given)
        answers: dict[WorkerAttempt, Any] = dict(zip(given, results, strict=True))
        answers.update(self._rejected)
        first, *others = self._members
        first.deadline = self.deadline and float("inf")  # the batch's timer has this job's key, and ends with it
        first.observation = self.observation
        for member in (*others, first):  # the first holds the slot, so it ends last
            member.has_begun, member.stop_reason = self.has_begun, self.stop_reason
            if issubclass(type(answer := answers[member]), BaseException):  # isinstance would evaluate a lazy object
                member.end(None, answer)
            else:
                member.end(answer, None)

    def _results(self, value: Any, count: int) -> Sequence[Any]:
        """One result for each item, from what the handler returned. Raises Fail."""
        if value is None:
            return [None] * count
        results = value
        if hasattr(type(value), "tolist"):  # an array, a Series or a tensor
            with suppress(Exception):
                results = value.tolist()
        is_listed = issubclass(type(results), list | tuple)
        if is_listed and len(results) == count:
            return results  # type: ignore[no-any-return]
        got = f"{len(results)} results" if is_listed else f"a value of type {type(value).__name__}"
        raise Fail(f"{self.claim.task}() got {count} items and returned {got}. Return a list of one for each, or None.")

    def _call(self) -> Any:
        items: list[Any] = []
        for member in self._members:
            try:
                items += member.checked_args().values()
            except (InvalidArguments, Fail) as error:
                self._rejected[member] = error
        if not items:
            return _nothing() if self.definition.is_async else None
        return self._call_with(([items], {}))

    def _completion(self, result: Any) -> Outcome:
        raise TreadleError("A batch handler cannot call complete(). It returns a result for each item.")


async def _nothing() -> None:
    pass
