"""The Store protocol on Redis. Each method runs the script of its name in `lua/calls`.

A call writes unless its script's first line has the flag `no-writes`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from treadle.model.errors import StoreSealed, StoreUnavailable
from treadle.stores.encoding import to_json
from treadle.stores.formats import not_migrated
from treadle.stores.gauges import GateUse, Space
from treadle.stores.protocol import EndSubscription, WorkSubscription
from treadle.stores.redis import memory, wire
from treadle.stores.redis.addresses import read_client, read_url
from treadle.stores.redis.batch_size import check_size
from treadle.stores.redis.client import ScriptClient
from treadle.stores.redis.constants import ARGS_KEY, SEALED, STATE_NUMBERS, WRONG_FORMAT
from treadle.stores.redis.dump import JobDump
from treadle.stores.redis.migrations import MIGRATIONS
from treadle.stores.redis.refusals import ServerFull, being_migrated, older_format, read_seal, remedy_for_full_server
from treadle.stores.redis.subscription import ChannelSubscription, EndChannel
from treadle.stores.redis.topology import Topology
from treadle.stores.types import (
    SECOND,
    STATES,
    Change,
    ClaimRequest,
    Contents,
    Enqueued,
    ExchangeReply,
    Gate,
    HeldJob,
    Lane,
    LeaseOwner,
    MetricBucket,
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


class RedisStore:
    """A store in Redis or Valkey. `treadle.stores.protocol.Store` says what each method does.

    It is also a MigratingStore, a PipeliningStore, a PortableStore and a SelfCreatingStore. A namespace needs no
    set-up, so `migrate=False` only keeps it from beginning to upgrade an older format.
    """

    def __init__(self, topology: Topology, namespace: str, client: object = None, *, migrate: bool = True) -> None:
        self.description = topology.description
        self.shared = True
        self.clock: Callable[[], Micros] | None = None
        self._topology = topology
        self._scripts = ScriptClient(topology, namespace)
        self.namespace = namespace
        self._where = f"Namespace {namespace!r} in Redis at {self.description}"
        self._migrate = migrate
        self._job_dump = JobDump(self._call)
        self._users_client = client
        self._own_client: Any = None
        self._server_is_slower = False  # than a worker, at the jobs of the latest exchange

    @classmethod
    def from_url(cls, url: str, namespace: str, *, migrate: bool = True) -> Self:
        """Makes a store for a `redis://` URL, or one of its variants. It connects at first use."""
        return cls(read_url(url), namespace, migrate=migrate)

    @classmethod
    def from_client(cls, client: object, namespace: str, *, migrate: bool = True) -> Self:
        """Makes a store for the server of a redis-py client.

        The store opens connections of its own, since the client's timeouts and retries could outlast a call's deadline.
        """
        return cls(read_client(client), namespace, client, migrate=migrate)

    @property
    def client(self) -> Any:
        """The redis-py client that the store was given, or else one for its URL. The store itself does not use it."""
        if self._users_client is not None:
            return self._users_client
        if self._own_client is None:
            self._own_client = self._topology.client()
        return self._own_client

    def now(self) -> Micros:
        return int(self._call("now")) if self.clock is None else self.clock()

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        if not jobs:
            return []
        check_size(jobs)
        origin = wire.new_origin()
        plain = wire.plain_jobs(jobs, origin)
        reply = self._run("append", *plain) if plain else None
        if reply is None:  # `append` does not suit these jobs, or found that one of their ids is stored
            reply = self._run("enqueue", *wire.new_jobs(jobs, origin))
        return wire.enqueued(jobs, reply)

    def exchange(
        self, owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], requests: Sequence[ClaimRequest]
    ) -> ExchangeReply:
        token = f"{owner.id}:{number}"
        now, ids, args, groups, overruled, next_at, needs_followup, was_costly = self._call(
            "exchange",
            *[wire.name_set(request.tasks) for request in requests],
            owner=owner.id,
            lease=owner.lease,
            number=number,
            token=token,
            origin=wire.new_origin(),
            outcomes=wire.outcome_columns(outcomes),
            claim_requests=list(map(wire.claim_request, requests)),
            **({"declared": owner.declared} if owner.declared else {}),
        )
        self._server_is_slower = bool(was_costly)
        claims = wire.claims(ids, args, groups, token)
        if None in args:
            large = [claim.id for claim in claims if claim.args is None]
            claims = with_args(claims, self._read_large_args(large))
        return ExchangeReply(now, claims, wire.overruled(overruled), next_at, bool(needs_followup))

    def pipelines(self) -> bool:
        # The threads cost the worker more than they save, unless the server is the slower of the two.
        return self._server_is_slower

    def heartbeat(self, owner: LeaseOwner, progress: Sequence[Progress] = ()) -> list[HeldJob]:
        reports = [report._asdict() for report in progress]
        rows = self._call("heartbeat", owner=owner.id, lease=owner.lease, about=owner.about, progress=reports)
        return list(map(HeldJob._make, rows))

    def apply(self, change: Change) -> list[Enqueued] | None:
        reply = self._run("apply", *wire.change(change, wire.new_origin()))
        return None if reply == ["stale"] else wire.enqueued(change.jobs, reply)

    def sweep(self, limit: int, *, recover: bool = True, prune: bool = True) -> SweepResult:
        now, *kinds, more = self._call("sweep", limit=limit, recover=recover, prune=prune)
        needs_followup, expired, lost = (list(map(wire.stored_job, rows)) for rows in kinds)
        return SweepResult(now, needs_followup, expired, lost, bool(more))

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        rows = self._call("get", ids=list(ids), payloads=payloads)
        return {job.id: job for job in map(wire.stored_job, rows)}

    def page(self, selection: Selection, before: int | None, limit: int, *, payloads: bool = True) -> list[StoredJob]:
        task, queue, states = selection
        numbers = list({STATE_NUMBERS[state] for state in (STATES if states is None else states)})
        rows = self._call("page", task=task, queue=queue, states=numbers, before=before, limit=limit, payloads=payloads)
        return list(map(wire.stored_job, rows))

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        return list(self._call("lookup", keys=list(keys)))

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        first = "[" + prefix if prefix > after else "(" + after
        return dict(zip(*self._call("records", scope=scope, prefix=prefix, first=first, limit=limit), strict=True))

    def scopes_with(self, scopes: Sequence[str], prefix: str) -> list[str]:
        return list(self._call("scopes_with", scopes=list(scopes), prefix=prefix))

    def stats(self, span: Micros = 0, step: Micros = SECOND) -> Snapshot:
        now, lane_rows, bucket_rows, needs_followup = self._call(
            "stats", span=span, step_seconds=max(step // SECOND, 1)
        )
        lanes = [
            Lane(queue, task, dict(zip(STATES, counts, strict=True)), wire.totals(totals), ready_since)
            for queue, task, counts, totals, ready_since in sorted(lane_rows)
        ]
        buckets = [MetricBucket(queue, at, wire.totals(totals)) for at, queue, totals in sorted(bucket_rows)]
        return Snapshot(now, lanes, buckets, bool(needs_followup))

    def workers(self) -> list[WorkerRecord]:
        return sorted(map(WorkerRecord._make, self._call("workers")))

    def gates(self, names: Sequence[str] | None = None, limit: int = 100) -> list[Gate]:
        return list(map(Gate._make, self._call("gates", names=None if names is None else list(names), limit=limit)))

    def sample_ready(self, queue: str, task: str, limit: int, in_line: int) -> dict[str, int]:
        return dict(self._call("sample_ready", queue=queue, task=task, limit=limit))

    def gate_use(self, gates: Sequence[tuple[str, Micros]]) -> list[GateUse]:
        rows = self._call("gate_use", gates=list(gates))
        return [GateUse(held, spent, float(drawn), *rest) for held, spent, drawn, *rest in rows]

    def space(self) -> Space:
        return memory.measure(self._scripts)

    def listen(self) -> WorkSubscription:
        return ChannelSubscription(self._scripts)

    def listen_for_ends(self) -> EndSubscription:
        return EndChannel(self._scripts, lambda ids, seconds: self._call("mark", ids=list(ids), seconds=seconds))

    def migrate(self, *, force: bool = False) -> None:
        while refusal := self._send("create", "{}"):
            self._upgrade(refusal, may_migrate=True, force=force)

    def exists(self) -> bool:
        return bool(self._call("exists"))

    def seal(self, seal: Seal | None) -> None:
        self._call("seal", seal=seal and to_json(seal), stops=seal and seal.stops)

    def sealed(self) -> Seal | None:
        [text] = self._call("sealed")
        return read_seal(text) if text else None

    def dump_jobs(self, after: int, limit: int) -> list[WholeJob]:
        return self._job_dump.page(after, limit)

    def dump_records(self, after: tuple[str, str] | None, limit: int) -> list[Record]:
        return list(map(Record._make, self._call("dump_records", after=after, limit=limit)))

    def dump_rates(self, after: str, limit: int) -> list[RateState]:
        while True:
            after, rates = self._call("dump_rates", after=after, limit=limit)
            if rates or after is None:
                return list(map(wire.rate_state, rates))

    def restore(self, contents: Contents) -> None:
        self._run("restore", wire.contents(contents))
        self._job_dump.forget()

    def close(self) -> None:
        self._scripts.close()
        client, self._own_client = self._own_client, None
        if client is not None:
            client.close()

    def _read_large_args(self, ids: list[str]) -> dict[str, str | None]:
        """Reads the arguments that an exchange left out. One that a patch has since made small is in its job."""
        found = dict(zip(ids, self._scripts.read_fields(ARGS_KEY, ids), strict=True))
        if changed := [id for id, args in found.items() if args is None]:
            found |= {id: job.args for id, job in self.get(changed).items()}
        return found

    def _call(self, script: str, *texts: str, **request: object) -> Any:
        """Runs a script with the keywords as its JSON request, and `texts` after that in ARGV."""
        return self._run(script, to_json(request), *texts)

    def _run(self, script: str, *texts: str) -> Any:
        """Runs a script, after any migration that the namespace needs. Only a refusal is a reply that is text."""
        try:
            while isinstance(reply := self._send(script, *texts), str):
                if reply.startswith(SEALED):
                    raise StoreSealed.of(self._where, read_seal(reply.removeprefix(SEALED)).reason)
                self._upgrade(reply, may_migrate=self._migrate)
        except ServerFull as error:
            full = str(error)
        else:
            return reply
        raise StoreUnavailable(f"{full} {remedy_for_full_server(self.stats().lanes, self.namespace)}")

    def _upgrade(self, refusal: str, *, may_migrate: bool, force: bool = False) -> None:
        """Runs the next migration of a namespace whose format a script refused, or raises why it cannot."""
        stored = older_format(refusal.removeprefix(WRONG_FORMAT), self._where)
        if not (may_migrate or stored.is_unfinished):  # no release can use half a migration, so any process may end it
            raise not_migrated(stored.number, self._where)
        if not (migration := MIGRATIONS.get(stored.number if stored.is_unfinished else stored.number + 1)):
            raise being_migrated(stored, self._where)
        migration(lambda script, **request: self._send(script, to_json(request)), self._where, force=force)

    def _send(self, script: str, *texts: str) -> Any:
        return self._scripts.run(script, "" if self.clock is None else str(self.clock()), *texts)
