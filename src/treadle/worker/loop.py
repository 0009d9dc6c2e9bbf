"""The event loop of a worker that does not borrow the user's."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from treadle.jobs.attempt import CURRENT
from treadle.model.call_threads import ON_CALL
from treadle.worker.attempt import WorkerAttempt

P = ParamSpec("P")
T = TypeVar("T")

_SPARE_THREADS = 32  # the most that asyncio gives a program, for a handler that uses several


class _TrackingExecutor(ThreadPoolExecutor):
    """Tells each attempt what its handler sends to threads.

    Cancelling `asyncio.to_thread` leaves its thread running. The attempt waits for that, or a retry would overlap it.
    """

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        _track(future)
        return future


def _track(future: Future[Any]) -> None:
    if isinstance(attempt := CURRENT.get(), WorkerAttempt):
        attempt.offloaded = [*(each for each in attempt.offloaded if not each.done()), future]


def prepare_loop(slots: int) -> None:
    """Gives the running loop a default executor with a thread for each slot, and has attempts track their threads."""
    # The executor that this replaces lets its threads go when it is collected.
    asyncio.get_running_loop().set_default_executor(_TrackingExecutor(slots + _SPARE_THREADS, "asyncio"))
    ON_CALL.set(_track)


def run_on_own_loop(main: Coroutine[Any, Any, None], slots: int = 1) -> None:
    """Runs a coroutine to its end on a new event loop."""

    async def prepared() -> None:
        prepare_loop(slots)
        await main

    asyncio.run(prepared())
