"""Stores writes once a SQLAlchemy session has really committed.

A session's own commit event proves little. It also fires for a savepoint, for a transaction that belongs to the
session's connection, and for one that PostgreSQL has aborted. So the session's connections are followed too.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from logging import ERROR, WARNING
from typing import Any

from treadle.enqueue.transactions.drivers import sqlite_has_transaction
from treadle.enqueue.transactions.pending import PendingWrite, Savepoints, store_committed
from treadle.model.errors import InvalidOption

_NOT_ITS_TRANSACTION = (
    "on_commit got a session whose transaction is committed by its Connection, and SQLAlchemy does not report that "
    "commit. Bind the session to the engine and call session.commit(), use tx=, or enqueue after the commit."
)
_AUTOCOMMIT = (
    "on_commit got a session that commits each statement by itself. "
    "Give it an isolation level other than AUTOCOMMIT, or flush and then enqueue without on_commit."
)
_NEVER_COMMITTED = (
    "The enqueue of {} was not stored: it waited for the session's next commit, and the session ended without one. "
    "Enqueue before session.commit(), or after it without on_commit. To drop the job, call session.rollback()."
)
_ONE_ABORTED = (
    "A caught error has aborted this session's transaction on one of its databases, so the commit would keep only some "
    "of the rows that a job waits for. Nothing was committed. Put the statement that may fail in begin_nested()."
)
_PARTLY_COMMITTED = "The enqueue of %s was not stored, since only some of the session's databases committed."


def defer(session: Any, write: PendingWrite, async_session: Any) -> None:
    """Ties the write to the session's innermost transaction, which it begins if need be."""
    is_async = async_session is not None
    transaction = _innermost(session) or session.begin()
    state = transaction._state.name  # `is_active` is False both after a commit and after a rollback
    if state == "DEACTIVE":
        raise InvalidOption("on_commit got a session whose transaction has failed. Call session.rollback() first.")
    if state == "COMMITTED" and not transaction.nested and "treadle" not in session.info:
        _store(write, is_async)  # for an after_commit listener, during which no listener can be added
        return
    if "treadle" not in session.info:
        session.info["treadle"] = _SessionWrites(session)
    if is_async:
        session.info["treadle"].watch_close(async_session)
    session.info["treadle"].add(write, transaction, is_committed=state == "COMMITTED", is_async=is_async)


class _SessionWrites:
    """The writes that wait for one session."""

    def __init__(self, session: Any) -> None:
        from sqlalchemy import event

        self._session = session
        self._is_watching_close = False
        self._reset()
        event.listen(session, "after_begin", self._began)
        event.listen(session, "after_commit", self._committed)
        event.listen(session, "after_rollback", self._rolled_back)
        event.listen(session, "after_transaction_end", self._ended)

    def _reset(self) -> None:
        self._writes: list[PendingWrite] = []
        self._undone_by: dict[PendingWrite, Any] = {}  # the innermost transaction that can, until the write commits
        self._async: set[PendingWrite] = set()
        self._listeners: dict[Any, dict[str, Callable[..., None]]] = {}  # by connection, and then by event
        self._has_changes = self._is_aborted = self._closes_on_error = False
        self._commits = 0  # that connections have begun while a write waited

    def watch_close(self, async_session: Any) -> None:
        """Notes whether an error is what closes an async session. Its events run in a greenlet, which cannot tell."""
        close = async_session.close

        def note_and_close() -> Any:
            self._closes_on_error = sys.exception() is not None and self._session.in_transaction()
            return close()

        if not self._is_watching_close:
            async_session.close, self._is_watching_close = note_and_close, True

    def add(self, write: PendingWrite, transaction: Any, *, is_committed: bool, is_async: bool) -> None:
        """Adds a write, unless the session's commit would not be that of its rows."""
        session = self._session
        if not is_committed or transaction.nested:
            _check_session(session, write)
            for connection in _connections(session.get_transaction()):
                self._follow(connection)
            self._undone_by[write] = transaction.parent if is_committed else transaction
            self._has_changes = self._has_changes or bool(session.new or session.dirty or session.deleted)
        write.waits_for.add(session)
        self._writes.append(write)
        if is_async:
            self._async.add(write)

    def _follow(self, connection: Any) -> None:
        from sqlalchemy import event

        if connection in self._listeners:
            return
        savepoints = Savepoints(self._writes)
        was_open = _may_be_in_transaction(connection)

        def before_statement(*_: object) -> None:
            if was_open and not _may_be_in_transaction(connection):  # SQLite rolled back by itself, after an error
                self._drop_all()

        def after_statement(connection: Any, cursor: object, sql: str, *_: object) -> None:
            nonlocal was_open
            was_open = _may_be_in_transaction(connection)
            savepoints.follow(sql)

        def before_commit(connection: Any) -> None:
            before_statement()
            self._before_connection_commits(connection)

        self._listeners[connection] = {
            "before_cursor_execute": before_statement,
            "after_cursor_execute": after_statement,
            "commit": before_commit,
            "rollback": self._before_connection_rolls_back,
        }
        for name, listener in self._listeners[connection].items():
            event.listen(connection, name, listener)

    def _waiting(self) -> list[PendingWrite]:
        return [write for write in self._undone_by if not write.is_dropped]

    def _drop_all(self) -> None:
        for write in self._undone_by:
            write.drop()

    def _began(self, session: Any, transaction: Any, connection: Any) -> None:
        if waiting := self._waiting():
            try:
                _check_session(session, waiting[0])
            except InvalidOption:
                self._drop_all()
                raise
        if self._writes:
            self._follow(connection)

    def _before_connection_commits(self, connection: Any) -> None:
        self._has_changes = True
        if not self._waiting():
            return
        root = self._session.get_transaction()
        if root and root.is_active:  # the session is not what commits
            self._refuse_commit(connection, f"{_NOT_ITS_TRANSACTION} The transaction was rolled back.")
        if not self._commits:
            aborted = [_is_aborted(each) for each in self._listeners]
            if any(aborted) and not all(aborted):
                self._refuse_commit(connection, _ONE_ABORTED)
            self._is_aborted = any(aborted)
        self._commits += 1

    def _refuse_commit(self, connection: Any, message: str) -> None:
        self._drop_all()
        connection.connection.rollback()  # SQLAlchemy sends none after a commit that raised
        raise InvalidOption(message)

    def _before_connection_rolls_back(self, connection: Any) -> None:
        is_closing = self._session.get_transaction() is None
        self._has_changes = self._has_changes or not is_closing or _may_have_written(connection)

    def _committed(self, session: Any) -> None:
        transaction = _innermost(session)
        is_final = not transaction.nested or _committed_by_release(transaction)
        for write in [write for write, undone_by in self._undone_by.items() if undone_by is transaction]:
            if is_final:
                del self._undone_by[write]
            else:
                self._undone_by[write] = transaction.parent

    def _rolled_back(self, session: Any) -> None:
        if not session.in_nested_transaction():
            self._drop_all()

    def _ended(self, session: Any, transaction: Any) -> None:
        """Stores the committed writes. Stored at the commit itself, one that raised would break the session."""
        from sqlalchemy import event

        if transaction.parent:
            if transaction.nested:
                for write in self._waiting():
                    if self._undone_by[write] is transaction:
                        write.drop()
            return
        writes, in_async = self._writes, self._async
        if self._commits > 1 and self._undone_by:
            writes[0].context.logger.error(_PARTLY_COMMITTED, _tasks_of(self._undone_by))
        forgotten = [] if self._commits else self._waiting()
        # With no changes to lose, a write may have been meant for a commit that had already happened. It may as well
        # be the start of a transaction that was given up, so storing it could invent a job.
        must_raise = not (self._has_changes or self._closes_on_error or sys.exception())
        for write in writes if self._is_aborted else self._undone_by:
            write.drop()
        for connection, listeners in self._listeners.items():
            for name, listener in listeners.items():
                event.remove(connection, name, listener)
        self._reset()
        if error := store_committed(session, writes, lambda write: _store(write, write in in_async)):
            raise error
        if forgotten:
            message = _report(forgotten, ERROR if must_raise else WARNING)
            if must_raise:
                raise InvalidOption(message)

    def __del__(self) -> None:
        if forgotten := self._waiting():
            _report(forgotten, ERROR)


def _store(write: PendingWrite, is_async: bool) -> object:
    from sqlalchemy.util import await_only
    from sqlalchemy.util.concurrency import in_greenlet

    return await_only(write.astore()) if is_async and in_greenlet() else write.store()


def _tasks_of(writes: Iterable[PendingWrite]) -> str:
    return ", ".join(dict.fromkeys(write.tasks for write in writes))


def _report(forgotten: list[PendingWrite], level: int) -> str:
    message = _NEVER_COMMITTED.format(_tasks_of(forgotten))
    forgotten[0].context.logger.log(level, "%s", message)
    return message


def _innermost(session: Any) -> Any:
    return session.get_nested_transaction() or session.get_transaction()


def _connections(transaction: Any) -> dict[Any, bool]:
    """The connections that a session's transaction has used, and whether its commit is a real COMMIT on each."""
    used = transaction._connections.values()  # nothing public tells how a connection was joined
    return {connection: commits and joined is connection.get_transaction() for connection, joined, commits, _ in used}


def _check_session(session: Any, write: PendingWrite) -> None:
    """Refuses a session whose commit and rollback do not decide the fate of its rows."""
    from sqlalchemy import Connection

    used, mode = _connections(session.get_transaction()), session.join_transaction_mode
    commits = dict(used)
    for bind in (session.bind, *getattr(session, "binds", {}).values()):
        if isinstance(bind, Connection) and bind not in used and bind.in_transaction():
            commits[bind] = mode == "control_fully" and not bind.in_nested_transaction()
    # SQLAlchemy's way to test is a savepoint in a transaction that never commits. Its release stands for the commit.
    is_test = mode == "create_savepoint" and write.context.substitutions > 0
    if not is_test and not all(commits.values()):
        raise InvalidOption(_NOT_ITS_TRANSACTION)
    if any(_autocommits(each) and _is_default_bind(session, each) for each in used):
        raise InvalidOption(_AUTOCOMMIT)


def _autocommits(connection: Any) -> bool:
    if connection.dialect.name == "sqlite":
        return not sqlite_has_transaction(connection.connection.driver_connection)
    with suppress(AttributeError, NotImplementedError):  # not every dialect can tell
        return bool(connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection))
    return getattr(connection.connection.dbapi_connection, "autocommit", None) is True


def _is_default_bind(session: Any, connection: Any) -> bool:
    """Whether this is the session's main database. Another that autocommits is usually a read-only replica."""
    from sqlalchemy.exc import UnboundExecutionError

    with suppress(UnboundExecutionError):
        return bool(session.get_bind().engine is connection.engine)
    return False


def _committed_by_release(savepoint: Any) -> bool:
    """Whether releasing a savepoint was a commit, as it is where sqlite3 had not sent BEGIN before the savepoint."""
    connections = _connections(savepoint)
    return bool(connections) and not any(map(_may_be_in_transaction, connections))


def _may_be_in_transaction(connection: Any) -> bool:
    if connection.dialect.name != "sqlite" or connection.invalidated:
        return True
    return bool(connection.connection.driver_connection.in_transaction)


def _is_aborted(connection: Any) -> bool:
    is_postgres = connection.dialect.name == "postgresql" and not connection.invalidated
    return is_postgres and _ask(connection, "SELECT true") is None


def _may_have_written(connection: Any) -> bool:
    if connection.dialect.name == "postgresql" and not connection.invalidated:
        return _ask(connection, "SELECT txid_current_if_assigned() IS NULL") is not True
    return _may_be_in_transaction(connection)


def _ask(connection: Any, sql: str) -> bool | None:
    """The answer to a query, or None if the transaction is aborted. asyncpg has no other way to tell."""
    try:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql)
            return bool(cursor.fetchone()[0])
    except connection.dialect.loaded_dbapi.Error:
        return None
