"""The timer for attempts' timeouts."""

import threading
import time
from collections.abc import Callable

from treadle.worker.executor import AttemptKey
from treadle.worker.threads import start_thread


class TimeoutTimer:
    """Calls `on_timeout` at each attempt's deadline, from a thread that a blocked event loop does not hold up."""

    def __init__(self, on_timeout: Callable[[AttemptKey], None]) -> None:
        self._on_timeout = on_timeout
        self._deadlines: dict[AttemptKey, float] = {}
        self._next = float("inf")
        self._changed = threading.Condition()
        self._started = self._closed = False

    def set(self, key: AttemptKey, deadline: float) -> None:
        """Sets an attempt's deadline, by `time.monotonic`."""
        with self._changed:
            if not self._started:
                start_thread("treadle-timeouts", self._watch)  # if this raises, the next attempt tries again
                self._started = True
            self._deadlines[key] = deadline
            if deadline < self._next:
                self._changed.notify()

    def clear(self, key: AttemptKey) -> None:
        """Forgets an attempt's deadline."""
        with self._changed:
            self._deadlines.pop(key, None)

    def close(self) -> None:
        """Ends the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
                    del self._deadlines[key]
                    self._on_timeout(key)
                self._next = min(self._deadlines.values(), default=now + 3600)
                self._changed.wait(min(self._next - now, threading.TIMEOUT_MAX))  # 49 days on Windows
