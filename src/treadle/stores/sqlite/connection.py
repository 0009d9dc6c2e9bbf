"""One connection: its lock, its transactions, and what its errors mean."""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.stores.sqlite import open_connections
from treadle.stores.sqlite.statements import Row, Sql

T = TypeVar("T")

_BUSY = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
_OUTAGES = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN}
_REMEDIES = {
    sqlite3.SQLITE_NOTADB: "Choose another path.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or use a new file.",
    sqlite3.SQLITE_READONLY: "Let this user write to the file and its folder.",
    sqlite3.SQLITE_PERM: "Let this user write to the file and its folder.",
}


def transact(connection: sqlite3.Connection, begin: str, work: Callable[[], T]) -> T:
    """Runs `work` in a transaction that starts with the statement `begin`."""
    if connection.in_transaction:  # the user's own, on the one connection of memory://
        busy = sqlite3.OperationalError("a transaction on its client is still open. Give that as tx=, or end it")
        busy.sqlite_errorcode = sqlite3.SQLITE_BUSY
        raise busy
    try:
        connection.execute(begin)
        result = work()
        connection.execute("COMMIT")
    except BaseException:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
        raise
    return result


def bind(connection: sqlite3.Connection, namespace: str) -> Sql:
    """Returns the namespace's statements, ready to run on the connection."""

    def execute(statement: str, params: Sequence[Any]) -> Sequence[Row]:
        return connection.execute(statement, params).fetchall()

    return Sql(execute, namespace)


class Connection:
    """A connection that opens at first use, and serves one thread at a time."""

    def __init__(
        self, connect: Callable[[], sqlite3.Connection], namespace: str, description: str, path: Path | None = None
    ) -> None:
        self.lock = threading.Lock()
        self._connect = connect
        self._namespace = namespace
        self._description = description
        self._path = path
        self._open: tuple[sqlite3.Connection, Sql] | None = None
        self._opened_by = 0  # a process id
        self._stays_open = True

    def use(self, work: Callable[[sqlite3.Connection, Sql], T], timeout: float) -> T:
        """Runs `work`, and runs it again for as long as `timeout` allows while the database is locked.

        SQLite's own busy handler backs off to 100 ms, at which a waiter starves behind a busy writer.
        """
        if self._open and self._opened_by != os.getpid():
            raise open_connections.inherited_error(self._description)
        deadline = time.monotonic() + timeout
        while True:
            try:
                if not (self.lock.acquire(False) or self.lock.acquire(timeout=max(deadline - time.monotonic(), 0))):
                    raise StoreUnavailable(f"{self._description} is unavailable: another thread is keeping it busy.")
                try:
                    return work(*(self._open or self._reopen()))
                finally:
                    try:
                        if not self._stays_open:
                            self.disconnect()
                    finally:
                        self.lock.release()
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                left = deadline - time.monotonic()
                if code in _BUSY and left > 0:
                    time.sleep(random.uniform(0.0001, 0.001 if timeout - left < 0.2 else 0.005))
                elif code in _BUSY or code in _OUTAGES:
                    raise StoreUnavailable(f"{self._description} is unavailable: {error}.") from error
                elif code in _REMEDIES:
                    raise IncompatibleStore(f"{self._description} is unusable: {error}. {_REMEDIES[code]}") from error
                else:
                    raise

    def _reopen(self) -> tuple[sqlite3.Connection, Sql]:
        file = os.path.realpath(self._path) if self._path else None
        if file and open_connections.is_inherited(file):
            raise open_connections.inherited_error(self._description)
        self._opened_by = os.getpid()
        self._stays_open = not (file and open_connections.is_about_to_fork())
        connection = self._connect()
        open_connections.add(connection, file)
        self._open = connection, bind(connection, self._namespace)
        return self._open

    def disconnect(self) -> None:
        """Closes the connection until its next use. The caller holds `lock`."""
        if self._open is not None:
            open_connections.close(self._open[0])
            self._open = None

    def __del__(self) -> None:
        self.disconnect()
