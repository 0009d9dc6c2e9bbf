"""A framework's open transaction, for a write other than an enqueue that names none."""

from collections.abc import Callable
from functools import partial

from treadle.context import AppContext, OpenTransaction
from treadle.enqueue.transactions.on_commit import after_commit
from treadle.enqueue.transactions.pending import PendingWrite
from treadle.model.call_threads import in_thread


def provided_transaction(context: AppContext, tx: object) -> OpenTransaction:
    """The `tx` that the caller gave, or else the transaction that the app's framework has open in this thread."""
    if tx is None and context.transactions:
        return context.transactions.current(must_wait=False)
    return OpenTransaction(tx=tx)


def write_after_commit(context: AppContext, found: OpenTransaction, what: str, write: Callable[[], object]) -> None:
    """Calls `write` once the transactions have committed, in order with the enqueues that wait for them."""
    pending = PendingWrite(context, what, [], write, partial(in_thread, write))
    after_commit(found.on_commit, found.others, pending, set())
