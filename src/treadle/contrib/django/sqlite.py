"""Makes Django's connections to the store's SQLite file safe beside a worker. A setting of the user's own wins."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from treadle.stores.sqlite.database import WAL_LIMIT

_LOCK_WAIT = 30_000  # milliseconds; SQLite's waiters do not queue, so busy workers can outlast the usual five seconds
_TIME_BETWEEN_CHECKS = 0.05


def share_file(connection: Any) -> None:
    """Sets up a connection that Django has just opened."""
    options, driver = connection.settings_dict["OPTIONS"], connection.connection
    pragmas = options.get("init_command", "").lower()
    if "transaction_mode" not in options:
        connection.transaction_mode = "IMMEDIATE"  # a transaction that has read cannot wait for the write lock
    if "timeout" not in options and "busy_timeout" not in pragmas:
        driver.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT}")
    if "wal_autocheckpoint" in pragmas:
        return
    driver.execute("PRAGMA wal_autocheckpoint = 0")
    if "journal_size_limit" not in pragmas:
        driver.execute(f"PRAGMA journal_size_limit = {WAL_LIMIT}")
    if not any(isinstance(each, _Checkpoints) for each in connection.execute_wrappers):
        file = os.path.realpath(connection.settings_dict["NAME"])
        connection.execute_wrappers.insert(0, _Checkpoints(file))  # `execute_wrapper()` pops the last


class _Checkpoints:
    """Checkpoints a long log between a connection's transactions, since there may be no worker to do it."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._next_check = 0.0

    def __call__(self, execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
        if time.monotonic() >= self._next_check and not context["connection"].connection.in_transaction:
            with suppress(FileNotFoundError, sqlite3.OperationalError):  # no log, or a lock that only puts this off
                if os.stat(f"{self._file}-wal").st_size > WAL_LIMIT:
                    self._checkpoint()
            self._next_check = time.monotonic() + _TIME_BETWEEN_CHECKS
        return execute(sql, params, many, context)

    def _checkpoint(self) -> None:
        """Holds the write lock meanwhile. Before SQLite 3.51.3, a checkpoint that races with a write loses commits."""
        with closing(sqlite3.connect(self._file, timeout=1)) as lock, closing(sqlite3.connect(self._file)) as other:
            other.execute("PRAGMA checkpoint_fullfsync = ON")
            lock.execute("BEGIN IMMEDIATE")
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
