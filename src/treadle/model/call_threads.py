"""The threads that Treadle's async methods block in. A loop's default executor is the user's, and may be full."""

import asyncio
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MOST_SHARED_THREADS = 32
_IDLE_SECONDS = 5

# A worker sets this to learn of each call, since cancelling the caller does not stop the call's thread.
ON_CALL: ContextVar[Callable[[Future[Any]], None] | None] = ContextVar("treadle_on_call", default=None)
_IN_CALL = ContextVar("treadle_in_call", default=False)


async def in_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Makes a short blocking call in one of the threads that such calls share."""
    # A listener in a shared thread may make a call of its own. Queuing that behind the listener could deadlock.
    start = _start_thread if _IN_CALL.get() else _shared.submit
    return await _call(start, partial(fn, *args, **kwargs))


async def in_own_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Makes a call that may block for long in a new thread, where it holds up no other call."""
    return await _call(_start_thread, partial(fn, *args, **kwargs))


def _call(start: Callable[[Callable[[], None]], None], fn: Callable[[], T]) -> "asyncio.Future[T]":
    future: Future[T] = Future()
    variables = copy_context()
    variables.run(_IN_CALL.set, True)

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(variables.run(fn))
            except BaseException as error:
                future.set_exception(error)

    start(run)
    if on_call := ON_CALL.get():
        on_call(future)
    return asyncio.wrap_future(future)


def _start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="treadle-call", daemon=True).start()  # a daemon does not hold up the exit


class _SharedThreads:
    """Runs calls in order of arrival, on threads that start on demand and end when idle."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        self._pid = os.getpid()

    def submit(self, call: Callable[[], None]) -> None:
        if self._pid != os.getpid():
            self._reset()  # a fork copies the parent's calls, but not its threads
        with self._lock:
            if self._threads < min(self._unfinished + 1, MOST_SHARED_THREADS):
                _start_thread(self._serve)
                self._threads += 1
            self._unfinished += 1
            self._waiting.put(call)

    def _serve(self) -> None:
        while True:
            try:
                self._waiting.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


_shared = _SharedThreads()
