"""Daemon threads. Those of `concurrent.futures` would keep the process from exiting while a handler hangs."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def run_in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Starts a daemon thread, and returns a future for its result."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    start_thread(name, run)
    return future


class DaemonThreadPool:
    """Runs calls in order of arrival. It adds threads until all the calls run at once, or it has `most`."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = 0
        self._unfinished = 0
        self._lock = threading.Lock()

    def start(self) -> None:
        """Starts the first thread, so that calls are served even if the system later allows no more."""
        if self._most and not self._threads:
            start_thread(self._name, self._serve)
            self._threads = 1

    def submit(self, calls: Sequence[Callable[[], object]]) -> None:
        """Queues the calls, which must not raise."""
        with self._lock:
            self._unfinished += len(calls)
            missing = min(self._unfinished, self._most) - self._threads
            self._threads += max(missing, 0)
        for call in calls:
            self._work.put(call)
        for _ in range(missing):
            try:
                start_thread(self._name, self._serve)
            except RuntimeError:  # the system allows no more, so the work waits for those that there are
                with self._lock:
                    self._threads -= 1

    def allow(self, most: int) -> None:
        """Raises the limit on threads to `most`, if it is lower."""
        with self._lock:
            self._most = max(self._most, most)

    def extra_thread(self, name: str) -> "DaemonThreadPool":
        """A pool of one more thread, for calls that must share a thread. The caller closes it."""
        return DaemonThreadPool(1, name)

    def close(self) -> None:
        """Ends each thread, once the calls that were submitted are done."""
        for _ in range(self._threads):
            self._work.put(None)

    def _serve(self) -> None:
        while call := self._work.get():
            call()
            del call  # or an idle thread would keep its last job's arguments
            with self._lock:
                self._unfinished -= 1
