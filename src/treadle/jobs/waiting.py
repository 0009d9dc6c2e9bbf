"""The pauses of a wait for a job. In a handler, they lend its slot to other jobs."""

import asyncio
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Self

from treadle.context import AppContext
from treadle.jobs.attempt import CURRENT, Attempt
from treadle.jobs.handler_threads import responsible_attempt
from treadle.jobs.shared_limits import check_shared_limit
from treadle.jobs.waiters import Waiter, add_waiter, remove_waiter
from treadle.model.call_threads import in_thread
from treadle.model.errors import TreadleError
from treadle.model.loop_event import LoopEvent
from treadle.stores.protocol import JoiningStore
from treadle.stores.types import FINISHED, StoredJob

_STOP_CHECK_SECONDS = 0.05
_LONGEST_STEP = 1.0  # on Windows, Ctrl+C does not end a wait for a lock


def is_in_joined_transaction(context: AppContext) -> bool:
    """Whether the calling thread has a framework's transaction open on SQLite, so that all its writes go there."""
    return isinstance(store := context.store, JoiningStore) and store.find_transaction() is not None


def refuse_wait_in_transaction(context: AppContext, what: str) -> None:
    """Raises TreadleError if the calling thread's transaction keeps every worker from writing."""
    if is_in_joined_transaction(context):
        raise TreadleError(
            f"{what} cannot end while this transaction holds SQLite's write lock. Wait after the commit."
        )


class Wait:
    """One wait for a job. Leaving its block waits for a slot again, if a pause lent the handler's."""

    def __init__(self, context: AppContext, *, has_timeout: bool = False) -> None:
        self._context = context
        self._is_checked = False  # for a transaction that would keep the job from ending
        self._check: asyncio.Future[None] | None = None
        self._has_timeout = has_timeout
        self._lender: Attempt | None = None  # from the first pause
        self._gates_seen: set[str] = set()

    def pause(self, job: StoredJob, seconds: float) -> None:
        """Sleeps between two polls of `job`. Raises TreadleError if it could not end, or no more slots can be lent.

        In a handler that was asked to stop it raises CancelledError, as `apause` does.
        """
        self._prepare(job)
        time.sleep(seconds)

    async def apause(self, job: StoredJob, seconds: float) -> None:
        """The async form of `pause`."""
        await self._aprepare(job)
        await asyncio.sleep(seconds)

    def until_changed(self, job: StoredJob, end: float, *, sees_all: bool = False) -> StoredJob | None:
        """Pauses until the job changes, or until `end` on the monotonic clock. Returns the job, or None if it is gone.

        The job's end is seen at once. Any other change may take a second, unless `sees_all`.
        """
        store = self._context.store
        unwoken = threading.Lock()  # a signal's exception cannot leave this half changed, as it can an Event
        unwoken.acquire()
        waiter = Waiter(job, unwoken.release, sees_all=sees_all)
        self._prepare(job)
        try:
            if not add_waiter(store, waiter):
                time.sleep(_poll_seconds(end))
                return store.get([job.id], payloads=False).get(job.id)
            while (seconds := self._step(end)) > 0 and not unwoken.acquire(timeout=seconds):
                self._prepare(job)
        finally:
            remove_waiter(store, waiter)
        return _answer(waiter)

    async def auntil_changed(self, job: StoredJob, end: float, *, sees_all: bool = False) -> StoredJob | None:
        """The async form of `until_changed`."""
        store, changed = self._context.store, LoopEvent()
        waiter = Waiter(job, changed.set, sees_all=sees_all)
        await self._aprepare(job)
        try:
            if not add_waiter(store, waiter):
                await asyncio.sleep(_poll_seconds(end))
                return (await in_thread(store.get, [job.id], payloads=False)).get(job.id)
            while (seconds := self._step(end)) > 0 and not await changed.wait(seconds):
                await self._aprepare(job)
        finally:
            remove_waiter(store, waiter)
        return _answer(waiter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        if not (attempt := self._lender) or not (slot := attempt.retake_slot()):
            return
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return  # the jobs that have the slots may need the loop that this call blocks
        while not _may_go_on(attempt, slot):
            wait([slot], _STOP_CHECK_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc: object) -> None:
        if self._check and not self._check.get_loop().is_closed():
            self._check.cancel()
        if kind is GeneratorExit or not (attempt := self._lender) or not (slot := attempt.retake_slot()):
            return
        on_loop = asyncio.wrap_future(slot)
        while not _may_go_on(attempt, slot):
            await asyncio.wait([on_loop], timeout=_STOP_CHECK_SECONDS)

    def _step(self, end: float) -> float:
        """The seconds to block for. A handler looks up often, to see whether it must stop."""
        return min(end - time.monotonic(), _STOP_CHECK_SECONDS if self._lender or CURRENT.get() else _LONGEST_STEP)

    def _prepare(self, job: StoredJob) -> None:
        self._check_transaction(job)
        if attempt := CURRENT.get():
            attempt.raise_if_stopped()
        if (lender := self._lend(job)) and self._is_at_new_gate(job):
            check_shared_limit(lender, job, has_timeout=self._has_timeout)

    async def _aprepare(self, job: StoredJob) -> None:
        await self._acheck_transaction(job)
        if (lender := self._lend(job)) and self._is_at_new_gate(job):
            await in_thread(check_shared_limit, lender, job, has_timeout=self._has_timeout)

    def _check_transaction(self, job: StoredJob) -> None:
        if not self._is_checked and job.state not in FINISHED:  # a reader of output pauses once after the job's end
            self._is_checked = True
            refuse_wait_in_transaction(self._context, f"Job {job.id}")

    async def _acheck_transaction(self, job: StoredJob) -> None:
        """Asks in the thread that has the task's transactions. That may be busy, so the wait goes on meanwhile."""
        if not self._check and job.state not in FINISHED and (provider := self._context.transactions):
            if not isinstance(self._context.store, JoiningStore):
                return
            self._check = asyncio.ensure_future(provider.run_in_its_thread(partial(self._check_transaction, job)))
            await asyncio.wait([self._check], timeout=_STOP_CHECK_SECONDS)
        if self._check and self._check.done():
            self._check.result()

    def _lend(self, job: StoredJob) -> Attempt | None:
        if attempt := responsible_attempt():
            self._lender = attempt
            attempt.lend_slot(job)
        return attempt

    def _is_at_new_gate(self, job: StoredJob) -> bool:
        gates = {each.gate for each in job.ordered_gates} | ({job.parked_on} if job.parked_on else set())
        if job.state == "ready":  # a job that is kept in line may have no `parked_on`
            gates |= {f"{rule}#{key}" for rule, key in job.keys}
        is_new = not gates <= self._gates_seen
        self._gates_seen |= gates
        return is_new


def _poll_seconds(end: float) -> float:
    return max(0, min(end - time.monotonic(), _STOP_CHECK_SECONDS))


def _answer(waiter: Waiter) -> StoredJob | None:
    if waiter.error:
        raise waiter.error
    return waiter.job


def _may_go_on(attempt: Attempt, slot: Future[None]) -> bool:
    """A handler that must stop has only a second to, so it does not wait for a slot."""
    return slot.done() or attempt.is_stopping
