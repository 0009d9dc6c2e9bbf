"""The kit's memory store, which takes a write back when the user's transaction rolls back.

A write with `tx=` lands at once, since many tests run in a transaction that never commits. While one such write may yet
be undone, the store keeps a copy of itself from before, and a list of the writes since. To undo, it repeats the others.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from unittest.mock import NonCallableMock

from treadle.context import AppContext, OpenTransaction, TransactionProvider
from treadle.enqueue.transactions.drivers import TransactionAdapter, adapt
from treadle.enqueue.transactions.within import transactional
from treadle.model.constants import FETCHER_PREFIX
from treadle.model.errors import QueueFull, TreadleError
from treadle.stores.protocol import Store, UserTransaction
from treadle.stores.sqlite import SqliteStore
from treadle.stores.sqlite.changes import StaleChange
from treadle.stores.sqlite.database import MemoryDatabase
from treadle.stores.sqlite.enqueue import enqueue
from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import SECOND, Change, Enqueued, ExchangeReply, LeaseOwner, Micros, NewJob, Outcome
from treadle.testing.watches import DjangoWatch, JointWatch, Watch, start_watch

T = TypeVar("T")

OWNER = LeaseOwner(FETCHER_PREFIX + "sandbox", 50 * 365 * 86_400 * SECOND)
_START_WATCH = "start a watch"  # the one statement that the kit's adapters run


class _Write(NamedTuple):
    """A write that can be repeated."""

    work: Callable[[sqlite3.Connection, Sql], Any]
    at: Micros
    watch: Watch | None  # of the transaction that it belongs to
    claimed: list[str]


class _UndoableDatabase(MemoryDatabase):
    """A database that, before each use, undoes the writes of the transactions that have rolled back."""

    def __init__(self) -> None:
        super().__init__("treadle")
        self.lock = threading.RLock()
        self.watch: Watch | None = None  # for the write that is being made
        self.repeating_at: Micros | None = None
        self._watches: list[Watch] = []
        self._undone: set[Watch | None] = set()
        self._before = b""
        self._writes: list[_Write] = []

    def read(self, work: Callable[[Sql], T]) -> T:
        with self.lock:
            self.catch_up()
            return super().read(work)

    def write(self, work: Callable[[sqlite3.Connection, Sql], T]) -> T:
        with self.lock:
            self.catch_up()
            if self.watch and not self._writes:
                super().read(lambda sql: None)  # makes the tables
                self._before = self.client().serialize()
            result = super().write(work)
            if self.watch or self._writes:
                self._writes.append(_Write(work, self.now(), self.watch, _claimed(result)))
            return result

    @contextmanager
    def writing_in(self, watch: Watch) -> Iterator[None]:
        """Ties the block's write to a transaction."""
        with self.lock:
            self.watch = watch
            try:
                yield
            finally:
                self.watch = None
                self._watches.append(watch)

    def catch_up(self) -> None:
        """Undoes what has been rolled back since the last use."""
        with self.lock:
            undone: set[Watch | None] = {each for each in self._watches if each.fate() == "rolled back"}
            if undone != self._undone:
                self._undone = undone
                self._repeat_the_rest()
            if not self.watch and all(each.fate() == "committed" for each in self._watches):
                self._forget()

    def stop_watching(self) -> None:
        """Leaves the users' connections. What is open by now stays written."""
        with self.lock:
            with suppress(TreadleError):  # a fixture may roll the test's transaction back before `isolate` ends
                self.catch_up()
            self._forget()

    def _forget(self) -> None:
        for watch in self._watches:
            watch.close()
        self._watches, self._undone, self._writes, self._before = [], set(), [], b""

    def _repeat_the_rest(self) -> None:
        if not self._writes:
            return
        current = self.client().serialize()
        self._restore(self._before)
        try:
            for write in (each for each in self._writes if each.watch not in self._undone):
                self.repeating_at = write.at
                with suppress(QueueFull, StaleChange):
                    if _claimed(super().write(write.work)) != write.claimed:
                        self._restore(current)
                        self._forget()
                        raise TreadleError(
                            "drain() ran a job whose transaction was still open, and that has now rolled back. "
                            "No worker would have run it. Drain after the transaction ends, and isolate each test."
                        )
        finally:
            self.repeating_at = None

    def _restore(self, contents: bytes) -> None:
        with closing(sqlite3.connect(":memory:")) as source:
            source.deserialize(contents)
            source.backup(self.client())


def _claimed(result: object) -> list[str]:
    """The ids that a write claimed. The store's writes give their result first in a pair."""
    reply = result[0] if isinstance(result, tuple) else None
    return [claim.id for claim in reply.claims] if isinstance(reply, ExchangeReply) else []


class KitStore(SqliteStore):
    """A memory store that takes a transaction on any database."""

    def __init__(self) -> None:
        self.database = _UndoableDatabase()
        super().__init__(self.database)

    def now(self) -> Micros:
        return self.database.repeating_at or super().now()

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        """Leaves out the fast path, which may decline to write when it is repeated."""
        return self._write_unchecked(lambda tx: enqueue(tx, jobs))

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        with self._writing_in(tx):
            return self.enqueue(jobs)

    def apply_in(self, tx: UserTransaction, change: Change) -> list[Enqueued] | None:
        with self._writing_in(tx):
            return self.apply(change)

    def settle_in(self, tx: UserTransaction, outcome: Outcome, progress: str | None = None) -> bool:
        with self._writing_in(tx):
            return not self.exchange(OWNER, 0, [outcome], []).overruled

    @contextmanager
    def _writing_in(self, tx: UserTransaction) -> Iterator[None]:
        self.database.catch_up()  # a new watch on PostgreSQL would hide an earlier one's rollback
        watch: Any = tx.execute(_START_WATCH, ())
        with self.database.writing_in(watch):
            yield


class _Found(list[object]):
    """Django connections that no enqueue named. Any store serves them, if need be after their commits."""


class _WritingAtOnce:
    """Finds a framework's transaction, and has the kit's store write at once even where production would wait."""

    def __init__(self, provider: TransactionProvider) -> None:
        self._provider = provider
        self.run_in_its_thread = provider.run_in_its_thread

    def current(self, *, must_wait: bool) -> OpenTransaction:
        found = self._provider.current(must_wait=True)
        if must_wait or found.on_commit is None:
            return found
        return OpenTransaction(tx=_Found([found.on_commit, *found.others]))


@contextmanager
def substitute_store(context: AppContext, store: KitStore) -> Iterator[None]:
    """Gives an app the kit's store for the block. A `tx=` that the app's own store would refuse is still refused."""
    before = find_own_store, provider, outer_adapt = context.find_store, context.transactions, context.adapt_transaction

    def adapt_for_kit(tx: object) -> TransactionAdapter:
        if isinstance(tx, _Found):
            return TransactionAdapter("sqlite", lambda sql, params: JointWatch([DjangoWatch(each) for each in tx]))
        own: Store = find_own_store()
        if isinstance(own, KitStore):
            return outer_adapt(tx)
        transactional(own)
        if type(tx) is object or isinstance(tx, NonCallableMock):  # a test's stand-in, which production never has
            return TransactionAdapter("sqlite", lambda sql, params: Watch("committed"))
        real = adapt(tx)
        return TransactionAdapter(real.dialect, lambda sql, params: start_watch(tx, real), real.is_async)

    context.find_store, context.adapt_transaction = lambda: store, adapt_for_kit
    context.transactions = provider and _WritingAtOnce(provider)
    context.substitutions += 1
    try:
        yield
    finally:
        context.find_store, context.transactions, context.adapt_transaction = before
        context.substitutions -= 1
        store.database.stop_watching()
