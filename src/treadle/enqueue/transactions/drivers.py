"""One way to run a statement, whichever driver the user's transaction is on.

Each goes through the user's own object. Unwrapping it could reach a connection on which it has not begun yet.
"""

import re
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Literal

from treadle.model.errors import WITHOUT_TX, InvalidOption

Dialect = Literal["postgresql", "sqlite"]
Rows = Sequence[Sequence[Any]]

_NOT_AUTOCOMMIT = "Give it an isolation level other than AUTOCOMMIT, and a driver that does not autocommit."
_PARAMETERS: dict[str, str] = {"postgresql": "%s", "sqlite": "?"}


@dataclass(frozen=True)
class TransactionAdapter:
    """A user's transaction, on any driver, in the form that a store takes."""

    dialect: Dialect
    run: Callable[[str, Sequence[Any]], Any]  # gives rows, or with `is_async` an awaitable of them
    is_async: bool = False

    def execute(self, sql: str, params: Sequence[Any]) -> Rows:
        """Runs one statement on a blocking driver, and returns its rows."""
        rows: Rows = self.run(sql, params)
        return rows


def library_of(thing: object) -> str:
    """The name of the database library that an object comes from, or an empty string."""
    known = {"sqlite3", "psycopg", "asyncpg", "sqlalchemy", "django"}
    packages = (each.__module__.partition(".")[0] for each in type(thing).__mro__)
    return next((package for package in packages if package in known), "")


def adapt(tx: Any) -> TransactionAdapter:
    """The adapter for what a user gave as `tx`. It refuses an object with no transaction open."""
    drivers = {
        "sqlite3": _sqlite3,
        "psycopg": _psycopg,
        "asyncpg": _asyncpg,
        "sqlalchemy": _sqlalchemy,
        "django": _django,
    }
    driver = drivers.get(library_of(tx))
    if not (adapter := driver(tx) if driver else None):
        raise InvalidOption(
            "tx must be a connection or session with a transaction open, of psycopg, asyncpg, SQLAlchemy, Django or "
            f"sqlite3, not a {type(tx).__name__}."
        )
    return adapter


def _require_open(is_open: bool, how: str) -> None:
    if not is_open:
        raise InvalidOption(f"tx commits each statement by itself, and has no transaction open. {how}")


def _dialect(name: str) -> Dialect:
    if name not in ("postgresql", "sqlite"):
        raise InvalidOption(f"tx is on {name}, where Treadle keeps no jobs. {WITHOUT_TX}")
    return "postgresql" if name == "postgresql" else "sqlite"


def _restyled(sql: str, dialect: str, style: str) -> str:
    """The statement with its parameters written in a DB-API `paramstyle`."""
    parts = sql.split(_PARAMETERS[dialect])
    if style in ("format", "pyformat"):
        return "%s".join(part.replace("%", "%%") for part in parts)
    if style == "numeric_dollar":
        numbers = count(1)
        return re.sub(re.escape(_PARAMETERS[dialect]), lambda _: f"${next(numbers)}", sql)
    return "?".join(parts)


def sqlite_has_transaction(connection: Any) -> bool:
    """Whether a connection of sqlite3 or aiosqlite is in a transaction, or will begin one at its next write."""
    begins_itself = connection.isolation_level is not None and getattr(connection, "autocommit", None) is not True
    return bool(connection.in_transaction or begins_itself)


def _sqlite3(tx: Any) -> TransactionAdapter | None:
    connection = tx.connection if isinstance(tx, sqlite3.Cursor) else tx
    if not isinstance(connection, sqlite3.Connection):
        return None
    _require_open(sqlite_has_transaction(connection), "Execute BEGIN first.")
    cursor = connection.cursor()
    cursor.row_factory = None
    return TransactionAdapter("sqlite", lambda sql, params: cursor.execute(sql, params).fetchall())


def _psycopg(tx: Any) -> TransactionAdapter | None:
    import psycopg
    from psycopg.rows import tuple_row

    connection = getattr(tx, "connection", tx)  # of a cursor, or of what `transaction()` yields
    if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
        return None
    idle = connection.info.transaction_status is psycopg.pq.TransactionStatus.IDLE
    _require_open(not (connection.autocommit and idle), "Use `with connection.transaction():`.")

    def run(connection: psycopg.Connection[Any], sql: Any, params: Sequence[Any]) -> Rows:
        with connection.cursor(row_factory=tuple_row) as cursor:
            return cursor.fetchall() if cursor.execute(sql, params).description else []

    async def arun(connection: psycopg.AsyncConnection[Any], sql: Any, params: Sequence[Any]) -> Rows:
        async with connection.cursor(row_factory=tuple_row) as cursor:
            return await cursor.fetchall() if (await cursor.execute(sql, params)).description else []

    if isinstance(connection, psycopg.AsyncConnection):
        return TransactionAdapter("postgresql", partial(arun, connection), is_async=True)
    return TransactionAdapter("postgresql", partial(run, connection))


def _asyncpg(tx: Any) -> TransactionAdapter | None:
    if not hasattr(tx, "is_in_transaction"):
        return None
    _require_open(tx.is_in_transaction(), "Use `async with connection.transaction():`.")

    async def run(sql: str, params: Sequence[Any]) -> Rows:
        return [tuple(row) for row in await tx.fetch(_restyled(sql, "postgresql", "numeric_dollar"), *params)]

    return TransactionAdapter("postgresql", run, is_async=True)


def _sqlalchemy(tx: Any) -> TransactionAdapter | None:
    is_session = hasattr(tx, "get_bind")
    if not is_session and not hasattr(tx, "exec_driver_sql"):
        return None
    dialect = _dialect((tx.get_bind() if is_session else tx).dialect.name)

    def run(owner: Any, sql: str, params: Sequence[Any]) -> Rows:
        connection = owner.connection() if is_session else owner
        if dialect == "sqlite":
            is_open = sqlite_has_transaction(connection.connection.driver_connection)
        else:
            is_open = not connection.connection.dbapi_connection.autocommit
        _require_open(is_open, _NOT_AUTOCOMMIT)
        result = connection.exec_driver_sql(_restyled(sql, dialect, connection.dialect.paramstyle), tuple(params))
        # aiosqlite hides sqlite3's `autocommit`. The store's first write changes nothing, and shows it.
        if dialect == "sqlite" and sql.startswith("UPDATE"):
            _require_open(connection.connection.driver_connection.in_transaction, _NOT_AUTOCOMMIT)
        return [tuple(row) for row in result] if result.returns_rows else []

    if any(each.__module__.startswith("sqlalchemy.ext.asyncio") for each in type(tx).__mro__):
        owner = tx if hasattr(tx, "run_sync") else tx()  # a scoped session gives the real one when called
        return TransactionAdapter(dialect, partial(owner.run_sync, run), is_async=True)
    return TransactionAdapter(dialect, partial(run, tx))


def _django(tx: Any) -> TransactionAdapter | None:
    if not hasattr(tx, "in_atomic_block"):
        return None
    dialect = _dialect(tx.vendor)
    _require_open(tx.in_atomic_block or not tx.get_autocommit(), "Use `with transaction.atomic():`.")

    def run(sql: str, params: Sequence[Any]) -> Rows:
        with tx.cursor() as cursor:
            cursor.execute(_restyled(sql, dialect, "format"), params)
            return list(cursor.fetchall()) if cursor.description else []

    return TransactionAdapter(dialect, run)
