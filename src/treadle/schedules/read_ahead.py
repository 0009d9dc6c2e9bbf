"""Lets many schedules share their trips to the store."""

from collections.abc import Iterable, Sequence

from treadle.stores.protocol import Reader
from treadle.stores.types import StoredJob

_LARGEST_GET = 5000


class ReadAhead:
    """A `Reader` that remembers what it has read. So one read for a whole batch answers each member's own reads."""

    def __init__(self, source: Reader) -> None:
        self._source = source
        self._texts: dict[tuple[str, str], str | None] = {}
        self._jobs: dict[str, StoredJob | None] = {}

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        if missing := list({key: None for key in keys if key not in self._texts}):
            self._texts.update(zip(missing, self._source.lookup(missing), strict=True))
        return [self._texts[key] for key in keys]

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        if payloads:
            return self._source.get(ids)
        self.read_jobs(ids)
        return {id: job for id in ids if (job := self._jobs[id])}

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        return self._source.records(scope, prefix, after, limit)

    def read_jobs(self, ids: Iterable[str]) -> None:
        """Reads those of the jobs that it has yet to, without payloads."""
        missing = list({id: None for id in ids if id not in self._jobs})
        for at in range(0, len(missing), _LARGEST_GET):
            found = self._source.get(page := missing[at : at + _LARGEST_GET], payloads=False)
            self._jobs.update((id, found.get(id)) for id in page)
