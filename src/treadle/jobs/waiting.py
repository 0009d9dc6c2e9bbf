"""The pauses of a wait for a job. In a handler, they lend its slot to other jobs."""

import asyncio
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Self

from treadle.jobs.attempt import CURRENT, Attempt
from treadle.stores.types import StoredJob

_STOP_CHECK_SECONDS = 0.05


class Wait:
    """One wait for a job. Leaving its block waits for a slot again, if a pause lent the handler's."""

    def __init__(self) -> None:
        self._lender: Attempt | None = None  # the current attempt, from the first pause

    def pause(self, job: StoredJob, seconds: float) -> None:
        """Sleeps between two polls of `job`. Raises TreadleError if the worker can lend no more slots."""
        self._lend(job)
        time.sleep(seconds)

    async def apause(self, job: StoredJob, seconds: float) -> None:
        """The async form of `pause`."""
        self._lend(job)
        await asyncio.sleep(seconds)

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
        if kind is GeneratorExit or not (attempt := self._lender) or not (slot := attempt.retake_slot()):
            return
        on_loop = asyncio.wrap_future(slot)
        while not _may_go_on(attempt, slot):
            await asyncio.wait([on_loop], timeout=_STOP_CHECK_SECONDS)

    def _lend(self, job: StoredJob) -> None:
        if attempt := CURRENT.get():
            self._lender = attempt
            attempt.lend_slot(job)


def _may_go_on(attempt: Attempt, slot: Future[None]) -> bool:
    """A handler that must stop has only a second to, so it does not wait for a slot."""
    return slot.done() or attempt.is_stopping
