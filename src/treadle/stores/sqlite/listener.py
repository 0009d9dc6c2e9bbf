"""Wake-ups, from a counter that writers raise."""

import threading
import time
from contextlib import suppress

from treadle.model.errors import StoreUnavailable
from treadle.stores.sqlite.database import Database

# Seconds between looks for another process's writes.
POLL = 0.003
POLL_WITH_BELL = 0.02  # for those that ring none: a commit on a user's own connection, or from another container

_OLD_RINGS = 1000  # that one wait discards, so that a flood cannot hold it


class SignalListener:
    """Watches the counter. A writer rings the bell, and nudges it if they share a process, so that it looks at once."""

    def __init__(self, database: Database, listeners: set["SignalListener"]) -> None:
        self._database = database
        self._listeners = listeners
        self._quiet = threading.Lock()  # released by a nudge; an Event costs twice as much to wait on
        self._ear = database.bell.ear() if database.bell else None
        self._seen = self._look()
        listeners.add(self)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if self._ear:
            self._ear.setblocking(False)
            with suppress(BlockingIOError):
                for _ in range(_OLD_RINGS):  # the counter says all that they do
                    self._ear.recv(1)
        while True:
            signal = self._look()
            if signal is not None and signal != self._seen:
                self._seen = signal
                return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            if self._ear:
                self._ear.settimeout(min(left, POLL_WITH_BELL))
                with suppress(TimeoutError):
                    self._ear.recv(1)
                    return True  # at once; the next wait reads the counter, and so returns a stray True
            else:
                self._quiet.acquire(timeout=min(left, POLL if self._database.shared else 1))

    def nudge(self) -> None:
        try:  # noqa: SIM105 (suppress() is slow for a path that every write takes)
            self._quiet.release()
        except RuntimeError:
            pass  # it has a nudge already

    def close(self) -> None:
        self._listeners.discard(self)
        if self._ear:
            self._ear.close()

    def _look(self) -> int | None:
        try:
            return self._database.signal(patience=0.05)
        except StoreUnavailable:
            return None
