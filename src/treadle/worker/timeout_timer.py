"""The timer for attempts' timeouts."""

import threading
import time
from collections.abc import Callable
from math import inf

from treadle.worker.executor import AttemptKey
from treadle.worker.threads import start_thread

_LONGEST_SLEEP = 1.0  # seconds with no deadline; the jobs with a longer timeout that begin meanwhile wake nothing


class TimeoutTimer:
    """Calls `on_timeout` at each attempt's deadline, from a thread that a blocked event loop does not hold up."""

    def __init__(self, on_timeout: Callable[[AttemptKey], None]) -> None:
        self._on_timeout = on_timeout
        self._deadlines: dict[AttemptKey, float] = {}
        self._next = inf  # when the thread will wake; only an earlier deadline takes the lock, to wake it sooner
        self._changed = threading.Condition()
        self._started = self._closed = False

    def set(self, key: AttemptKey, deadline: float) -> None:
        """Sets an attempt's deadline, by `time.monotonic`."""
        self._deadlines[key] = deadline
        if deadline < self._next:
            with self._changed:
                if not self._started:
                    start_thread("treadle-timeouts", self._watch)  # if this raises, the next attempt tries again
                    self._started = True
                self._changed.notify()

    def clear(self, key: AttemptKey) -> None:
        """Forgets an attempt's deadline."""
        self._deadlines.pop(key, None)

    def close(self) -> None:
        """Ends the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while not self._closed:
                self._next = inf  # first, so that a deadline which the copy lacks wakes the thread again
                now, deadlines = time.monotonic(), self._deadlines.copy()
                for key in [key for key, deadline in deadlines.items() if deadline <= now]:
                    del deadlines[key]
                    if self._deadlines.pop(key, None) is not None:
                        self._on_timeout(key)
                self._next = min(deadlines.values(), default=now + _LONGEST_SLEEP)
                self._changed.wait(min(self._next - now, threading.TIMEOUT_MAX))  # 49 days on Windows
