"""Reads and writes inside a transaction that the user has open on the store's database."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from treadle.model.errors import WITHOUT_TX, IncompatibleStore, InvalidOption, StoreUnavailable
from treadle.stores.protocol import UserTransaction
from treadle.stores.sqlite.database import SqliteDatabase
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import Micros

T = TypeVar("T")

_INSTALL_TIMEOUT = 2.0  # the lock that it needs may be the caller's own


def lock(database: SqliteDatabase, user: UserTransaction) -> Sql:
    """Checks that the user's transaction is on this database and that the tables exist, and takes the write lock.

    A read needs the lock too, since a transaction that has only read cannot write once another has.
    """
    sql = Sql(user.execute, database.namespace)
    if user.dialect != "sqlite" or not database.is_same_database(sql):
        raise InvalidOption(f"tx is not on this app's database, {database.description}. {WITHOUT_TX}")
    try:
        database.open_without_upgrade(_INSTALL_TIMEOUT)
    except StoreUnavailable as error:
        raise IncompatibleStore(
            f"{database.description} has no tables for Treadle yet, and a transaction holds its lock. "
            "Call app.migrate() before the first transaction, or run `treadle migrate`."
        ) from error
    database.disable_checkpoints(sql)
    # A write that changes nothing takes the lock, and makes a driver that begins lazily begin. Outside a
    # transaction, releasing a savepoint would commit.
    sql.run("take_lock")
    return sql


def write_in(
    database: SqliteDatabase, user: UserTransaction, now: Callable[[], Micros], work: Callable[[Transaction], T]
) -> T:
    """Runs `work` under a savepoint in the user's transaction, so that a failure leaves that transaction usable."""
    sql = lock(database, user)
    sql.execute("SAVEPOINT treadle", ())
    try:
        tx = Transaction(sql, now(), database.description)
        tx.check_access()
        result = work(tx)
        tx.finish()
    except BaseException:
        with suppress(Exception):  # SQLite has itself rolled back after some errors
            sql.execute("ROLLBACK TO treadle", ())
            sql.execute("RELEASE treadle", ())
        raise
    sql.execute("RELEASE treadle", ())
    return result
