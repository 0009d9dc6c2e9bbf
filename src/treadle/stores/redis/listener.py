"""Wake-ups from the namespace's channel. It is a sharded one, which a cluster keeps on the node that has the keys."""

import time

import redis

from treadle.stores.redis.link import SILENCE, Link
from treadle.stores.redis.settings import warn_if_not_durable
from treadle.stores.redis.topology import Connection, ask

RECONNECT = 0.5  # seconds between tries
CONNECTING = 1.0  # seconds that a try may take, even if the wait is shorter
FORBIDDEN = 30.0  # seconds between tries, on a server that refuses the channel
BACKLOG = 10_000  # messages that one wait reads, so that a flood cannot hold it


class ChannelListener:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._connection: Connection | None = None
        self._due = 0.0  # when to connect, or else to ping
        self._pinged = False
        self._inspected = False
        self._announced = False  # it has woken the worker for the next message, without reading it

    def wait(self, timeout: float) -> bool:
        end = time.monotonic() + timeout
        while True:
            try:
                if self._step(end):
                    return True
            except (redis.RedisError, OSError) as error:
                self.close()
                forbidden = isinstance(error, redis.exceptions.NoPermissionError)
                self._due = time.monotonic() + (FORBIDDEN if forbidden else RECONNECT)
            if time.monotonic() >= end:
                return False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self._announced = False
        if connection is not None:
            connection.disconnect()

    def _step(self, end: float) -> bool:
        pause = max(min(end, self._due) - time.monotonic(), 0)
        if self._connection is None:
            time.sleep(pause)
            return time.monotonic() >= self._due and self._subscribe(end)
        if self._connection.can_read(pause):
            if self._pinged or self._announced:
                return self._read(self._connection)
            self._announced = True
            return True
        if time.monotonic() >= self._due:
            if self._pinged:
                raise redis.TimeoutError
            self._connection.send_command("PING")  # a connection that silently died looks like a quiet one
            self._due, self._pinged = time.monotonic() + SILENCE, True
        return False

    def _subscribe(self, end: float) -> bool:
        self._connection = self._link.connect(max(end, time.monotonic() + CONNECTING))
        if not self._inspected:
            warn_if_not_durable(self._connection, self._link.description)
            self._inspected = True
        ask(self._connection, "SSUBSCRIBE", self._link.prefix + "wake")
        self._due, self._pinged = time.monotonic() + SILENCE, False
        return True  # anything may have happened while it was not subscribed

    def _read(self, connection: Connection) -> bool:
        woken = False
        for _ in range(BACKLOG):
            kind = connection.read_response()[0]
            if kind == "sunsubscribe":
                raise redis.ConnectionError("The slot has moved to another node.")
            woken = woken or (kind == "smessage" and not self._announced)
            self._announced = False
            if not connection.can_read(0):
                break
        self._due, self._pinged = time.monotonic() + SILENCE, False
        return woken
