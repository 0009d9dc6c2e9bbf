"""The reads that can run inside a user's transaction."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from treadle.stores.sqlite import reads
from treadle.stores.sqlite.database import SqliteDatabase
from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import StoredJob

T = TypeVar("T")


class SqliteReader:
    """Reads jobs and records in the transaction that `join` gives, or with none on the database's own connection."""

    def __init__(self, database: SqliteDatabase, join: Callable[[], Sql | None]) -> None:
        self._database = database
        self._join = join

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        return self._read(lambda sql: reads.get(sql, ids, payloads=payloads))

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        return self._read(lambda sql: reads.lookup(sql, keys))

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        return self._read(lambda sql: reads.records(sql, scope, prefix, after, limit))

    def scopes_with(self, scopes: Sequence[str], prefix: str) -> list[str]:
        return self._read(lambda sql: [scope for scope in scopes if reads.records(sql, scope, prefix, "", 1)])

    def _read(self, work: Callable[[Sql], T]) -> T:
        sql = self._join()
        return work(sql) if sql else self._database.read(work)
