"""Wake-ups, from a counter that writers raise."""

import threading
import time
from contextlib import suppress

from treadle.model.errors import StoreUnavailable
from treadle.stores.sqlite.database import SqliteDatabase

# Seconds between reads of the counter, to find the writes of other processes.
POLL_SECONDS = 0.003
POLL_SECONDS_WITH_SOCKET = 0.02  # for writes that notify no socket: in a user's transaction, or another container

_CLAIM_SECONDS = 0.001  # a notification is followed by a claim, which a read of the counter would slow by a tenth
_MAX_DISCARDED = 1000  # old notifications that one wait discards, so that a flood cannot hold it


class CounterSubscription:
    """A `WorkSubscription` that polls the database's counter. A writer cuts the wait short through the wake socket, or
    by calling `wake` from the same process.
    """

    def __init__(self, database: SqliteDatabase, subscriptions: set["CounterSubscription"]) -> None:
        self._database = database
        self._subscriptions = subscriptions
        self._unwoken = threading.Lock()  # released by `wake`; an Event costs twice as much to wait on
        self._socket = database.wake_socket.bind() if database.wake_socket else None
        self._seen = self._read_counter()
        self._was_notified = False
        subscriptions.add(self)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if self._was_notified:
            self._was_notified = False
            time.sleep(min(_CLAIM_SECONDS, timeout))
        if self._socket:
            self._socket.setblocking(False)
            with suppress(BlockingIOError):
                for _ in range(_MAX_DISCARDED):  # the counter already shows the writes behind old notifications
                    self._socket.recv(1)
        while True:
            signal = self._read_counter()
            if signal is not None and signal != self._seen:
                self._seen = signal
                return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            if self._socket:
                self._socket.settimeout(min(left, POLL_SECONDS_WITH_SOCKET))
                with suppress(TimeoutError):
                    self._socket.recv(1)
                    self._was_notified = True
                    return True  # at once; the next wait reads the counter, and so returns a stray True
            else:
                self._unwoken.acquire(timeout=min(left, POLL_SECONDS if self._database.shared else 1))

    def wake(self) -> None:
        """Makes a waiting thread read the counter now."""
        try:  # noqa: SIM105 (suppress() is slow for a path that every write takes)
            self._unwoken.release()
        except RuntimeError:
            pass  # an earlier wake-up is still pending

    def close(self) -> None:
        self._subscriptions.discard(self)
        if self._socket:
            self._socket.close()

    def _read_counter(self) -> int | None:
        try:
            return self._database.read_counter(timeout=0.05)
        except StoreUnavailable:
            return None
