"""Running one statement on a PostgreSQL server, on a pooled connection."""

import math
import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from treadle.model.errors import IncompatibleStore, TreadleError
from treadle.stores.postgres import sessions, wire
from treadle.stores.postgres.listener import NotifyListener
from treadle.stores.postgres.pipeline import Pipeline
from treadle.stores.postgres.pools import MAX_CONNECTIONS, Connection, OwnPool, UserPool, inherited
from treadle.stores.protocol import DEADLINE

_MAINTENANCE_SECONDS = 600.0
_SCRIPT_CHECK_SECONDS = DEADLINE / 2  # of silence, before asking whether a script still runs
_SERVER_IS_FULL = re.compile("too many (clients|connections)|connection slots|no more connections")
_HAS_PIPELINE = psycopg.capabilities.has_pipeline()
# These show that a pooler shares sessions between connections. The statement did not run.
_SHARED_SESSION = psycopg.errors.InvalidSqlStatementName, psycopg.errors.DuplicatePreparedStatement


class Server:
    """A PostgreSQL server, as a place to run statements.

    It is safe across threads and forks, and connects at first use. It tries a statement once, and `StoredFunctions`
    decides whether to try again.
    """

    shared = True
    bytes_per_second = 1 << 20  # a large request gets more time, at this rate

    def __init__(self, pool: OwnPool | UserPool, client: ConnectionPool[Any] | None = None) -> None:
        self.description = pool.address.description
        self._pool = pool
        self._client = client
        self._pid = os.getpid()
        self._read_committed: bool | None = None  # whether READ COMMITTED is the sessions' default
        self._role = pool.address.role if isinstance(pool, OwnPool) else None
        self._session_role: str | None = None  # which a user's pool may have set, and an urgent call then needs too
        self._prepares = self.shared and isinstance(pool, OwnPool)  # prepare nothing in a user's sessions
        self._prepared: WeakKeyDictionary[Connection, dict[str, bytes]] = WeakKeyDictionary()
        self._open_pipelines: WeakValueDictionary[str, Pipeline] = WeakValueDictionary()  # by caller

    @property
    def client(self) -> ConnectionPool[Any]:
        """The user's own pool, or else one that is made for the caller and closed with the store."""
        self._current_pool()  # which drops a client that a fork inherited
        if self._client is None:
            self._client = self.new_client()
        return self._client

    def new_client(self) -> ConnectionPool[Any]:
        """Makes the pool that `client` returns when the user gave none."""
        if self._role:
            deadline = time.monotonic() + DEADLINE
            with closing(self._pool.address.connect(deadline)) as connection:
                if not sessions.is_direct(connection, deadline):
                    raise IncompatibleStore(
                        f"store.client cannot take the role {self._role!r} through the pooler at {self.description}. "
                        "Open a connection of your own, and run SET LOCAL ROLE in each of its transactions."
                    )
        return ConnectionPool(kwargs=self._pool.address.options, min_size=0, max_size=MAX_CONNECTIONS, open=True)

    def query(self, sql: str, params: Sequence[str | None], deadline: float, *, urgent: bool = False) -> wire.Column:
        """Runs `sql` as one READ COMMITTED transaction, and returns its first column.

        Parameters are marked `%s`, and the deadline is on `time.monotonic`. It raises psycopg's error if the statement
        fails or the connection breaks, and Treadle's own if it cannot connect. An `urgent` statement does not wait for
        a connection that others are using.
        """
        pool = self._current_pool()
        connection = _take_live(pool, deadline, urgent=urgent)
        pgconn = connection.pgconn
        try:
            if self._read_committed is None:
                self._session_role, self._read_committed = _session_defaults(connection, deadline)
            role = self._role if self._role and not self._is_direct(connection, deadline) else None
            if urgent and isinstance(pool, UserPool):
                role = self._session_role
            if role or not self._read_committed:
                return wire.run_isolated(pgconn, sql, params, deadline, role)
            if params and (name := self._statement(connection, sql, deadline)):
                return wire.run_prepared(pgconn, name, params, deadline)
            return wire.run(pgconn, sql, params, deadline)
        except psycopg.errors.ReadOnlySqlTransaction:
            pgconn.finish()
            raise
        except _SHARED_SESSION:
            self._prepares = False
            return wire.run_isolated(pgconn, sql, params, deadline, self._role)
        finally:
            _give_back(pool, connection, urgent=urgent)

    def pipelines(self) -> bool:
        """Whether `query_pipelined` pipelines. That is known only after a first query."""
        return bool(self._prepares and self._read_committed) and _HAS_PIPELINE

    def query_pipelined(self, caller: str, sql: str, params: Sequence[str | None], deadline: float) -> wire.Column:
        """Runs `sql` as `query` does, but on the same connection as any that `caller` has under way."""
        pool, pipeline = self._current_pool(), self._open_pipelines.get(caller)
        try:
            if (pipeline and pipeline.join()) or (
                self.pipelines() and (pipeline := self._open_pipeline(pool, sql, deadline))
            ):
                self._open_pipelines[caller] = pipeline
                return pipeline.run(params, deadline)
        except _SHARED_SESSION:
            self._prepares = False
        return self.query(sql, params, deadline)

    def run_script(self, sql: str) -> None:
        """Runs a migration as one READ COMMITTED transaction, for as long as the server is working on it.

        The transaction holds a lock of its own, by which another connection can see that it runs, even through a
        pooler. PGlite has no other session to ask, and no network to lose.
        """
        pool, key = self._current_pool(), secrets.randbits(63)
        connection = _take_live(pool, time.monotonic() + DEADLINE)
        try:
            script = f"SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({key}); {sql}"
            deadline = time.monotonic() + _SCRIPT_CHECK_SECONDS if self.shared else math.inf
            wire.run_isolated(connection.pgconn, script, (), deadline, self._role, lambda: _may_be_locked(pool, key))
        finally:
            _give_back(pool, connection)

    def run_maintenance(self, sql: str) -> None:
        """Runs a slow statement on a connection of its own. On PGlite, which has one session, it does nothing."""
        if self.shared:
            address, deadline = self._pool.address, time.monotonic() + DEADLINE
            with closing(address.connect(deadline)) as connection:
                if address.role and sessions.is_direct(connection, deadline):  # VACUUM allows no SET LOCAL
                    sessions.set_role(connection, address.role, deadline)
                wire.run(connection.pgconn, sql, (), time.monotonic() + _MAINTENANCE_SECONDS)

    def keep_no_connection(self) -> None:
        """Has the store's own pool close its last connection too, once that has gone unused for some seconds."""
        if isinstance(pool := self._current_pool(), OwnPool):
            pool.keep_none()

    def reset(self) -> None:
        """Closes the idle connections, which may lead to a server that is no longer the primary."""
        self._current_pool().close_idle()

    def listen(self, channel: str) -> NotifyListener:
        """Returns a subscription to a notification channel, which connects when it is first waited on."""
        return NotifyListener(
            lambda: self._pool.address.connect(time.monotonic() + DEADLINE), channel, may_be_pooled=self.shared
        )

    def close(self) -> None:
        """Closes the idle connections, and a client that this object made. A later call connects again."""
        self.reset()
        if isinstance(self._pool, OwnPool) and (client := self._client):
            self._client = None
            client.close()

    def _open_pipeline(self, pool: OwnPool | UserPool, sql: str, deadline: float) -> Pipeline | None:
        connection = _take_live(pool, deadline, apart=True)
        with ExitStack() as otherwise:
            otherwise.callback(_give_back, pool, connection, apart=True)
            name = self._statement(connection, sql, deadline)
            return Pipeline(connection.pgconn, name, otherwise.pop_all().close) if name else None

    def _statement(self, connection: Connection, sql: str, deadline: float) -> bytes | None:
        """Prepares `sql` and returns its name, or None if the connection may not have a session to itself."""
        if not self._is_direct(connection, deadline):
            return None
        return wire.prepare(connection.pgconn, self._prepared[connection], sql, deadline)

    def _is_direct(self, connection: Connection, deadline: float) -> bool:
        """Whether the store may keep state in the connection's session. If so, that session now has the role."""
        if self._prepares and connection not in self._prepared:
            if sessions.is_direct(connection, deadline):
                sessions.set_role(connection, self._role, deadline)
                self._prepared[connection] = {}
            else:
                self._prepares = False
        return self._prepares

    def _current_pool(self) -> OwnPool | UserPool:
        if self._pid != os.getpid():  # a user's pool does not survive a fork either
            inherited.append((self._pool, self._client))
            self._pool, self._client = OwnPool(self._pool.address), None
            self._role = self._pool.address.role
            self._pid, self._open_pipelines = os.getpid(), WeakValueDictionary()
        return self._pool


def _take_live(pool: OwnPool | UserPool, deadline: float, *, apart: bool = False, urgent: bool = False) -> Connection:
    """Takes a connection from the pool, discarding any that the server has closed.

    An idle connection has something to read only if the server is ending it, or has sent a notification.
    """
    while True:
        connection = pool.take(deadline, apart=apart, urgent=urgent)
        try:
            while wire.is_ready(connection.pgconn.socket, 0):
                connection.pgconn.consume_input()
            return connection
        except psycopg.OperationalError:
            connection.pgconn.finish()
            pool.give(connection, urgent=urgent)


def _give_back(pool: OwnPool | UserPool, connection: Connection, *, apart: bool = False, urgent: bool = False) -> None:
    if connection.pgconn.transaction_status != TransactionStatus.IDLE:  # broken, or interrupted before its reply
        connection.pgconn.finish()
    pool.give(connection, apart=apart, urgent=urgent)


def _may_be_locked(pool: OwnPool | UserPool, key: int) -> bool:
    """Whether the server can be reached, and either has this advisory lock held or is too busy to say."""
    deadline = time.monotonic() + _SCRIPT_CHECK_SECONDS
    pool.close_idle()  # a network that lost one connection may have lost these too
    try:
        connection = _take_live(pool, deadline, urgent=True)
    except TreadleError as error:
        return bool(_SERVER_IS_FULL.search(str(error)))
    try:
        return wire.run(connection.pgconn, f"SELECT pg_try_advisory_xact_lock({key})", (), deadline) == ["f"]
    except psycopg.Error:  # the lock's holder may have a pooler's only session
        return True
    finally:
        _give_back(pool, connection, urgent=True)


def _session_defaults(connection: Connection, deadline: float) -> tuple[str | None, bool]:
    """Returns the role that the session has taken, if any, and whether its default is READ COMMITTED."""
    if connection.info.encoding not in ("utf-8", "ascii"):  # PgBouncer reports the name as the client spelled it
        raise IncompatibleStore("Treadle needs the pool's connections to have client_encoding=utf8.")
    sql = "SELECT unnest(ARRAY[nullif(current_setting('role'), 'none'), current_setting('transaction_isolation')])"
    role, isolation = wire.run(connection.pgconn, sql, (), deadline)
    return role, isolation == "read committed"
