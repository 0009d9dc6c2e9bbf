"""Reads and changes of the store, for a framework whose open transaction may hold the store's only write lock."""

from collections.abc import Sequence

from treadle.context import AppContext
from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import transactional
from treadle.jobs import controls
from treadle.stores.protocol import Reader, UserTransaction
from treadle.stores.types import Change, Enqueued


class StoreAccess:
    """Works inside the calling thread's transaction if that is on the store's SQLite file, and otherwise beside it.

    On SQLite, a write beside the transaction would wait for it for ever. Make one of these for each use.
    """

    def __init__(self, context: AppContext) -> None:
        self._store = context.store
        self._tx = _sqlite_transaction(context)
        self._reader: Reader = reader_in(context, self._tx) if self._tx else self._store

    @property
    def is_in_transaction(self) -> bool:
        """Whether it works inside the calling thread's transaction."""
        return self._tx is not None

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        """Reads records, as `Store.lookup` does."""
        return self._reader.lookup(keys)

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        """Reads a scope's records, as `Store.records` does."""
        return self._reader.records(scope, prefix, after, limit)

    def apply(self, change: Change) -> list[Enqueued] | None:
        """Writes a change, as `Store.apply` does."""
        return transactional(self._store).apply_in(self._tx, change) if self._tx else self._store.apply(change)

    def cancel(self, id: str) -> bool:
        """Cancels a job, and leaves the follow-up to a worker. False if there was nothing to cancel."""
        while (job := self._reader.get([id], payloads=False).get(id)) and (patch := controls.cancel(job)):
            if self.apply(Change([patch])) is not None:
                return True
        return False


def _sqlite_transaction(context: AppContext) -> UserTransaction | None:
    if context.substitutions or not context.transactions:
        return None
    if (tx := context.transactions.current(must_wait=False).tx) is None:
        return None
    adapter = context.adapt_transaction(tx)
    return adapter if adapter.dialect == "sqlite" else None
