"""Choosing the jobs that start."""

import json
from collections import defaultdict
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, NamedTuple

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.costs import CostCheck
from treadle.stores.sqlite.gates import EXPIRED, gate_names
from treadle.stores.sqlite.limits import FairKey, LaneRow, Limits
from treadle.stores.sqlite.statements import IN_FAIR_LINE
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import NEEDS_KEYS, Claim, ClaimRequest, JobTemplate, LimitRule, Micros, to_claim

MAX_PARKED = 2000  # jobs that one exchange may park or give a new rank, which bounds how long it holds the write lock
READ_BATCH = 1000  # candidates in one read
_SPARE_LANES = 8  # lanes of other tasks that are worth reading, to save a look-up by task
_UNCONSTRAINED = JobTemplate("")  # always plain, unless the tests have switched the fast paths off

Candidate = list[Any]  # a ready job, as `candidate` in exchange.sql lists it; candidates sort in claim order

_seq_of, _constraints_of = itemgetter(2), itemgetter(-1)


class JobConstraints(NamedTuple):
    """The stored columns of a job that may keep it from starting, or add work to its start."""

    expires_at: Micros | None = None
    woken_from: str | None = None
    dedupe: str | None = None
    keys: str | None = None
    ordered_gates: str | None = None
    line: str | None = None
    fair_line: str | None = None


class Parking(NamedTuple):
    """Where a claim parks a job, and what the job keeps there."""

    gate: str
    woken_from: str | None = None
    in_line: bool = False
    in_fair_line: bool = False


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
        self._parks: defaultdict[Parking, list[int]] = defaultdict(list)
        self._waits: defaultdict[int, list[Micros]] = defaultdict(list)  # of the jobs started, by lane
        self._woken: list[Candidate] = []  # unparked just now
        self._passed: set[int] = set()  # lanes that an unkeyed gate has refused, which wait for `park_passed_lanes`
        self._may_pass = True
        self._unfilled: list[tuple[list[list[int]], int]] = []  # a request's lanes by queue, and what it still lacks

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
        if len(self.claims) < goal:
            self._unfilled.append((list(lanes.values()), goal - len(self.claims)))
        return len(self.claims) >= goal

    def park_passed_lanes(self) -> None:
        """Goes back to the lanes that unfilled requests passed over, and parks their jobs within the bound on work."""
        passed, self._passed, self._may_pass = self._passed, set(), False
        for queues, lacking in self._unfilled if passed else ():
            goal = len(self.claims) + lacking
            for lanes in queues:
                if not self.stopped and not passed.isdisjoint(lanes):
                    self._take([lane for lane in lanes if lane in passed], goal - len(self.claims))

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
            if self._passed and not (lanes := [lane for lane in lanes if lane not in self._passed]):
                break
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
            priority, rank, seq, lane, *_, constraints = row = heappop(heap)
            if lane in self._passed:
                continue
            job = JobConstraints(*constraints or ())
            if is_started := self._start_or_park(priority, rank, seq, LaneRow(*self._lanes[lane]), job):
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
        for _, _, seq, lane, id, args, spec, attempt, errors, enqueued_at, run_at, _ in started:
            if args is None:
                args = self._tx.sql.value("large_args", seq)
            _, queue, task = lanes[lane]
            add(to_claim((id, token, task, queue, args, spec, attempt, errors, enqueued_at, run_at)))
            since = run_at if run_at > enqueued_at else enqueued_at  # max() is slow for this loop
            waits[lane].append(now - since if since < now else 0)

    def _start_or_park(self, priority: int, rank: int, seq: int, lane: LaneRow, job: JobConstraints) -> bool:
        """Starts the job and returns True, or parks it on a shut gate, or corrects its rank. Then each line that it has
        left wakes its next job, and so does each gate that woke this job and is still open.
        """
        gates = self._limits.gates(lane, job.keys) if self._limited else {}
        fair = self._limits.fair_key(lane, job.keys) if self._limited else None
        if fair and rank < self._tx.ranks.of(lane.id, fair.gate):
            self._correct_rank(priority, seq, lane, job, fair)
            self._wake_gates(lane, job, gates or {}, None)
            return False
        shut = self._shut_gate(seq, job, lane, gates)
        gates = gates or {}
        if costs := self._limits.costs(lane, job.keys):
            shut = CostCheck(self._tx, seq, lane.queue).shut_gate(gates, costs, shut)
        in_line = in_fair_line = False
        if shut is None:
            self._start(seq, job, gates, costs)
            if fair:
                weight = self._tx.gates.overrides.max_of(*fair)
                self._tx.ranks.count_start(fair.rule["name"], fair.gate, weight)
        elif shut not in gates or gates[shut].get("kind") == "ordered":  # what holds this job need not hold the next
            self._park(seq, Parking(shut))
        elif not gates[shut]["keyed"]:
            # This gate, say a rate, stops the whole lane. If a concurrency gate woke the job, the job remembers that,
            # and wakes the next one there only when it starts. Waking it now would move the whole backlog from one
            # gate to the other, and back, each time that they opened in turn.
            woken_from = "\n".join({gate: None for gate in gate_names(job.woken_from) if gate != shut}) or None
            self._park(seq, Parking(shut, woken_from, in_line=True, in_fair_line=True))
            if self._may_pass:
                self._passed.add(lane.id)
            return False
        else:
            in_line = True
            in_fair_line = bool(fair and job.fair_line == fair.gate and gates[shut]["per"] == fair.rule["per"])
            self._park(seq, Parking(shut, None, in_line, in_fair_line))
        if job.line and not in_line:
            self._woken += self._tx.lines.wake_next(job.line, lane.id, priority, seq, fair.gate if fair else None)
        if job.fair_line and not in_fair_line:
            self._add_woken(self._tx.lines.wake_next_fair(job.fair_line, lane.id, priority, seq))
        if job.woken_from:
            self._wake_gates(lane, job, gates, shut)
        return shut is None

    def _correct_rank(self, priority: int, seq: int, lane: LaneRow, job: JobConstraints, fair: FairKey) -> None:
        """Gives the job its key's rank. It then leads its fair line, or is parked there behind an earlier job."""
        self._write()  # so that no job which has left the fair line counts as earlier
        self.parked += 1
        if job.fair_line and job.fair_line != fair.gate:
            self._add_woken(self._tx.lines.wake_next_fair(job.fair_line, lane.id, priority, seq))
        is_behind = self._tx.sql.value("has_earlier_in_fair_line", fair.gate, lane.id, priority, seq)
        rank = self._tx.ranks.of(lane.id, fair.gate)
        candidate = self._tx.sql.value("rerank", rank, fair.gate, IN_FAIR_LINE if is_behind else None, seq)
        if not is_behind:
            self._add_woken(json.loads(candidate))

    def _add_woken(self, woken: Candidate | None) -> None:
        if woken:
            self._woken.append(woken)

    def _wake_gates(self, lane: LaneRow, job: JobConstraints, gates: dict[str, LimitRule], shut: str | None) -> None:
        for gate in gate_names(job.woken_from):
            if gate == shut or (gate in gates and self._limits.is_shut(lane, gate, gates[gate])):
                continue
            self._add_woken(self._tx.gates.wake_first_parked(gate, lane.id))

    def _shut_gate(
        self, seq: int, job: JobConstraints, lane: LaneRow, gates: dict[str, LimitRule] | None
    ) -> str | None:
        if job.expires_at is not None and job.expires_at <= self._tx.now:
            return EXPIRED
        pausable = self._limits.ordered_rules(lane, job.keys, job.ordered_gates) if self._limited else {}
        if gates is None or pausable is None:
            return NEEDS_KEYS
        if job.ordered_gates and (ordered := self._limits.ordered_gate_ahead(seq, job.ordered_gates)):
            return ordered
        for gate, rule in pausable.items():
            if self._limits.is_shut(lane, gate, rule):
                return gate
        for gate, rule in gates.items():
            if self._limits.is_shut(lane, gate, rule):
                return gate
        return None

    def _start(self, seq: int, job: JobConstraints, gates: dict[str, LimitRule], costs: dict[str, int]) -> None:
        for gate, rule in gates.items():
            self._tx.gates.take(gate, rule, costs.get(gate, 1))
        if job.dedupe is not None:
            self._tx.sql.run("free_key_at_start", job.dedupe, seq)
        permits = "\n".join(gate for gate, rule in gates.items() if rule["period"] is None and "kind" not in rule)
        self._starts[permits or None].append(seq)

    def _park(self, seq: int, parking: Parking) -> None:
        self.parked += 1
        self._parks[parking].append(seq)
        if parking.gate not in (EXPIRED, NEEDS_KEYS):
            self._tx.gates[parking.gate].parked += 1

    def _write(self) -> None:
        """Writes the starts and parks that have been decided."""
        for permits, seqs in self._starts.items():
            self._tx.sql.run("start", self._owner, self._token, self._tx.now, permits, to_json(seqs))
        for parking, seqs in self._parks.items():
            if parking.gate == NEEDS_KEYS:
                self._tx.sql.run("park_for_keys", self._tx.now, to_json(seqs))
                self.found_missing_keys = True
            else:
                self._tx.sql.run("park", *parking, to_json(seqs))
        for lane, waits in self._waits.items():
            delta = self._tx.lane_deltas[lane]
            delta["ready"] -= len(waits)
            delta["running"] += len(waits)
            delta["starts"] += len(waits)
            delta["wait_time"] += sum(waits)
        self._waits.clear()
        self._starts.clear()
        self._parks.clear()
