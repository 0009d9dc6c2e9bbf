"""The link to a PostgreSQL server."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from treadle.model.errors import IncompatibleStore
from treadle.stores.postgres import wire
from treadle.stores.postgres.listener import NotifyListener
from treadle.stores.postgres.pools import MAX_CONNECTIONS, Connection, OwnPool, UserPool, inherited
from treadle.stores.protocol import DEADLINE, Listener

_ASIDE_SECONDS = 600.0


class ServerLink:
    """`treadle.stores.postgres.link.Link` says what each method does."""

    shared = True

    def __init__(self, pool: OwnPool | UserPool, client: ConnectionPool[Any] | None = None) -> None:
        self.description = pool.address.description
        self._pool = pool
        self._client = client
        self._pid = os.getpid()
        self._read_committed: bool | None = None  # whether that is the sessions' default
        self._prepares = self.shared and isinstance(pool, OwnPool)  # a user's sessions are not ours to fill
        self._prepared: WeakKeyDictionary[Connection, dict[str, bytes]] = WeakKeyDictionary()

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
            if not self._read_committed:
                return wire.run_read_committed(pgconn, sql, params, deadline)
            if params and (names := self._statements(connection, deadline)) is not None:
                return wire.run_prepared(pgconn, names, sql, params, deadline)
            return wire.run(pgconn, sql, params, deadline)
        except psycopg.errors.ReadOnlySqlTransaction:
            pgconn.finish()
            raise
        except (psycopg.errors.InvalidSqlStatementName, psycopg.errors.DuplicatePreparedStatement):
            self._prepares = False  # the session is shared after all, and nothing ran
            return wire.run(pgconn, sql, params, deadline)
        finally:
            if pgconn.transaction_status != TransactionStatus.IDLE:  # broken, or interrupted before its reply
                pgconn.finish()
            pool.give(connection)

    def run_aside(self, sql: str) -> None:
        if self.shared:
            with closing(self._pool.address.connect(time.monotonic() + DEADLINE)) as connection:
                wire.run(connection.pgconn, sql, (), time.monotonic() + _ASIDE_SECONDS)

    def reset(self) -> None:
        self._current_pool().close_idle()

    def listen(self, channel: str) -> Listener:
        return NotifyListener(lambda: self._pool.address.connect(time.monotonic() + DEADLINE), channel)

    def close(self) -> None:
        self.reset()
        if isinstance(self._pool, OwnPool) and (client := self._client):
            self._client = None
            client.close()

    def _statements(self, connection: Connection, deadline: float) -> dict[str, bytes] | None:
        """What the connection has prepared, or None if it may not have a session to itself."""
        if self._prepares and (names := self._prepared.get(connection)) is not None:
            return names
        # A pooler makes up the process id that it tells its clients.
        pgconn = connection.pgconn
        if self._prepares and wire.run(pgconn, "SELECT pg_backend_pid()", (), deadline) == str(pgconn.backend_pid):
            return self._prepared.setdefault(connection, {})
        self._prepares = False
        return None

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
