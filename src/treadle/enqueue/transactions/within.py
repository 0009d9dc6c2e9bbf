"""Runs a store's blocking code inside a user's transaction, whether that is sync or async."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from treadle.context import AppContext
from treadle.enqueue.transactions.drivers import Rows, TransactionAdapter
from treadle.model.errors import WITHOUT_TX, InvalidOption
from treadle.stores.protocol import Store, TransactionalStore, UserTransaction

T = TypeVar("T")
Work = Callable[[TransactionalStore, UserTransaction], T]


def run_in_transaction(context: AppContext, tx: object, work: Work[T]) -> T:
    """Calls `work` with the app's store and the user's blocking transaction."""
    store, adapter = transactional(context.store), context.adapt_transaction(tx)
    if adapter.is_async:
        raise InvalidOption(f"tx is an async {type(tx).__name__}, so await the async twin, such as aenqueue.")
    return work(store, adapter)


async def arun_in_transaction(context: AppContext, tx: object, work: Work[T]) -> T:
    """The same for any transaction. On an async one, `work` runs in a thread and hands each statement to this task."""
    store, adapter = transactional(context.store), context.adapt_transaction(tx)
    if not adapter.is_async:
        return work(store, adapter)  # a blocking connection may belong to this thread
    loop = asyncio.get_running_loop()
    statements: asyncio.Queue[tuple[str, Sequence[Any], Future[Rows]] | None] = asyncio.Queue()
    answer: Future[T] = Future()

    def hand_back(sql: str, params: Sequence[Any]) -> Rows:
        rows: Future[Rows] = Future()
        loop.call_soon_threadsafe(statements.put_nowait, (sql, params, rows))
        return rows.result()

    def run() -> None:
        try:
            answer.set_result(work(store, TransactionAdapter(adapter.dialect, hand_back)))
        except BaseException as error:
            answer.set_exception(error)
        loop.call_soon_threadsafe(statements.put_nowait, None)

    # Not a pool's thread: those could all be waiting on locks that this transaction holds.
    threading.Thread(target=run, name="treadle-transaction", daemon=True).start()
    cancelled = None
    while True:
        # A cancel is passed on only once the work has ended, so that it leaves nothing half written.
        try:
            statement = await statements.get()
        except asyncio.CancelledError as error:
            cancelled = error
            continue
        if statement is None:
            break
        sql, params, rows = statement
        try:
            rows.set_result(await adapter.run(sql, params))
        except BaseException as error:
            rows.set_exception(error)
    if cancelled:
        raise cancelled
    return answer.result()


def transactional(store: Store) -> TransactionalStore:
    """The store, if it can write in a user's transaction. Raises InvalidOption."""
    if not isinstance(store, TransactionalStore):
        raise InvalidOption(
            f"tx= needs a store on the transaction's own SQL database, and this app's is {store.description}. "
            f"{WITHOUT_TX}"
        )
    return store
