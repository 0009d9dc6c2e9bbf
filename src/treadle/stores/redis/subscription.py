"""Wake-ups from the namespace's channels. They are sharded, so a cluster keeps them on the node that has the keys."""

import time
from collections.abc import Callable, Sequence

import redis

from treadle.stores.redis.client import ScriptClient
from treadle.stores.redis.constants import ENDS_CHANNEL, SEP, WAKE_CHANNEL
from treadle.stores.redis.sending import REPLY_TIMEOUT
from treadle.stores.redis.settings import warn_if_not_durable
from treadle.stores.redis.topology import Connection, ask

RECONNECT_DELAY = 0.5  # seconds between tries to connect
CONNECT_TIMEOUT = 1.0  # seconds that a try may take, even if the wait is shorter
FORBIDDEN_DELAY = 30.0  # seconds between tries, on a server that refuses the channel
MAX_MESSAGES = 10_000  # messages that one wait reads, so that a flood cannot keep the wait from returning


class ChannelSubscription:
    """A `WorkSubscription` on a connection of its own, which it opens again after any failure."""

    def __init__(self, client: ScriptClient, on_end: Callable[[str], None] | None = None) -> None:
        """With `on_end`, it takes the channel of ends, and passes each message to that."""
        self.connections = 0  # how many times it has subscribed
        self.is_connected = False
        self._client = client
        self._on_end = on_end
        self._connection: Connection | None = None
        self._due = 0.0  # when to connect if there is no connection, and otherwise when to ping
        self._pinged = False
        self._moves = 0  # the client's, when the connection was opened
        self._checked_durability = on_end is not None  # the warning is for workers
        # To wake the worker sooner, `wait` returns as soon as a message arrives, and the next call reads it.
        self._announced = False  # whether `wait` has already returned True for the next unread message

    def wait(self, timeout: float) -> bool:
        end = time.monotonic() + timeout
        while True:
            try:
                if self._step(end):
                    return True
            except (redis.RedisError, OSError) as error:
                self.close()
                forbidden = isinstance(error, redis.exceptions.NoPermissionError)
                self._due = time.monotonic() + (FORBIDDEN_DELAY if forbidden else RECONNECT_DELAY)
            if time.monotonic() >= end:
                return False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self._announced = self.is_connected = False
        if connection is not None:
            connection.disconnect()

    def _step(self, end: float) -> bool:
        """Connects, reads or pings, whichever is next, waiting until `end` at most. True if there may be work."""
        if self._connection is not None and self._moves != self._client.moves:
            self.close()  # a primary that has been replaced keeps its connections for some seconds
            self._due = 0
        pause = max(min(end, self._due) - time.monotonic(), 0)
        if self._connection is None:
            time.sleep(pause)
            return time.monotonic() >= self._due and self._subscribe(end)
        if self._connection.can_read(pause):
            if self._pinged or self._announced or self._on_end:
                return self._read(self._connection)
            self._announced = True
            return True
        if time.monotonic() >= self._due:
            if self._pinged:
                raise redis.TimeoutError
            self._connection.send_command("PING")  # a connection that silently died looks like a quiet one
            self._due, self._pinged = time.monotonic() + REPLY_TIMEOUT, True
        return False

    def _subscribe(self, end: float) -> bool:
        self._moves = self._client.moves
        self._connection = self._client.connect(max(end, time.monotonic() + CONNECT_TIMEOUT))
        if not self._checked_durability:
            warn_if_not_durable(self._connection, self._client.description)
            self._checked_durability = True
        ask(self._connection, "SSUBSCRIBE", self._client.prefix + (ENDS_CHANNEL if self._on_end else WAKE_CHANNEL))
        self.connections, self.is_connected = self.connections + 1, True
        self._due, self._pinged = time.monotonic() + REPLY_TIMEOUT, False
        return True  # wake-ups may have been missed while there was no subscription

    def _read(self, connection: Connection) -> bool:
        """Reads the messages that have arrived. True if one is a wake-up that `wait` has not yet reported."""
        woken = False
        for _ in range(MAX_MESSAGES):
            kind, *rest = connection.read_response()
            if kind == "smessage" and self._on_end:
                self._on_end(rest[-1])
            if kind == "sunsubscribe":
                raise redis.ConnectionError("The slot has moved to another node.")
            woken = woken or (kind == "smessage" and not self._announced)
            self._announced = False
            if not connection.can_read(0):
                break
        self._due, self._pinged = time.monotonic() + REPLY_TIMEOUT, False
        return woken


class EndChannel:
    """An `EndSubscription`. awaited.lua keeps the marks, and publishes the ids."""

    def __init__(self, client: ScriptClient, mark: Callable[[Sequence[str], float], object]) -> None:
        self._mark = mark
        self._ids: list[str] = []
        self._channel = ChannelSubscription(client, lambda message: self._ids.extend(message.split(SEP)))

    def is_connected(self) -> bool:
        return self._channel.is_connected

    def mark(self, ids: Sequence[str], seconds: float) -> None:
        self._mark(ids, seconds)

    def wait(self, timeout: float) -> Sequence[str] | None:
        channel, self._ids = self._channel, []
        before = channel.connections, channel.is_connected
        channel.wait(timeout)
        return self._ids if before == (channel.connections, channel.is_connected) else None

    def close(self) -> None:
        self._channel.close()
