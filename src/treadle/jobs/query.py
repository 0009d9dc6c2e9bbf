"""A query over stored jobs, and actions on all that it matches."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any, Self, TypeVar, Unpack

from treadle.context import AppContext
from treadle.jobs.blockers import explain_blockers
from treadle.jobs.bulk import BulkAction
from treadle.jobs.cursors import cursor_after, read_position, remember_page_end
from treadle.jobs.filters import PAGE, Conditions, Filters
from treadle.jobs.info import JobInfo
from treadle.model.asynchronous import Stream, async_version
from treadle.model.names import check_count, check_name
from treadle.stores.types import StoredJob
from treadle.tasks.signature import Signature

R = TypeVar("R", covariant=True)


class Jobs(Stream[JobInfo[R]]):
    """A lazy query over jobs, newest first, which pages as it goes.

    An action covers the jobs that existed when it began, and returns how many it changed.
    """

    def __init__(
        self, context: AppContext, conditions: Conditions | None = None, signature: Signature | None = None
    ) -> None:
        self._context = context
        self._conditions = conditions or Conditions()
        self._signature = signature
        self._advance: Callable[[int], object] = lambda done: None

    def filter(self, **filters: Unpack[Filters]) -> Self:
        """Narrows the query: a job must meet every condition, of this call and of earlier ones."""
        return type(self)(self._context, self._conditions.narrowed(self._context, filters), self._signature)

    def take(self, limit: int, *, after: str | None = None) -> list[JobInfo[R]]:
        """The first `limit` jobs. `after` is the id of the last job of the page before."""
        check_count(limit, "The limit", least=0)
        before = read_position(self._context.store, after)
        taken: list[StoredJob] = []
        found = self._pages(before, payloads=True, size=PAGE if self._conditions.tests else min(limit, PAGE))
        while len(taken) < limit and (page := next(found, None)):
            taken += page
        if taken := taken[:limit]:
            remember_page_end(self._context.store, taken[-1])
        return self._described(taken)

    def search(
        self, limit: int, *, after: str | None = None, within: int = 2000
    ) -> tuple[list[JobInfo[R]], str | None]:
        """Like `take`, but it looks at about `within` jobs at most, so it is quick however few match.

        It also returns the `after` to go on from, or None at the end. That holds whichever jobs are deleted meanwhile.
        """
        check_count(limit, "The limit")
        conditions = self._conditions
        found: list[StoredJob] = []
        size = PAGE if conditions.tests else min(limit + 1, PAGE)
        onward = None
        for page in conditions.pages(
            self._context.store, read_position(self._context.store, after), payloads=conditions.reads_args, size=size
        ):
            found += filter(conditions.passes, page)
            within -= len(page)
            if len(found) > limit or within <= 0:
                onward = cursor_after(found[limit - 1] if len(found) > limit else page[-1])
                break
        whole = self._context.store.get([job.id for job in found[:limit]])
        return self._described([whole[job.id] for job in found[:limit] if job.id in whole]), onward

    def reporting(self, advance: Callable[[int], object]) -> Self:
        """The same query, whose actions call `advance` with the number of jobs in each page that they have done."""
        other = copy(self)
        other._advance = advance
        return other

    def count(self) -> int:
        """How many jobs match."""
        if self._conditions.tests:
            return sum(map(len, self._pages()))
        return sum(
            count
            for lane in self._context.store.stats().lanes
            for state, count in lane.counts.items()
            if self._conditions.selects(lane.task, lane.queue, state)
        )

    def retry(self, *, queue: str | None = None) -> int:
        """Runs the jobs now, which on failed jobs is redrive. With `queue`, they move there.

        It takes completed jobs only if the query names their state.
        """
        return bulk_action(self, "retry", queue=queue).run(self._advance)

    def move(self, queue: str) -> int:
        """Puts the jobs that are not running in another queue, as `Job.move` does.

        It takes completed jobs only if the query names their state.
        """
        return bulk_action(self, "move", queue=check_name(queue, "The queue")).run(self._advance)

    def cancel(self) -> int:
        """Cancels the jobs, and stops those that are running."""
        return bulk_action(self, "cancel").run(self._advance)

    def fail(self, reason: str) -> int:
        """Fails the unfinished jobs for good."""
        return bulk_action(self, "fail", reason=reason).run(self._advance)

    def archive(self) -> int:
        """Files the finished jobs under their UTC days, and keeps them."""
        return bulk_action(self, "archive").run(self._advance)

    def remove(self) -> int:
        """Deletes the jobs. Those that are running are stopped first."""
        return bulk_action(self, "remove").run(self._advance)

    atake = async_version(take)
    asearch = async_version(search)
    acount = async_version(count)
    aretry = async_version(retry, is_long=True)
    amove = async_version(move, is_long=True)
    acancel = async_version(cancel, is_long=True)
    afail = async_version(fail, is_long=True)
    aarchive = async_version(archive, is_long=True)
    aremove = async_version(remove, is_long=True)

    def __bool__(self) -> bool:
        raise TypeError("A query is lazy, and neither true nor false. Test its count() or take(1).")

    def _chunks(self) -> Iterator[Sequence[JobInfo[R]]]:
        return map(self._described, self._pages(payloads=True))

    def _described(self, jobs: list[StoredJob]) -> list[JobInfo[R]]:
        reasons = explain_blockers(self._context.store, jobs)
        return [JobInfo(job, self._signature, reasons.get(job.id), store=self._context.store) for job in jobs]

    def _pages(
        self, before: int | None = None, *, payloads: bool = False, size: int = PAGE
    ) -> Iterator[list[StoredJob]]:
        return self._conditions.matching(self._context.store, before, payloads=payloads, size=size)


def bulk_action(jobs: Jobs[Any], name: str, *, queue: str | None = None, reason: str = "") -> BulkAction:
    """The query's action of this name, not yet run, for a caller that shows a count first."""
    return BulkAction(jobs._context, jobs._conditions, name, queue=queue, reason=reason)
