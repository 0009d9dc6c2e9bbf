"""The Store protocol on PostgreSQL. Each method is one call of a stored function."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from psycopg_pool import ConnectionPool

from treadle.model.errors import IncompatibleStore, InvalidOption
from treadle.stores.gauges import GateUse
from treadle.stores.postgres import migration, replies, schema
from treadle.stores.postgres import requests as to_sql
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.functions import StoredFunctions
from treadle.stores.postgres.listener import EndListener
from treadle.stores.postgres.pools import OwnPool, UserPool
from treadle.stores.postgres.reader import PostgresReader
from treadle.stores.postgres.server import Server
from treadle.stores.postgres.vacuum import Vacuum
from treadle.stores.protocol import EndSubscription, Reader, UserTransaction, WorkSubscription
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
    with_args,
)

_SCRIPT_PATIENCE = 60  # seconds that the printed script waits for its locks
_MAX_FOLDS = 50  # batches of moves that one read of the stats folds
_SEAL_PAUSE = 0.25  # seconds between tries at a seal, in which the writes that queued behind it go through


class _Resend:
    """Notes whether a call was sent again after a try that may have committed."""

    happened = False

    def note(self) -> None:
        self.happened = True


class PostgresStore:
    """A store in one PostgreSQL schema. `treadle.stores.protocol` says what each method does."""

    def __init__(self, server: Server, namespace: str, *, migrate: bool = True) -> None:
        if namespace.startswith("pg_"):
            raise InvalidOption("PostgreSQL keeps names that start with 'pg_' for itself. Choose another namespace.")
        self.description = server.description
        self.shared = server.shared
        self.clock: Callable[[], Micros] | None = None
        self._server = server
        self.namespace = namespace
        self.functions = StoredFunctions(server, namespace, self._clock_time, migrate=migrate)
        self._vacuum = Vacuum(server, namespace)
        self._unanswered: set[str] = set()  # the tokens of failed exchanges that may yet reach the server

    @classmethod
    def from_url(cls, url: str, namespace: str, *, migrate: bool = True) -> Self:
        """Makes a store with its own connections. It connects at first use."""
        return cls(Server(OwnPool(Address.parse(url, namespace))), namespace, migrate=migrate)

    @classmethod
    def from_pool(cls, pool: object, namespace: str, *, migrate: bool = True) -> Self:
        """Makes a store that borrows connections from the user's psycopg pool, and never closes that pool."""
        if not isinstance(pool, ConnectionPool):
            raise InvalidOption(
                f"A store takes a psycopg_pool.ConnectionPool or a URL, and this is {type(pool).__name__!r}. "
                "Async code can use either, and can pass an async connection as tx=."
            )
        return cls(Server(UserPool(pool), pool), namespace, migrate=migrate)

    @property
    def client(self) -> Any:
        return self._server.client

    def migration_sql(self, *, force: bool = False) -> str:
        """Returns what `migrate` runs, as a script for psql. It connects to nothing."""
        return migration.script(self.namespace, force=force, patience=_SCRIPT_PATIENCE)

    def migrate(self, *, force: bool = False) -> None:
        self.functions.prepare(install=True, force=force)

    def now(self) -> Micros:
        return self._call("now", None) if self.clock is None else self.clock()

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        resend = _Resend()
        values = to_sql.add_plain_args(jobs[0]) if len(jobs) == 1 else None
        if values and self.functions.add_plain(values, self._clock_time(), resend.note):
            return [Enqueued(jobs[0].id, True)]
        results = self.apply(Change(jobs=list(jobs))) or []
        # The id is random, so if it is found stored after a resend, the first try stored it.
        return [Enqueued(jobs[0].id, True)] if resend.happened else results

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        reply = self.functions.call_in(tx, "enqueue_in", {"job_groups": to_sql.job_groups(jobs)}, self._clock_time())
        return replies.enqueued(reply, jobs)

    def apply_in(self, tx: UserTransaction, change: Change) -> list[Enqueued] | None:
        reply = self.functions.call_in(tx, "change_in", to_sql.change(change), self._clock_time())
        return None if reply.get("refused") == ["stale"] else replies.enqueued(reply, change.jobs)

    def reader_in(self, tx: UserTransaction) -> Reader:
        return PostgresReader(lambda name, request: self.functions.call_in(tx, name, request, self._clock_time()))

    def exchange(
        self, owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], requests: Sequence[ClaimRequest]
    ) -> ExchangeReply:
        request = to_sql.exchange(owner, number, outcomes, requests)
        token = f"{owner.id}:{number}"

        def mark_resent() -> None:
            self._unanswered.add(token)
            request["resent"] = True

        if token in self._unanswered:
            mark_resent()
        reply = self.functions.call("exchange", request, self._clock_time(), mark_resent, caller=owner.id)
        self._unanswered.discard(token)
        now, batches, overruled, next_at, needs_followup = reply
        if batches is None:
            batches = self.functions.call("claims", (owner.id, token), None)
        claims = replies.claims(batches, token)
        if large := [claim.id for claim in claims if claim.args is None]:
            claims = with_args(
                claims, dict(zip(large, self.functions.call_for_column("args", large, None), strict=True))
            )
        self._vacuum.count(len(claims))
        return ExchangeReply(now, claims, {(id, held): state for id, held, state in overruled}, next_at, needs_followup)

    def pipelines(self) -> bool:
        return self._server.pipelines()

    def settle_in(self, tx: UserTransaction, outcome: Outcome, progress: str | None = None) -> bool:
        if progress is not None:
            self._write_last_progress(tx, Progress(outcome.id, outcome.token, progress))
        return bool(self.functions.call_in(tx, "settle_in", outcome, self._clock_time()))

    def _write_last_progress(self, tx: UserTransaction, progress: Progress) -> None:
        """Writes outside the transaction, whose lock on the progress would hold up the worker's heartbeats."""
        self.heartbeat(LeaseOwner(progress.token, 0), [progress])

    def heartbeat(self, owner: LeaseOwner, progress: Sequence[Progress] = ()) -> list[HeldJob]:
        request = {"owner": owner, "progress": list(progress)}
        reply = self.functions.call("heartbeat", request, self._clock_time(), urgent=owner.about is not None)
        return list(map(HeldJob._make, reply))

    def apply(self, change: Change) -> list[Enqueued] | None:
        request = to_sql.change(change)
        resend = _Resend()
        reply = self.functions.call("change", request, self._clock_time(), resend.note)
        if reply.get("refused") == ["stale"]:
            return None
        results = replies.enqueued(reply, change.jobs)
        if resend.happened and "receipt" not in request:  # any job that it found stored, its first try stored
            return [Enqueued(job.id, True) for job in change.jobs]
        return results

    def sweep(self, limit: int, *, recover: bool = True, prune: bool = True) -> SweepResult:
        return replies.sweep_result(self._call("sweep", {"limit": limit, "recover": recover, "prune": prune}))

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        return PostgresReader(self._call).get(ids, payloads=payloads)

    def page(self, selection: Selection, before: int | None, limit: int, *, payloads: bool = True) -> list[StoredJob]:
        request = {**selection._asdict(), "before": before, "limit": limit, "payloads": payloads}
        return replies.stored_jobs(self._call("page", request))

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        return PostgresReader(self._call).lookup(keys)

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        return PostgresReader(self._call).records(scope, prefix, after, limit)

    def scopes_with(self, scopes: Sequence[str], prefix: str) -> list[str]:
        return list(self._call("scopes_with", {"scopes": list(scopes), "prefix": prefix}))

    def stats(self, span: Micros = 0, step: Micros = SECOND) -> Snapshot:
        *reply, has_many_moves = self._call("stats", {"span": span, "step": step})
        # Enqueues in users' transactions cannot fold their moves, so with no worker up each read would be slower.
        for _ in range(_MAX_FOLDS if has_many_moves else 0):
            if not self._call("fold_for_reader", None):
                break
        return replies.snapshot(reply)

    def workers(self) -> list[WorkerRecord]:
        return list(map(WorkerRecord._make, self._call("workers", None)))

    def gates(self, names: Sequence[str] | None = None, limit: int = 100) -> list[Gate]:
        request = {"names": None if names is None else list(names), "limit": limit}
        return list(map(Gate._make, self._call("gates", request)))

    def sample_ready(self, queue: str, task: str, limit: int, in_line: int) -> dict[str, int]:
        return dict(self._call("sample_ready", {"queue": queue, "task": task, "limit": limit, "in_line": in_line}))

    def gate_use(self, gates: Sequence[tuple[str, Micros]]) -> list[GateUse]:
        return list(map(GateUse._make, self._call("gate_use", list(gates))))

    def seal(self, seal: Seal | None) -> None:
        while not self._call("seal", seal):
            time.sleep(_SEAL_PAUSE)

    def sealed(self) -> Seal | None:
        found = self._call("sealed", None)
        return Seal._make(found) if found else None

    def dump_jobs(self, after: int, limit: int) -> list[WholeJob]:
        return replies.whole_jobs(self._call("dump_jobs", {"after": after, "limit": limit}))

    def dump_records(self, after: tuple[str, str] | None, limit: int) -> list[Record]:
        return list(map(Record._make, self._call("dump_records", {"after": after, "limit": limit})))

    def dump_rates(self, after: str, limit: int) -> list[RateState]:
        rates = self._call("dump_rates", {"after": after, "limit": limit})
        return [RateState._make((*fields, tuple(costs))) for *fields, costs in rates]

    def restore(self, contents: Contents) -> None:
        self._call("restore", to_sql.contents(contents))

    def listen(self) -> WorkSubscription:
        return self._server.listen(schema.channel(self.namespace))

    def listen_for_ends(self) -> EndSubscription:
        return EndListener(self._server.listen(schema.ends_channel(self.namespace)), self._mark)

    def _mark(self, ids: Sequence[str], seconds: float) -> None:
        if not self._call("mark", {"ids": list(ids), "lasts": round(seconds * SECOND)}):
            raise IncompatibleStore(f"The sessions of {self.description} are read-only, so no job can be marked.")

    def keep_no_connection(self) -> None:
        self._server.keep_no_connection()

    def close(self) -> None:
        self._server.close()

    def _call(self, name: str, request: object) -> Any:
        return self.functions.call(name, request, self._clock_time())

    def _clock_time(self) -> Micros | None:
        """The time by `clock`, or None if the server's own clock is in use."""
        return None if self.clock is None else self.clock()
