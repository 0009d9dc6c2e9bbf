"""Reads the store for an enqueue, inside the user's transaction if there is one.

That transaction may have the store's only session, or the last connection of its pool, so another read would wait.
"""

from collections.abc import Callable
from typing import TypeVar

from treadle.context import AppContext
from treadle.enqueue.transactions.within import arun_in_transaction
from treadle.model.call_threads import in_thread
from treadle.stores.protocol import Reader, TransactionReadingStore, UserTransaction

T = TypeVar("T")


def read(context: AppContext, tx: object, work: Callable[[Reader], T]) -> T:
    """Calls `work` with a reader. Blocking code cannot use an async `tx`, and so reads beside it."""
    store = context.store
    if _reads_in(context, tx) and isinstance(store, TransactionReadingStore):
        adapter = context.adapt_transaction(tx)
        if not adapter.is_async:
            return work(store.reader_in(adapter))
    return work(store)


async def aread(context: AppContext, tx: object, work: Callable[[Reader], T]) -> T:
    """The async form of `read`, for a `tx` of either kind."""
    store = context.store
    if _reads_in(context, tx) and isinstance(store, TransactionReadingStore):
        return await arun_in_transaction(context, tx, lambda _, open_tx: work(store.reader_in(open_tx)))
    return await in_thread(work, store)


def reader_in(context: AppContext, tx: UserTransaction) -> Reader:
    """A reader for work that already runs in the user's transaction."""
    store = context.store
    return store.reader_in(tx) if _reads_in(context, tx) and isinstance(store, TransactionReadingStore) else store


def _reads_in(context: AppContext, tx: object) -> bool:
    return tx is not None and not context.substitutions  # a substitute store is not the transaction's database
