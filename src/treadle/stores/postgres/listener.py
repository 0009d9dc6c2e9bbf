"""Wake-ups, by LISTEN on a connection of their own."""

import os
import time
from collections.abc import Callable, Sequence

import psycopg
from psycopg.sql import Identifier

from treadle.model.errors import TreadleError
from treadle.stores.postgres import sessions, wire
from treadle.stores.postgres.pools import Connection, inherited

# A commit that overlaps a notifying one sends no notification itself. These are the seconds after a notification at
# which to look again for such commits.
_RECHECK_DELAYS = (0.02, 0.25)
_RECONNECT_SECONDS = 1.0
_PROBE_SECONDS = 15.0  # between tests of the connection: one that was dropped silently looks like an idle one
_ANSWER_SECONDS = 3.0
_POOLER_SECONDS = 300.0  # between tests of whether a pooler still shares its sessions


class NotifyListener:
    """A `WorkSubscription` that waits for notifications on one channel, and reconnects after an outage.

    Behind a pooler that shares sessions it only sleeps, since its LISTEN would stay on a session that others use.
    """

    def __init__(self, connect: Callable[[], Connection], channel: str, *, may_be_pooled: bool) -> None:
        self.connections = 0  # how many times it has begun to listen
        self.is_connected = False
        self.payloads: list[bytes] = []  # of the notifications that ended the last wait
        self._may_be_pooled = may_be_pooled
        self._connect = connect
        self._listen = "LISTEN " + Identifier(channel).as_string()
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._probe_at = 0.0
        self._rechecks: list[float] = []

    def wait(self, timeout: float) -> bool:
        end = time.monotonic() + timeout
        self.payloads = []
        if self._pid != os.getpid():
            self.close()
        while True:
            try:
                if self._wait_once(end):
                    return True
            except (psycopg.Error, TreadleError):
                self.close()
                self._probe_at = time.monotonic() + _RECONNECT_SECONDS
            if time.monotonic() >= end:
                return False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self.is_connected = False
        if self._pid != os.getpid():
            inherited.append(connection)
            self._pid, self._probe_at = os.getpid(), 0.0
        elif connection:
            connection.close()

    def _wait_once(self, end: float) -> bool:
        """Waits until `end`, the next probe or the next recheck. Returns True if there may be new work."""
        now = time.monotonic()
        if now >= self._probe_at:
            if self._connection is None:
                self._connection = self._connect()
                deadline = time.monotonic() + _ANSWER_SECONDS
                if self._may_be_pooled and not sessions.keeps_session(self._connection, self._connect, deadline):
                    self.close()
                    self._probe_at = time.monotonic() + _POOLER_SECONDS
                    return True
            wire.run(self._connection.pgconn, self._listen, (), time.monotonic() + _ANSWER_SECONDS)
            self._probe_at = time.monotonic() + _PROBE_SECONDS
            if not self.is_connected:
                self.connections, self.is_connected = self.connections + 1, True
            self.payloads = wire.take_notifications(self._connection.pgconn)
            return True  # notifications may have been missed before this LISTEN
        if self._rechecks and now >= self._rechecks[0]:
            del self._rechecks[0]
            return True
        seconds = max(min(end, self._probe_at, *self._rechecks) - now, 0)
        if self._connection is None:
            time.sleep(seconds)
            return False
        pgconn = self._connection.pgconn
        if wire.is_ready(pgconn.socket, seconds):
            pgconn.consume_input()
        self.payloads = wire.take_notifications(pgconn)
        if not self.payloads:
            return False
        self._rechecks = [time.monotonic() + delay for delay in _RECHECK_DELAYS]
        return True


class EndListener:
    """An `EndSubscription`. awaited.sql keeps the marks, and notifies with a job's id as the payload."""

    def __init__(self, listener: NotifyListener, mark: Callable[[Sequence[str], float], None]) -> None:
        self._listener = listener
        self._mark = mark

    def is_connected(self) -> bool:
        return self._listener.is_connected

    def mark(self, ids: Sequence[str], seconds: float) -> None:
        self._mark(ids, seconds)

    def wait(self, timeout: float) -> Sequence[str] | None:
        listener = self._listener
        before = listener.connections, listener.is_connected
        listener.wait(timeout)
        if before != (listener.connections, listener.is_connected):
            return None
        return [payload.decode(errors="replace") for payload in listener.payloads]

    def close(self) -> None:
        self._listener.close()
