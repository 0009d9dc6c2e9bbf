"""The Store protocol on SQLite. Each method is one transaction."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Self, TypeVar

from treadle.stores.encoding import to_json
from treadle.stores.gauges import GateUse, Space
from treadle.stores.protocol import EndSubscription, Reader, UserTransaction, WorkSubscription
from treadle.stores.sqlite import access, changes, disk, enqueue, exchange, portable, reads, settle, sweep
from treadle.stores.sqlite.database import BroadcastDatabase, FileDatabase, MemoryDatabase, SqliteDatabase
from treadle.stores.sqlite.ends import EndPoller
from treadle.stores.sqlite.reader import SqliteReader
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.subscription import CounterSubscription
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.sqlite.user_transaction import lock, write_in
from treadle.stores.types import (
    SECOND,
    Change,
    ClaimRequest,
    Contents,
    Enqueued,
    ExchangeReply,
    Gate,
    HeldJob,
    LeaseOwner,
    Micros,
    NewJob,
    Outcome,
    Progress,
    RateState,
    Record,
    Seal,
    Selection,
    Snapshot,
    StoredJob,
    SweepResult,
    WholeJob,
    WorkerRecord,
    to_enqueued,
)

T = TypeVar("T")


class SqliteStore(SqliteReader):
    """A store in a SQLite database. `treadle.stores.protocol` says what each method does."""

    def __init__(self, database: SqliteDatabase) -> None:
        super().__init__(database, self._join_found_transaction)
        self.description = database.description
        self.namespace = database.namespace
        self.shared = database.shared
        self.clock: Callable[[], Micros] | None = None
        # Finds a transaction that the calling thread has open on the file. A write beside it would wait for its lock,
        # so `enqueue` and `apply` join it, and so do the reads that they depend on.
        self.find_transaction: Callable[[], UserTransaction | None] = lambda: None
        database.now = self.now
        self._subscriptions: set[CounterSubscription] = set()

    @classmethod
    def file(cls, path: Path, namespace: str, *, migrate: bool = True) -> Self:
        """Opens a store in a database file."""
        path = path.absolute()
        return cls(FileDatabase(path, namespace, f"sqlite:///{path}", migrate=migrate))

    @classmethod
    def memory(cls, namespace: str) -> Self:
        """Opens a new, private store in memory."""
        return cls(MemoryDatabase(namespace))

    @classmethod
    def broadcast(cls, name: str, namespace: str, *, migrate: bool = True) -> Self:
        """Opens the unsynced store that this user's processes share under `name`."""
        return cls(BroadcastDatabase(name, namespace, migrate=migrate))

    @property
    def client(self) -> sqlite3.Connection:
        """A new connection to the file, which the caller closes. For `memory://`, the store's only connection."""
        return self._database.client()

    def now(self) -> Micros:
        return time.time_ns() // 1000 if self.clock is None else self.clock()

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        if own := self.find_transaction():
            return self.enqueue_in(own, jobs)
        if enqueue.can_append(jobs) and self._database.write(partial(enqueue.append, jobs[0], self.now)):
            self._wake_subscriptions()
            return [to_enqueued((jobs[0].id, True))]
        return self._write_unchecked(lambda tx: enqueue.enqueue(tx, jobs))

    def exchange(
        self, owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], requests: Sequence[ClaimRequest]
    ) -> ExchangeReply:
        return self._write_unchecked(lambda tx: exchange.exchange(tx, owner, number, outcomes, requests))

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        return write_in(self._database, tx, self.now, lambda write: enqueue.enqueue(write, jobs))

    def apply_in(self, tx: UserTransaction, change: Change) -> list[Enqueued] | None:
        try:
            return write_in(self._database, tx, self.now, lambda write: changes.apply(write, change))
        except changes.StaleChange:
            return None

    def reader_in(self, tx: UserTransaction) -> Reader:
        return SqliteReader(self._database, cache(partial(lock, self._database, tx)))

    def settle_in(self, tx: UserTransaction, outcome: Outcome, progress: str | None = None) -> bool:
        return write_in(
            self._database, tx, self.now, lambda write: settle.settle_unless_overruled(write, outcome, progress)
        )

    def heartbeat(self, owner: LeaseOwner, progress: Sequence[Progress] = ()) -> list[HeldJob]:
        return self._write(lambda tx: exchange.heartbeat(tx, owner, progress))

    def apply(self, change: Change) -> list[Enqueued] | None:
        if own := self.find_transaction():
            return self.apply_in(own, change)
        try:
            return self._write(lambda tx: changes.apply(tx, change))
        except changes.StaleChange:
            return None

    def sweep(self, limit: int, *, recover: bool = True, prune: bool = True) -> SweepResult:
        more = prune and self._write(sweep.prune)
        return self._database.read(lambda sql: sweep.find_work(sql, self.now(), limit, recover=recover, more=more))

    def page(self, selection: Selection, before: int | None, limit: int, *, payloads: bool = True) -> list[StoredJob]:
        return self._database.read(lambda sql: reads.page(sql, selection, before, limit, payloads=payloads))

    def stats(self, span: Micros = 0, step: Micros = SECOND) -> Snapshot:
        return self._database.read(lambda sql: reads.stats(sql, self.now(), span, step))

    def workers(self) -> list[WorkerRecord]:
        return self._database.read(lambda sql: [WorkerRecord._make(row) for row in sql.run("workers", self.now())])

    def gates(self, names: Sequence[str] | None = None, limit: int = 100) -> list[Gate]:
        return self._database.read(lambda sql: reads.gates(sql, names, limit))

    def sample_ready(self, queue: str, task: str, limit: int, in_line: int) -> dict[str, int]:
        rows = self._database.read(lambda sql: sql.run("sample_ready", queue, task, limit, in_line))
        return {row[0]: row[1] for row in rows}

    def gate_use(self, gates: Sequence[tuple[str, Micros]]) -> list[GateUse]:
        return list(map(GateUse._make, self._database.read(lambda sql: sql.run("gate_use", to_json(list(gates))))))

    def space(self) -> Space:
        return disk.measure(Path(file)) if (file := self._database.file) else Space()

    def migrate(self, *, force: bool = False) -> None:
        self._database.migrate(force=force)

    def seal(self, seal: Seal | None) -> None:
        self._write_unchecked(lambda tx: portable.set_seal(tx, seal))

    def sealed(self) -> Seal | None:
        return self._database.read(lambda sql: access.seal_of(sql.value("seal")))

    def dump_jobs(self, after: int, limit: int) -> list[WholeJob]:
        return self._database.read(lambda sql: portable.dump_jobs(sql, self.now(), after, limit))

    def dump_records(self, after: tuple[str, str] | None, limit: int) -> list[Record]:
        return self._database.read(lambda sql: portable.dump_records(sql, after, limit))

    def dump_rates(self, after: str, limit: int) -> list[RateState]:
        return self._database.read(lambda sql: portable.dump_rates(sql, self.now(), after, limit))

    def restore(self, contents: Contents) -> None:
        self._write_unchecked(lambda tx: portable.restore(tx, contents))

    def listen(self) -> WorkSubscription:
        return CounterSubscription(self._database, self._subscriptions)

    def listen_for_ends(self) -> EndSubscription:
        return EndPoller(self._database)

    def close(self) -> None:
        self._database.close()

    def _join_found_transaction(self) -> Sql | None:
        own = self.find_transaction()
        return lock(self._database, own) if own else None

    def _write(self, work: Callable[[Transaction], T]) -> T:
        def checked(tx: Transaction) -> T:
            tx.check_access()
            return work(tx)

        return self._write_unchecked(checked)

    def _write_unchecked(self, work: Callable[[Transaction], T]) -> T:
        """Runs work that checks its own access. The hot paths do, in a statement that they need anyway."""

        def run(_: sqlite3.Connection, sql: Sql) -> tuple[T, bool]:
            # The time is read under the lock, so it follows the order of writes.
            tx = Transaction(sql, self.now(), self.description)
            result = work(tx)
            tx.finish()
            return result, tx.signal

        result, signalled = self._database.write(run)
        if signalled:
            self._wake_subscriptions()
        return result

    def _wake_subscriptions(self) -> None:
        if self._database.wake_socket:
            self._database.wake_socket.notify()
        for subscription in self._subscriptions.copy():
            subscription.wake()
