"""Tells a process's waiters when their jobs change, by shared reads and one subscription for each store."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence

from treadle.model.errors import TreadleError
from treadle.stores.protocol import EndSubscription, NotifyingStore, Store
from treadle.stores.types import StoredJob

_SHORTEST_PAUSE = 2**-10
_LONGEST_PAUSE = 2**-4  # between reads of a job whose end will not be notified
_LONGEST_MARKED_PAUSE = 1.0  # between reads of a marked job, in case its notification is lost
_MARK_AFTER = 2**-6  # seconds of waiting; until then, reads come often enough to need no mark or subscription
_MARK_SECONDS = 60.0  # that a mark lasts; it is renewed at half of that
_MARK_RETRY_SECONDS = 5.0
_LINGER_SECONDS = 1.0  # with no waiter, so that one wait after another need not subscribe each time
_CLOSE_CHECK_SECONDS = 0.1
_LARGEST_READ = 1000


class Waiter:
    """One wait for a job to differ from `job`. Before `wake` is called, `job` is replaced or `error` is set.

    Only a job's end is notified. So a waiter that `sees_all` changes, such as progress, has its job read often.
    """

    def __init__(self, job: StoredJob, wake: Callable[[], object], *, sees_all: bool) -> None:
        self.id = job.id
        self.job: StoredJob | None = job._replace(args="", result=None, needs=())  # as a read with no payloads has it
        self.error: Exception | None = None
        self.wake = wake
        self.sees_all = sees_all
        self.began = time.monotonic()
        self.read_at = self.began  # when its job is next read


class _Waiters:
    """One store's waiters. One thread reads their jobs, and another listens. Both end once nobody waits.

    Race: a job ends just as it is marked, in a write that missed the mark and that the next read misses. So reads
    follow each mark closely, and then slow down.
    """

    def __init__(self, store: Store, process: "_Process") -> None:
        self.store = store
        self._process = process
        self.waiters: set[Waiter] = set()
        self.is_closed = False
        self.threads = [threading.Thread(target=self._serve, name="treadle-waiters", daemon=True)]
        self._nudge = threading.Event()
        self._has_waiters = threading.Event()
        self._subscription: EndSubscription | None = None
        self._marked: dict[str, float] = {}  # when, by id, oldest first
        self._mark_from = 0.0
        self._heard: list[Sequence[str] | None] = []
        self._used_at = time.monotonic()

    def add(self, waiter: Waiter) -> None:
        """Adds a waiter. The caller has the process's lock."""
        waiter.read_at = _next_multiple(waiter.began, _SHORTEST_PAUSE)
        self.waiters.add(waiter)
        self._has_waiters.set()
        self._nudge.set()

    def close(self) -> None:
        """Has the threads end. The caller has the process's lock."""
        self.is_closed = True
        self._has_waiters.set()
        self._nudge.set()

    def _serve(self) -> None:
        while True:
            self._nudge.clear()
            with self._process.lock:
                waiters, heard, self._heard = list(self.waiters), self._heard, []
                if waiters:
                    self._used_at = time.monotonic()
                elif self.is_closed or time.monotonic() >= self._used_at + _LINGER_SECONDS:
                    self._process.close(self)
                    return
                else:
                    self._has_waiters.clear()
            due = self._due(waiters, heard)
            for at in range(0, len(due), _LARGEST_READ):
                self._read(due[at : at + _LARGEST_READ])
            if not due:
                next_at = min((each.read_at for each in waiters), default=self._used_at + _LINGER_SECONDS)
                self._nudge.wait(next_at - time.monotonic())

    def _due(self, waiters: list[Waiter], heard: list[Sequence[str] | None]) -> list[Waiter]:
        """Forgets the marks that are spent, lost or old, and returns the waiters whose jobs must be read now."""
        now = time.monotonic()
        if None in heard:
            self._marked.clear()
            return waiters
        while (oldest := next(iter(self._marked), None)) and now > self._marked[oldest] + _MARK_SECONDS / 2:
            del self._marked[oldest]
        notified = {id for ids in heard for id in ids or ()}
        for id in notified:
            self._marked.pop(id, None)
        return [each for each in waiters if each.read_at <= now or each.id in notified]

    def _read(self, waiters: list[Waiter]) -> None:
        try:
            found = self.store.get(list({each.id for each in waiters}), payloads=False)
            unchanged = [each for each in waiters if found.get(each.id) == each.job]
            for each in set(waiters).difference(unchanged):
                each.job = found.get(each.id)
                self._wake(each)
            began_by = time.monotonic() - _MARK_AFTER
            self._mark(list({each.id for each in unchanged if each.began <= began_by and each.id not in self._marked}))
        except Exception as error:
            for each in waiters:
                self._wake(each, error)
            return
        now = time.monotonic()
        for each in unchanged:
            each.read_at = _next_multiple(now, self._pause(each, now))

    def _pause(self, waiter: Waiter, now: float) -> float:
        """A power of two, so that waiters which began at different times fall due together and share a read."""
        pause = min((now - waiter.began) / 8, _LONGEST_PAUSE)
        if (marked_at := self._marked.get(waiter.id)) is not None and not waiter.sees_all:
            pause = min(2 * (now - marked_at), _LONGEST_MARKED_PAUSE)
        return math.ldexp(1, math.floor(math.log2(max(pause, _SHORTEST_PAUSE))))

    def _mark(self, ids: list[str]) -> None:
        if not ids or time.monotonic() < self._mark_from:
            return
        if self._subscription is None:
            if not isinstance(self.store, NotifyingStore):
                self._mark_from = math.inf
                return
            self._subscription = subscription = self.store.listen_for_ends()
            listener = threading.Thread(target=self._listen, args=[subscription], name="treadle-ends", daemon=True)
            try:
                listener.start()
            except RuntimeError:  # the system allows no more threads, so the waiters go on polling
                subscription.close()
                self._mark_from = math.inf
                return
            self.threads.append(listener)
        try:
            if self._subscription.is_connected():
                self._subscription.mark(ids, _MARK_SECONDS)
                self._marked.update(dict.fromkeys(ids, time.monotonic()))
        except TreadleError:  # such as for a role that may only read, whose waiters go on polling
            self._mark_from = time.monotonic() + _MARK_RETRY_SECONDS

    def _wake(self, waiter: Waiter, error: Exception | None = None) -> None:
        with self._process.lock:
            if waiter not in self.waiters:
                return
            self.waiters.remove(waiter)
        waiter.error = error
        waiter.wake()

    def _listen(self, subscription: EndSubscription) -> None:
        try:
            while self._has_waiters.wait() and not self.is_closed:
                if (ids := subscription.wait(_CLOSE_CHECK_SECONDS)) is None or ids:
                    self._hear(ids)
        finally:
            self._mark_from = math.inf
            self._hear(None)
            subscription.close()

    def _hear(self, ids: Sequence[str] | None) -> None:
        with self._process.lock:
            self._heard.append(ids)
        self._nudge.set()


def _next_multiple(now: float, step: float) -> float:
    return now - now % step + step


class _Process:
    """The waiters of one process, by the `id` of their store."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may close an abandoned wait in a thread that has the lock
        self.by_store: dict[int, _Waiters] = {}

    def close(self, waiters: _Waiters) -> None:
        """Forgets a store's waiters, and has their threads end. The caller has the lock."""
        if self.by_store.get(id(waiters.store)) is waiters:
            del self.by_store[id(waiters.store)]
        waiters.close()


# By pid, since a fork copies no thread and may run no hook. A child keeps its parent's entry and never uses it: if that
# were collected, its connection would end the parent's session.
_processes: dict[int, _Process] = {}


def _this_process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def add_waiter(store: Store, waiter: Waiter) -> bool:
    """Has the waiter woken once, from another thread, when its job has changed or cannot be read.

    False if the system allows no more threads, so that the caller must read the job itself.
    """
    process = _this_process()
    with process.lock:
        if not (waiters := process.by_store.get(id(store))):
            waiters = _Waiters(store, process)
            try:
                waiters.threads[0].start()
            except RuntimeError:
                return False
            process.by_store[id(store)] = waiters
        waiters.add(waiter)
    return True


def remove_waiter(store: Store, waiter: Waiter) -> None:
    """Gives up a wait, unless it has ended."""
    process = _this_process()
    with process.lock:
        if waiters := process.by_store.get(id(store)):
            waiters.waiters.discard(waiter)


def release_subscription(store: Store) -> None:
    """Ends the store's subscription and threads now, unless somebody is waiting."""
    process = _this_process()
    with process.lock:
        if not (waiters := process.by_store.get(id(store))) or waiters.waiters:
            return
        process.close(waiters)
    for thread in waiters.threads:
        thread.join(1)
