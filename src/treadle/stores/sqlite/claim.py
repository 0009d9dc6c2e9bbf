"""Choosing the jobs that start."""

from collections import defaultdict
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, NamedTuple

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.gates import EXPIRED, gate_names
from treadle.stores.sqlite.limits import LaneRow, Limits
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import NEEDS_KEYS, Claim, ClaimRequest, JobTemplate, LimitRule, Micros, to_claim

MAX_PARKED = 2000  # jobs that one exchange may park, which bounds how long it holds the write lock
READ_BATCH = 1000  # candidates in one read
_SPARE_LANES = 8  # lanes of other tasks that are worth reading, to save a look-up by task
_UNCONSTRAINED = JobTemplate("")  # always plain, unless the tests have switched the fast paths off

Candidate = list[Any]  # a ready job, as `candidate` in exchange.sql lists it; candidates sort in claim order

_seq_of, _constraints_of = itemgetter(1), itemgetter(-1)


class JobConstraints(NamedTuple):
    """The stored columns of a job that may keep it from starting, or add work to its start."""

    expires_at: Micros | None = None
    woken_from: str | None = None
    dedupe: str | None = None
    keys: str | None = None
    ordered_gates: str | None = None


class Claimer:
    """Chooses and starts the jobs that one exchange claims."""

    def __init__(self, tx: Transaction, owner: str, token: str, *, limited: bool) -> None:
        self.claims: list[Claim] = []
        self.parked = 0
        self.stopped = False  # whether it has parked MAX_PARKED jobs
        self.found_missing_keys = False  # whether it has parked a job on NEEDS_KEYS
        self._tx = tx
        self._owner = owner
        self._token = token
        self._limited = limited  # whether there is any LIMITS record
        self._limits = Limits(tx)
        self._lanes: dict[int, tuple[int, str, str]] = {}  # each as the fields of `LaneRow`
        # Decisions that are yet to be written, grouped so that each group is one statement.
        self._starts: defaultdict[str | None, list[int]] = defaultdict(list)  # by permits
        self._parks: defaultdict[tuple[str, str | None], list[int]] = defaultdict(list)  # by gate and woken_from
        self._waits: defaultdict[int, list[Micros]] = defaultdict(list)  # of the jobs started, by lane
        self._woken: list[Candidate] = []  # unparked just now

    def fill_request(self, request: ClaimRequest) -> bool:
        """Claims jobs for the request, shared evenly among its queues. False if there were too few."""
        lanes = self._lanes_by_queue(request)
        queues = sorted(lanes)
        first = request.turn % len(queues) if queues else 0
        queues = queues[first:] + queues[:first]
        goal = len(self.claims) + request.limit
        while queues and len(self.claims) < goal:
            share, extra = divmod(goal - len(self.claims), len(queues))
            exhausted = {queue for at, queue in enumerate(queues) if not self._take(lanes[queue], share + (at < extra))}
            queues = [queue for queue in queues[extra:] + queues[:extra] if queue not in exhausted]
        return len(self.claims) >= goal

    def _lanes_by_queue(self, request: ClaimRequest) -> dict[str, list[int]]:
        """Finds the lanes with ready jobs for the request. It reads all lanes that have ready jobs, unless those far
        outnumber the request's tasks: then it looks lanes up by task.
        """
        most = len(request.tasks) + _SPARE_LANES
        ready = self._tx.sql.json("ready_lanes", most)
        tasks, queues = set(request.tasks if ready else ()), None if request.queues is None else set(request.queues)
        if len(ready) == most:
            ready = self._tx.sql.json("ready_lanes_of", to_json(list(tasks)))
        lanes = defaultdict(list)
        for id, queue, task, paused in ready:
            if task in tasks and not paused and (queues is None or queue in queues):
                lanes[queue].append(id)
                self._lanes[id] = id, queue, task
        return lanes

    def _take(self, lanes: list[int], count: int) -> bool:
        """Claims `count` jobs from the lanes of one queue. False if it came short."""
        goal = len(self.claims) + count
        size = min(count, READ_BATCH)
        while len(self.claims) < goal:
            window = sorted(self._tx.sql.json("candidates", to_json(lanes), size))
            is_all = len(window) < size
            if not self._start_if_plain(window[: goal - len(self.claims)]):
                self._start_or_park_each(window, goal, None if is_all else window[-1])
            self._write()
            if is_all or self.stopped:
                break
            size = min(size * 4, READ_BATCH)  # jobs are parking, so read further ahead
        return len(self.claims) == goal

    def _start_if_plain(self, window: list[Candidate]) -> bool:
        """The fast path: starts all the candidates if none has a limit or a constraint, and says whether it did."""
        if self._limited or any(map(_constraints_of, window)) or not _UNCONSTRAINED.is_plain:
            return False
        self._starts[None] += map(_seq_of, window)
        self._add_claims(window)
        return True

    def _start_or_park_each(self, heap: list[Candidate], goal: int, last_read: Candidate | None) -> None:
        """The general path: starts or parks candidates in order, until there are `goal` claims. A job woken meanwhile
        joins them, unless it sorts after `last_read`, since unread jobs may then come before it.
        """
        started: list[Candidate] = []
        while heap and len(self.claims) + len(started) < goal:
            _, seq, lane, *_, constraints = row = heappop(heap)
            if is_started := self._start_or_park(seq, LaneRow(*self._lanes[lane]), JobConstraints(*constraints or ())):
                started.append(row)
            while self._woken:
                woken = self._woken.pop()
                if last_read is None or woken < last_read:
                    heappush(heap, woken)
            if not is_started and self.parked >= MAX_PARKED:
                self.stopped = True
                break
        self._add_claims(started)

    def _add_claims(self, started: list[Candidate]) -> None:
        add, lanes, waits, token, now = self.claims.append, self._lanes, self._waits, self._token, self._tx.now
        for _, seq, lane, id, args, spec, attempt, errors, enqueued_at, run_at, _ in started:
            if args is None:
                args = self._tx.sql.value("large_args", seq)
            _, queue, task = lanes[lane]
            add(to_claim((id, token, task, queue, args, spec, attempt, errors, enqueued_at, run_at)))
            since = run_at if run_at > enqueued_at else enqueued_at  # max() is slow for this loop
            waits[lane].append(now - since if since < now else 0)

    def _start_or_park(self, seq: int, lane: LaneRow, job: JobConstraints) -> bool:
        """Starts the job and returns True, or parks it on a shut gate. Then each gate that woke this job, and is still
        open, wakes the next of the lane.
        """
        gates = self._limits.gates(lane, job.keys) if self._limited else {}
        shut = self._shut_gate(seq, job, lane, gates)
        gates = gates or {}
        woken_from = gate_names(job.woken_from)
        if shut is None:
            self._start(seq, job, gates)
        elif shut in gates and not gates[shut]["keyed"]:
            # This gate, say a rate, stops the whole lane. If a concurrency gate woke the job, the job remembers that,
            # and wakes the next one there only when it starts. Waking it now would move the whole backlog from one
            # gate to the other, and back, each time that they opened in turn.
            self._park(seq, shut, "\n".join({gate: None for gate in woken_from if gate != shut}) or None)
            return False
        else:
            self._park(seq, shut, None)
        for gate in woken_from:
            if gate == shut or (gate in gates and self._limits.is_shut(lane, gate, gates[gate])):
                continue
            if woken := self._tx.gates.wake_first_parked(gate, lane.id):
                self._woken.append(woken)
        return shut is None

    def _shut_gate(
        self, seq: int, job: JobConstraints, lane: LaneRow, gates: dict[str, LimitRule] | None
    ) -> str | None:
        if job.expires_at is not None and job.expires_at <= self._tx.now:
            return EXPIRED
        if gates is None:
            return NEEDS_KEYS
        if job.ordered_gates and (ordered := self._limits.ordered_gate_ahead(seq, job.ordered_gates)):
            return ordered
        for gate, rule in gates.items():
            if self._limits.is_shut(lane, gate, rule):
                return gate
        return None

    def _start(self, seq: int, job: JobConstraints, gates: dict[str, LimitRule]) -> None:
        for gate, rule in gates.items():
            self._tx.gates.take(gate, rule)
        if job.dedupe is not None:
            self._tx.sql.run("free_key_at_start", job.dedupe, seq)
        permits = "\n".join(gate for gate, rule in gates.items() if rule["period"] is None and "kind" not in rule)
        self._starts[permits or None].append(seq)

    def _park(self, seq: int, gate: str, woken_from: str | None) -> None:
        self.parked += 1
        self._parks[gate, woken_from].append(seq)
        if gate not in (EXPIRED, NEEDS_KEYS):
            self._tx.gates[gate].parked += 1

    def _write(self) -> None:
        """Writes the starts and parks that have been decided."""
        for permits, seqs in self._starts.items():
            self._tx.sql.run("start", self._owner, self._token, self._tx.now, permits, to_json(seqs))
        for (gate, woken_from), seqs in self._parks.items():
            if gate == NEEDS_KEYS:
                self._tx.sql.run("park_for_keys", self._tx.now, to_json(seqs))
                self.found_missing_keys = True
            else:
                self._tx.sql.run("park", gate, woken_from, to_json(seqs))
        for lane, waits in self._waits.items():
            delta = self._tx.lane_deltas[lane]
            delta["ready"] -= len(waits)
            delta["running"] += len(waits)
            delta["starts"] += len(waits)
            delta["wait_time"] += sum(waits)
        self._waits.clear()
        self._starts.clear()
        self._parks.clear()
