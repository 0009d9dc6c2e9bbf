"""Where the jobs are: a file or memory, and the connections to it."""

import os
import secrets
import sqlite3
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.stores.protocol import DEADLINE
from treadle.stores.sqlite import forks, inherited_locks, open_connections, schema
from treadle.stores.sqlite.connection import Connection, bind, transact
from treadle.stores.sqlite.schema import Allowed
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.wake_socket import WakeSocket
from treadle.stores.types import Micros

T = TypeVar("T")

WAL_LIMIT = 8 << 20  # bytes that the log may reach before a checkpoint
_WAL_WRITES = 200  # between checkpoints at most, since a sync of the log is far slower while its file is growing
# Seconds of writing, and seconds in all, between checks of the log's size.
# On Linux, each check makes the next sync a third slower.
_WORK_BETWEEN_CHECKS, _TIME_BETWEEN_CHECKS = 0.01, 1.0
_CACHED_STATEMENTS = 320  # the default of 128 is too few for the forms that `Sql.run_rows` makes
_NO_OWN_CHECKPOINTS = "PRAGMA wal_autocheckpoint = 0", f"PRAGMA journal_size_limit = {WAL_LIMIT}"

# Closing any descriptor of a file drops all of the process's POSIX locks on it. So no thread may connect to a new
# file until the one that made it has closed it.
_creating = threading.Lock()

# What a connection that opens during this call may do to the tables, in place of what its database allows.
_allowed_now: ContextVar[Allowed] = ContextVar("allowed_now")


class SqliteDatabase:
    """Runs transactions on one database. Reads have their own connection where they can, so they wait for no writer."""

    description: str
    namespace: str
    shared: bool
    now: Callable[[], Micros]  # the store's clock, by which a migration judges leases
    wake_socket: WakeSocket | None = None
    file: str | None = None  # with links followed
    connections: tuple[Connection, ...] = ()  # those that a fork must not inherit
    _writer: Connection
    _reader: Connection
    _allowed = Allowed.UPGRADE
    _time_writing = 0.0  # since the log's size was last checked

    def read(self, work: Callable[[Sql], T]) -> T:
        """Runs `work` on one snapshot of the database."""
        return self._reader.use(lambda connection, sql: transact(connection, "BEGIN", partial(work, sql)), DEADLINE)

    def write(self, work: Callable[[sqlite3.Connection, Sql], T]) -> T:
        """Runs `work` under the database's write lock, and commits."""
        try:
            return self._writer.use(partial(self._write, work), DEADLINE)
        except sqlite3.OperationalError:  # a later release may have changed the tables that `work` uses
            self.read(partial(schema.check_current, where=self.description))
            raise

    def read_counter(self, timeout: float) -> int:
        """Reads the counter that rises with each write that may give a worker something to do."""
        return self._reader.use(lambda _, sql: int(sql.value("last_signal")), timeout)

    def open_without_upgrade(self, timeout: float) -> None:
        """Makes the file and the tables if they are missing, and refuses an older format."""
        self._open(min(self._allowed, Allowed.INSTALL), timeout)

    def migrate(self, *, force: bool) -> None:
        """Makes or upgrades the tables, even if the database was opened with migrate=False."""
        self._open(Allowed.FORCE if force else Allowed.UPGRADE, DEADLINE)

    def client(self) -> sqlite3.Connection:
        """Returns a connection for the user's own statements."""
        raise NotImplementedError

    def is_same_database(self, other: Sql) -> bool:
        """Whether a user's connection is to this database."""
        raise NotImplementedError

    def disable_checkpoints(self, other: Sql) -> None:
        """Turns off automatic checkpoints on a connection, since they can race with writes."""

    def close(self) -> None:
        """Closes the connections that can be opened again."""

    def after_fork_in_child(self) -> None:
        """Gives up what a forked child must not use."""

    def _open(self, allowed: Allowed, timeout: float) -> None:
        token = _allowed_now.set(allowed)
        try:
            self._reader.use(lambda *_: None, timeout)
        finally:
            _allowed_now.reset(token)

    def _write(self, work: Callable[[sqlite3.Connection, Sql], T], connection: sqlite3.Connection, sql: Sql) -> T:
        self._before_write(connection)
        began = time.monotonic()
        result = transact(connection, "BEGIN IMMEDIATE", partial(work, connection, sql))
        self._time_writing += time.monotonic() - began
        return result

    def _before_write(self, connection: sqlite3.Connection) -> None:
        pass


class MemoryDatabase(SqliteDatabase):
    """A database in memory. Closing its one connection would lose the data, so that is never closed."""

    description = "memory://"
    shared = False

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._application_id = secrets.randbits(30) + 1  # tells this database from other databases in memory
        self._writer = self._reader = Connection(self._connect, namespace, self.description)
        forks.register(self)

    def _connect(self) -> sqlite3.Connection:
        schema.check_library()
        connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=_CACHED_STATEMENTS
        )
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute(f"PRAGMA application_id = {self._application_id}")
        schema.install(bind(connection, self.namespace))
        return connection

    def is_same_database(self, other: Sql) -> bool:
        return bool(other.execute("PRAGMA application_id", ())[0][0] == self._application_id)

    def client(self) -> sqlite3.Connection:
        return self._writer.use(lambda connection, _: connection, DEADLINE)

    def after_fork_in_child(self) -> None:
        """Refuses all further use: a forked child has only a copy of the jobs, which no other process would see."""

        def refuse() -> sqlite3.Connection:
            raise IncompatibleStore(
                "memory:// belongs to the process that opened it, and this is a fork of it. "
                "Use a SQLite file or broadcast:// to share jobs between processes."
            )

        self._inherited = self._writer  # kept, as closing it could wait on a mutex that another thread held
        self._writer = self._reader = Connection(refuse, "", self.description)


class FileDatabase(SqliteDatabase):
    """A database file in write-ahead mode, with one connection for writes and one for reads."""

    shared = True
    _synchronous = "FULL"

    def __init__(self, path: Path, namespace: str, description: str, *, migrate: bool) -> None:
        self.description = description
        self.file = os.path.realpath(path)
        self.wake_socket = WakeSocket(f"{self.file}:{namespace}")
        self._path = path
        self._log = f"{path}-wal"
        self._next_check, self._writes = 0.0, 0
        self.namespace = namespace
        self._allowed = Allowed.UPGRADE if migrate else Allowed.NOTHING
        self._writer = Connection(self._connect, namespace, description, path)
        self._reader = Connection(self._connect, namespace, description, path)
        self.connections = self._writer, self._reader  # in the order that their locks are taken
        forks.register(self)

    def client(self) -> sqlite3.Connection:
        self._open(self._allowed, DEADLINE)
        connection = sqlite3.connect(self._path, timeout=DEADLINE)
        self._configure(connection)
        return connection

    def is_same_database(self, other: Sql) -> bool:
        _, _, file = other.execute("PRAGMA database_list", ())[0]  # the main database comes first
        return bool(file) and os.path.exists(self._path) and os.path.samefile(file, self._path)

    def disable_checkpoints(self, other: Sql) -> None:
        for pragma in _NO_OWN_CHECKPOINTS:
            other.execute(pragma, ())

    def close(self) -> None:
        for connection in self.connections:
            with connection.lock:
                connection.disconnect()

    def _before_write(self, connection: sqlite3.Connection) -> None:
        """Checkpoints now and then. The next write starts the log again, and cuts a long one back to WAL_LIMIT.

        Before SQLite 3.51.3, a checkpoint that races with a write can lose commits. Holding the write lock on one
        connection while the other checkpoints rules that out. FULL and RESTART would take the lock themselves, but
        they go on without it when it is busy.
        """
        self._writes += 1
        if self._writes >= _WAL_WRITES or self._log_is_long():
            self._writes = 0
            transact(connection, "BEGIN IMMEDIATE", self._checkpoint)

    def _log_is_long(self) -> bool:
        now = time.monotonic()
        if self._time_writing < _WORK_BETWEEN_CHECKS and now < self._next_check:
            return False
        with suppress(OSError):
            if os.stat(self._log).st_size > WAL_LIMIT:
                return True
        self._time_writing, self._next_check = 0, now + _TIME_BETWEEN_CHECKS
        return False

    def _checkpoint(self) -> None:
        with suppress(StoreUnavailable):  # a long read only puts it off
            self._reader.use(lambda _, sql: sql.execute("PRAGMA wal_checkpoint(PASSIVE)", ()), 0.05)

    def _connect(self) -> sqlite3.Connection:
        schema.check_library()
        with _creating:
            path = self._ensure_file()
        self._log = f"{path}-wal"
        inherited_locks.check_log(str(path), self.description)
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=rw",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
        )
        try:
            self._prepare(connection, str(path))
            if open_connections.is_about_to_fork():
                connection.execute("PRAGMA schema_version").fetchall()  # opens the log, if the file has just got one
                inherited_locks.share_with_children(str(path))
        except BaseException:
            connection.close()
            raise
        return connection

    def _ensure_file(self) -> Path:
        path = Path(os.path.realpath(self._path))  # SQLite keeps the log beside the target of a link
        if not os.path.isdir(path.parent):
            raise IncompatibleStore(f"There is no folder {path.parent} for {self.description}. Create it first.")
        if _allowed_now.get(self._allowed) is Allowed.NOTHING and not os.path.exists(path):
            raise schema.not_installed(self.description)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            if not os.path.exists(path) and os.access(path.parent, os.W_OK):
                raise StoreUnavailable(f"{self.description} is unavailable: {error.strerror}.") from error
        if not os.path.isfile(path) or not os.access(path, os.R_OK | os.W_OK):
            raise IncompatibleStore(f"{path} is not a file that this user can write. Allow it, or choose another path.")
        return path

    def _prepare(self, connection: sqlite3.Connection, file: str) -> None:
        sql = bind(connection, self.namespace)
        setup = schema.Setup(sql, self.description, _allowed_now.get(self._allowed), self.now)
        is_needed = transact(connection, "BEGIN", setup.is_needed)  # first, so that a refused file is left as it was
        # After a read, this connection keeps other threads from closing the log. Nothing has been written yet.
        inherited_locks.take(inherited_locks.expected([file]))
        inherited_locks.check_log(file, self.description)
        self._configure(connection)
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("PRAGMA cache_size = -4096")  # in KB; a long drain fills it, so it adds to a worker's size
        connection.execute("PRAGMA page_size = 2048")  # of a new file; a small commit writes half as much
        connection.execute("PRAGMA secure_delete = FAST")  # some builds zero every freed page, doubling the writes
        if connection.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise IncompatibleStore(f"{self.description} cannot use write-ahead logging. Put it on a local disk.")
        if is_needed:
            transact(connection, "BEGIN IMMEDIATE", setup.run)

    def _configure(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA synchronous = {self._synchronous}")
        # On macOS a plain sync leaves the data in the drive's cache. Other systems ignore these two.
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA checkpoint_fullfsync = ON")
        self.disable_checkpoints(bind(connection, self.namespace))


class BroadcastDatabase(FileDatabase):
    """A file that the processes of one user find by name. It need not outlast the machine, so it is never synced."""

    _synchronous = "OFF"

    def __init__(self, name: str, namespace: str, *, migrate: bool) -> None:
        root = Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())
        self._user = os.getuid() if hasattr(os, "getuid") else None  # Windows has a temporary folder for each user
        folder = root / ("treadle" if self._user is None else f"treadle-{self._user}")
        super().__init__(folder / f"{quote(name, safe='')}.db", namespace, f"broadcast://{name}", migrate=migrate)

    def _ensure_file(self) -> Path:
        folder = self._path.parent
        if _allowed_now.get(self._allowed) is Allowed.NOTHING and not os.path.lexists(folder):
            raise schema.not_installed(self.description)
        try:
            with suppress(FileExistsError):
                folder.mkdir(mode=0o700)
            found = folder.lstat()
        except OSError as error:
            raise IncompatibleStore(f"Cannot make {folder}: {error.strerror}. Use a SQLite file instead.") from error
        private = self._user is None or (found.st_uid == self._user and not found.st_mode & 0o077)
        if not stat.S_ISDIR(found.st_mode) or not private:
            raise IncompatibleStore(f"{folder} is not a folder that only this user can open. Remove it and try again.")
        return super()._ensure_file()
