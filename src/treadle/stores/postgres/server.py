"""The link to a PostgreSQL server."""

import os
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from treadle.model.errors import IncompatibleStore
from treadle.stores.postgres import wire
from treadle.stores.postgres.listener import NotifyListener
from treadle.stores.postgres.pools import MAX_CONNECTIONS, Connection, OwnPool, UserPool, inherited
from treadle.stores.protocol import DEADLINE, Listener


class ServerLink:
    """`treadle.stores.postgres.link.Link` says what each method does."""

    shared = True

    def __init__(self, pool: OwnPool | UserPool, client: ConnectionPool[Any] | None = None) -> None:
        self.description = pool.address.description
        self._pool = pool
        self._client = client
        self._pid = os.getpid()
        self._read_committed: bool | None = None  # whether that is the sessions' default

    @property
    def client(self) -> ConnectionPool[Any]:
        """The user's own pool, or else one that is made for the caller and closed with the store."""
        pool = self._current_pool()
        if self._client is None:
            self._client = ConnectionPool(kwargs=pool.address.options, min_size=0, max_size=MAX_CONNECTIONS, open=True)
        return self._client

    def query(self, sql: str, params: Sequence[str | None], deadline: float) -> str | None:
        pool = self._current_pool()
        connection = _take_live(pool, deadline)
        pgconn = connection.pgconn
        try:
            if self._read_committed is None:
                self._read_committed = _inspect(connection, deadline)
            return (wire.run if self._read_committed else wire.run_read_committed)(pgconn, sql, params, deadline)
        except psycopg.errors.ReadOnlySqlTransaction:
            pgconn.finish()
            raise
        finally:
            if pgconn.transaction_status != TransactionStatus.IDLE:  # broken, or interrupted before its reply
                pgconn.finish()
            pool.give(connection)

    def reset(self) -> None:
        self._current_pool().close_idle()

    def listen(self, channel: str) -> Listener:
        return NotifyListener(lambda: self._pool.address.connect(time.monotonic() + DEADLINE), channel)

    def close(self) -> None:
        self.reset()
        if isinstance(self._pool, OwnPool) and (client := self._client):
            self._client = None
            client.close()

    def _current_pool(self) -> OwnPool | UserPool:
        if self._pid != os.getpid():  # a user's pool does not survive a fork either
            inherited.append((self._pool, self._client))
            self._pool, self._client = OwnPool(self._pool.address), None
            self._pid = os.getpid()
        return self._pool


def _take_live(pool: OwnPool | UserPool, deadline: float) -> Connection:
    """An idle connection has something to read only if the server is ending it, or has a notification."""
    while True:
        connection = pool.take(deadline)
        try:
            while wire.is_ready(connection.pgconn.socket, 0):
                connection.pgconn.consume_input()
            return connection
        except psycopg.OperationalError:
            connection.pgconn.finish()
            pool.give(connection)


def _inspect(connection: Connection, deadline: float) -> bool:
    if connection.info.encoding not in ("utf-8", "ascii"):  # PgBouncer reports the name as the client spelled it
        raise IncompatibleStore("Treadle needs the pool's connections to have client_encoding=utf8.")
    return wire.run(connection.pgconn, "SHOW transaction_isolation", (), deadline) == "read committed"
