"""Wake-ups, from a counter that writers raise."""

import threading
import time

from treadle.model.errors import StoreUnavailable
from treadle.stores.sqlite.database import Database

POLL = 0.003  # seconds between looks for another process's writes


class SignalListener:
    """Watches the counter. A writer in this process also nudges it, to look at once."""

    def __init__(self, database: Database, listeners: set["SignalListener"]) -> None:
        self._database = database
        self._listeners = listeners
        self._quiet = threading.Lock()  # released by a nudge; an Event costs twice as much to wait on
        self._seen = self._look()
        listeners.add(self)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            signal = self._look()
            if signal is not None and signal != self._seen:
                self._seen = signal
                return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self._quiet.acquire(timeout=min(left, POLL if self._database.shared else 1))

    def nudge(self) -> None:
        try:  # noqa: SIM105 (suppress() is slow for a path that every write takes)
            self._quiet.release()
        except RuntimeError:
            pass  # it has a nudge already

    def close(self) -> None:
        self._listeners.discard(self)

    def _look(self) -> int | None:
        try:
            return self._database.signal(patience=0.05)
        except StoreUnavailable:
            return None
