"""Lets concurrent async calls share one trip to the store."""

import asyncio
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from treadle.model.errors import StoreUnavailable

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_LARGEST_BATCH = 1000
_IDLE_SECONDS = 5


class RequestBatcher(Generic[Item, Answer]):
    """Sends requests from a thread. Those that arrive during one send share the next.

    `send` is all or none, and answers each item in order.
    """

    def __init__(self, send: Callable[[list[Item]], Sequence[Answer]]) -> None:
        self._send = send
        self._reset()

    def _reset(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Item, asyncio.Future[Answer] | Future[Answer]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._serving = False
        self._pid = os.getpid()

    def submit(self, item: Item) -> "asyncio.Future[Answer]":
        """Queues one request, and returns the future of its answer."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue(item, future)
        return future

    def submit_from_thread(self, item: Item) -> Future[Answer]:
        """As `submit`, for a caller that needs no event loop."""
        future: Future[Answer] = Future()
        self._queue(item, future)
        return future

    def _queue(self, item: Item, future: "asyncio.Future[Answer] | Future[Answer]") -> None:
        if self._pid != os.getpid():
            self._reset()  # a fork copies the parent's calls, but not its thread
        with self._lock:
            self._waiting.put((item, future))
            if not self._serving:
                threading.Thread(target=self._serve, name="treadle-batcher", daemon=True).start()
                self._serving = True

    def _serve(self) -> None:
        while True:
            try:
                batch = [self._waiting.get(timeout=_IDLE_SECONDS)]
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._serving = False
                        return
                continue
            batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), _LARGEST_BATCH))]
            by_loop = defaultdict(list)
            for (_, future), answer in zip(batch, self._answers([item for item, _ in batch]), strict=True):
                if isinstance(future, Future):
                    _resolve([(future, answer)])
                else:
                    by_loop[future.get_loop()].append((future, answer))
            for loop, answered in by_loop.items():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(_resolve, answered)

    def _answers(self, items: list[Item]) -> Sequence[Answer | Exception]:
        """An answer or an error for each item."""
        try:
            return self._send(items)
        except Exception as error:
            if len(items) == 1 or isinstance(error, StoreUnavailable):
                return [error] * len(items)
        # One caller's mistake must not fail the others.
        return [self._answers([item])[0] for item in items]


def _resolve(answered: Sequence[tuple["asyncio.Future[Any] | Future[Any]", Any]]) -> None:
    for future, answer in answered:
        if not future.done():
            (future.set_exception if isinstance(answer, Exception) else future.set_result)(answer)
