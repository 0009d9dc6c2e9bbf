"""The reads that an enqueue makes, on the store's own connections or in a user's transaction."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.stores.postgres import replies
from treadle.stores.types import StoredJob


class PostgresReader:
    """Reads jobs and records through `call`, which takes an entry point's name and its request."""

    def __init__(self, call: Callable[[str, object], Any]) -> None:
        self._call = call

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        rows = self._call("get", {"ids": list(ids), "payloads": payloads})
        return {job.id: job for job in replies.stored_jobs(rows)}

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        return list(self._call("lookup", list(keys)))

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        return dict(self._call("records", {"scope": scope, "prefix": prefix, "after": after, "limit": limit}))
