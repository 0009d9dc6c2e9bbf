"""An isolated child's main thread, which runs the event loop and blocking handlers in turn."""

import asyncio
import threading
import warnings
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from treadle.worker.loop import prepare_loop
from treadle.worker.running_loop import outside_the_loop
from treadle.worker.threads import DaemonThreadPool, start_thread

T = TypeVar("T")


class MainThread(DaemonThreadPool):
    """A pool whose only thread is the main one. That stops the event loop to make a call.

    During a blocking handler another thread runs the loop, so that async listeners and the lifespan's tasks go on.
    """

    def __init__(self) -> None:
        super().__init__(0, "treadle-handler")
        self._loop = asyncio.new_event_loop()
        self._calls: deque[Callable[[], object]] = deque()
        self._borrower: threading.Thread | None = None  # the other thread, while it has the loop
        self._is_wanted_back = False
        self._handlers_loop: asyncio.AbstractEventLoop | None = None
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 and 3.13 warn as they make the first loop
            self._keep_a_current_loop()

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine to its end, and meanwhile makes the calls that are submitted."""

        async def prepared() -> None:
            prepare_loop(1)
            await main

        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        runner.get_loop()
        try:
            task = self._start(prepared())
            while not task.done():
                if self._calls:
                    self._calls.popleft()()
                else:
                    self._run_loop()
            task.result()
        finally:
            with outside_the_loop():
                runner.close()

    def submit(self, calls: Sequence[Callable[[], object]]) -> None:
        """Queues the calls, which must not raise."""
        self._calls.extend(calls)
        self._loop.call_soon_threadsafe(self._loop.stop)

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Has another thread run the loop during the block."""
        self._keep_a_current_loop()
        self._lend_loop()
        try:
            yield
        finally:
            self._take_loop_back()

    def run_while_blocked(self, pending: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the loop and on the main thread, from inside `blocked`."""
        self._take_loop_back()
        try:
            task = self._start(pending)
            while not task.done():
                self._run_loop()
            return task.result()
        finally:
            self._lend_loop()

    def _start(self, pending: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(pending)
        task.add_done_callback(lambda _: self._loop.stop())
        return task

    def _run_loop(self) -> None:
        with outside_the_loop():  # Playwright's sync API leaves its own loop marked as running
            self._loop.run_forever()

    def _lend_loop(self) -> None:
        def run() -> None:
            while not self._is_wanted_back:
                self._loop.run_forever()

        self._is_wanted_back = False
        self._borrower = start_thread("treadle-loop", run)

    def _take_loop_back(self) -> None:
        if self._borrower:
            self._is_wanted_back = True
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._borrower.join()
            self._borrower = None

    def _keep_a_current_loop(self) -> None:
        """Sees that `get_event_loop` gives an idle loop, even after an earlier job's `asyncio.run` or `close`."""
        with outside_the_loop(), suppress(RuntimeError):
            self._handlers_loop = asyncio.get_event_loop()
        if not self._handlers_loop or self._handlers_loop.is_closed():
            self._handlers_loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._handlers_loop)
