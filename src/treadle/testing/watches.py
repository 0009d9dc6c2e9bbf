"""Learns whether a point in a user's transaction is committed or rolled back, on each driver that `tx=` takes.

A watch is read from any thread, perhaps after its connection has closed, so reading it runs no statement.
"""

import re
import sqlite3
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Literal

from treadle.enqueue.transactions.drivers import TransactionAdapter, library_of
from treadle.model.errors import InvalidOption

Fate = Literal["open", "committed", "rolled back"]

_CONTROL = re.compile(
    r"""\s*(?P<verb>COMMIT|END|ROLLBACK|RELEASE|SAVEPOINT)\b
        (\s+(TRANSACTION|WORK)\b)?(\s+TO\b)?(\s+SAVEPOINT\b)?\s*["'`\[]?(?P<name>[^\s"'`\];]*)""",
    re.IGNORECASE | re.VERBOSE,
)
_numbers = count(1)


class Watch:
    """What has become of the point in a transaction at which the watch began."""

    def __init__(self, fate: Fate = "open") -> None:
        self._fate: Fate = fate
        self._later_savepoints: list[str] = []  # rolling back to one of these undoes only later work

    def fate(self) -> Fate:
        """What is known by now."""
        return self._fate

    def close(self) -> None:
        """Takes the watch's hooks off the connection."""

    def _end(self, fate: Fate) -> None:
        if self._fate == "open":
            self._fate = fate

    def follow_savepoints(self, sql: str) -> str:
        """Takes a statement of the connection's. Returns its verb if it controls a transaction, or an empty string."""
        if not (found := _CONTROL.match(sql)):
            return ""
        verb, name, later = found["verb"].upper(), found["name"].lower(), self._later_savepoints
        if verb == "SAVEPOINT":
            later.append(name)
        elif name in later:
            while later.pop() != name:
                pass
            if verb == "ROLLBACK":
                later.append(name)
        elif verb == "ROLLBACK":
            self._end("rolled back")
        elif verb == "RELEASE":
            later.clear()
        return verb


class JointWatch(Watch):
    """Several transactions, all of which must commit."""

    def __init__(self, watches: list[Watch]) -> None:
        super().__init__()
        self._watches = watches

    def fate(self) -> Fate:
        fates = {each.fate() for each in self._watches}
        return "rolled back" if "rolled back" in fates else "open" if "open" in fates else "committed"

    def close(self) -> None:
        for watch in self._watches:
            watch.close()


def start_watch(tx: Any, adapter: TransactionAdapter) -> Any:
    """Begins a watch on a transaction that `adapt` took. For an async one, it returns an awaitable of the watch."""
    library = library_of(tx)
    if library == "sqlite3":
        return _Sqlite3Watch(getattr(tx, "connection", tx))
    if library == "django":
        return DjangoWatch(tx)
    if adapter.is_async:
        return _astart_watch(tx, adapter)
    if library == "sqlalchemy":
        adapter.run("SELECT 1", ())  # begins the transaction, and refuses autocommit
        return _SqlAlchemyWatch(tx)
    watch = _PsycopgWatch(getattr(tx, "connection", tx))
    watch.connection.execute(f"LISTEN {watch.name}")
    adapter.run(watch.statement, ())
    return watch


async def _astart_watch(tx: Any, adapter: TransactionAdapter) -> Watch:
    library = library_of(tx)
    if library == "sqlalchemy":
        await adapter.run("SELECT 1", ())
        started: Watch = await (tx if hasattr(tx, "run_sync") else tx()).run_sync(_SqlAlchemyWatch)
        return started
    watch: _PostgresWatch
    if library == "asyncpg":
        watch = _AsyncpgWatch(tx)
    else:
        watch = _PsycopgWatch(getattr(tx, "connection", tx))
        await watch.connection.execute(f"LISTEN {watch.name}")
    await adapter.run(watch.statement, ())
    if library == "asyncpg":
        tx.add_query_logger(lambda _: watch.fate())
    return watch


class _Sqlite3Watch(Watch):
    """Reads the statements that a sqlite3 connection traces, each as it begins."""

    _by_connection: dict[sqlite3.Connection, list["_Sqlite3Watch"]] = {}  # noqa: RUF012 - each has one trace callback

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        if not connection.in_transaction:
            connection.execute(f"BEGIN {connection.isolation_level}")
        self._connection = connection
        self._last_verb = ""
        watches = self._by_connection.setdefault(connection, [])
        watches.append(self)
        connection.set_trace_callback(partial(self._trace, watches))

    def fate(self) -> Fate:
        try:
            if not self._connection.in_transaction:
                self._end("committed" if self._last_verb in ("COMMIT", "END", "RELEASE") else "rolled back")
        except sqlite3.ProgrammingError:  # it is closed
            self._end("committed" if self._last_verb in ("COMMIT", "END") else "rolled back")
        return self._fate

    def close(self) -> None:
        watches = self._by_connection[self._connection]
        watches.remove(self)
        if not watches:
            del self._by_connection[self._connection]

    @staticmethod
    def _trace(watches: list["_Sqlite3Watch"], sql: str) -> None:
        for watch in watches.copy():
            if watch.fate() == "open":
                watch._last_verb = watch.follow_savepoints(sql)


class _PostgresWatch(Watch):
    """Has the server tell a driver that has no hook of its own for a rollback.

    The watch sets `application_name`, each change of which the server reports. A rollback past this point takes that
    back to an earlier watch's name, or to the user's.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self.connection = connection
        self.name = f"treadle_test_{next(_numbers):012}"
        self.statement = f"SELECT set_config('application_name', '{self.name}', false)"

    def _stands(self, application_name: str) -> bool:
        return application_name.startswith("treadle_test_") and application_name >= self.name


class _PsycopgWatch(_PostgresWatch):
    """A watch on psycopg, sync or async. A closed connection tells nothing, so the commit sends a notification."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self.statement = f"SELECT set_config('application_name', '{self.name}', true), pg_notify('{self.name}', '')"
        connection.add_notify_handler(self._heard)

    def fate(self) -> Fate:
        connection = self.connection
        if connection.closed or not self._stands(connection.info.parameter_status("application_name") or ""):
            self._end("rolled back")
        return self._fate

    def close(self) -> None:
        self.connection.remove_notify_handler(self._heard)

    def _heard(self, notification: Any) -> None:
        if notification.channel == self.name:
            self._fate = "committed"  # even if another thread saw the name go just before


class _AsyncpgWatch(_PostgresWatch):
    """A watch on asyncpg. It is read after each statement too, since a pool resets a connection that it takes back."""

    def fate(self) -> Fate:
        from asyncpg import InterfaceError

        try:
            if not self._stands(self.connection.get_settings().application_name):
                self._end("rolled back")
            elif not self.connection.is_in_transaction():
                self._end("committed")
            elif self.connection.is_closed():
                self._end("rolled back")
        except InterfaceError:  # its pool has it
            self._end("rolled back")
        return self._fate


class _SqlAlchemyWatch(Watch):
    """Follows the events of the connection that a session is on, so a transaction around the session counts too."""

    def __init__(self, owner: Any) -> None:
        from sqlalchemy import event

        super().__init__()
        connection = owner.connection() if hasattr(owner, "get_bind") else owner
        self._connection = weakref.ref(connection)  # its pool rolls back one that is dropped
        self._is_aborted = False  # PostgreSQL would turn a commit into a rollback
        self._is_committing = False
        event.listen(connection, "after_cursor_execute", self._executed)
        event.listen(connection, "commit", self._committing)
        event.listen(connection, "rollback", lambda _: self._end("rolled back"))
        event.listen(connection, "begin", self._began)
        event.listen(connection.engine, "handle_error", self._failed)
        self._stop_listening = partial(event.remove, connection.engine, "handle_error", self._failed)

    def fate(self) -> Fate:
        connection = self._connection()
        if connection is None or not connection.in_transaction():
            self._began()
        return self._fate

    def close(self) -> None:
        self._stop_listening()

    def _began(self, *_: object) -> None:
        """Notes that the watched transaction is over."""
        self._end("committed" if self._is_committing else "rolled back")

    def _executed(self, connection: object, cursor: object, sql: str, *_: object) -> None:
        if self.follow_savepoints(sql) == "ROLLBACK":
            self._is_aborted = False

    def _committing(self, connection: object) -> None:
        self._is_committing = not self._is_aborted

    def _failed(self, failure: Any) -> None:
        if failure.connection is self._connection():
            error = failure.original_exception
            self._is_aborted |= bool(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None))
            self._is_committing = False


class DjangoWatch(Watch):
    """Follows a Django connection's savepoints, and gives it a commit hook, which a rollback throws away."""

    def __init__(self, tx: Any) -> None:
        super().__init__()
        if not tx.in_atomic_block:
            raise InvalidOption("The test kit cannot see a manual transaction end. Use `with transaction.atomic():`.")
        tx.validate_no_broken_transaction()
        self._wrappers = tx.execute_wrappers
        self._shared = next((each for each in self._wrappers if isinstance(each, _DjangoWatches)), _DjangoWatches())
        if not self._shared:
            self._wrappers.insert(0, self._shared)  # Django pops the user's own wrappers off the end
        self._shared.append(self)
        self._hook: Callable[[], object] = lambda: True
        # A TestCase never commits, and its `captureOnCommitCallbacks` would count the hook.
        if not getattr(tx.atomic_blocks[0], "_from_testcase", False):
            hook = partial(self._end, "committed")
            tx.on_commit(hook)
            self._hook = weakref.ref(hook)

    def fate(self) -> Fate:
        if self._hook() is None:
            self._end("rolled back")
        return self._fate

    def close(self) -> None:
        self._shared.remove(self)
        if not self._shared:
            self._wrappers.remove(self._shared)


class _DjangoWatches(list[DjangoWatch]):
    """One wrapper of statements for all a connection's watches, since each wrapper deepens the stack."""

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: object) -> Any:
        result = execute(sql, *rest)
        for watch in self:
            watch.follow_savepoints(str(sql))
        return result
