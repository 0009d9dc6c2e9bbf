"""Choosing the jobs that start."""

import json
from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush
from operator import itemgetter
from typing import NamedTuple

from treadle.model.constants import DEFAULT_ATTEMPTS
from treadle.stores.encoding import to_json
from treadle.stores.sqlite.candidates import NO_CONSTRAINTS, Candidate, JobConstraints, to_constraints
from treadle.stores.sqlite.costs import CostCheck, costs_of
from treadle.stores.sqlite.counts import HEAD, STARTS, WAIT_TIME
from treadle.stores.sqlite.gates import EXPIRED, gate_names
from treadle.stores.sqlite.limits import Limits
from treadle.stores.sqlite.line_wakes import LineWakes
from treadle.stores.sqlite.ready_lanes import ReadyLanes
from treadle.stores.sqlite.rules import FairKey, JobRules
from treadle.stores.sqlite.statements import HOLDER_END, IN_FAIR_LINE
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import NEEDS_KEYS, Claim, ClaimRequest, JobTemplate, LimitRule, to_claim

MAX_PARKED = 2000  # jobs that one exchange may park or give a new rank, which bounds how long it holds the write lock
READ_BATCH = 1000  # candidates in one read
_UNCONSTRAINED = JobTemplate("")  # always plain, unless the tests have switched the fast paths off

_seq_of, _lane_of, _is_direct, _constraints_of = map(itemgetter, (2, 3, -2, -1))


class Parking(NamedTuple):
    """Where a claim parks a job, and what the job keeps there."""

    seq: int
    gate: str
    woken_from: str | None = None
    in_line: int = 0  # these two are flags; the driver binds an int faster than a bool
    in_fair_line: int = 0


class Claimer:
    """Chooses and starts the jobs that one exchange claims."""

    def __init__(self, tx: Transaction, owner: str, token: str, *, limited: bool, paused: bool) -> None:
        self.claims: list[Claim] = []
        self.parked = 0
        self.stopped = False  # whether it has parked MAX_PARKED jobs, or met one that is unfit to wait
        self.found_missing_keys = False  # whether it has parked a job on NEEDS_KEYS
        self._tx = tx
        self._starting = owner, owner[-HOLDER_END:], token, tx.now  # the parameters of `starting` in exchange.sql
        self._token = token
        self._lanes = ReadyLanes(tx, paused=paused)
        self._limits = Limits(tx, self._lanes.names, limited=limited)
        self._woken: list[Candidate] = []  # unparked just now
        # Decisions that are yet to be written.
        self._wakes = LineWakes(tx.sql, tx.ranks, self._woken)
        self._starts: dict[int, str | None] = {}  # the permits of each, by seq
        self._deduped: list[int] = []  # those of the starts that took a dedupe key
        self._parks: list[Parking] = []
        self._parks_in_place: list[tuple[int, str]] = []  # the seq and gate of each job that stays in its lines
        self._passed: set[int] = set()  # lanes that an unkeyed gate has refused, which wait for `park_passed_lanes`
        self._may_pass = True
        self._unfilled: list[tuple[list[list[int]], int]] = []  # a request's lanes by queue, and what it still lacks

    def fill_request(self, request: ClaimRequest) -> bool:
        """Claims jobs for the request, shared evenly among its queues. False if there were too few."""
        lanes = self._lanes.by_queue(request)
        queues = sorted(lanes)
        first = request.turn % len(queues) if queues else 0
        queues = queues[first:] + queues[:first]
        goal = len(self.claims) + request.limit
        take = partial(self._take_ahead, request.unfit_tasks) if request.ahead else self._take
        while queues and len(self.claims) < goal:
            share, extra = divmod(goal - len(self.claims), len(queues))
            exhausted = {queue for at, queue in enumerate(queues) if not take(lanes[queue], share + (at < extra))}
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

    def _take(self, lanes: list[int], count: int) -> bool:
        """Claims `count` jobs from the lanes of one queue. False if it came short."""
        goal = len(self.claims) + count
        size = min(count, READ_BATCH)
        while len(self.claims) < goal:
            if self._passed and not (lanes := [lane for lane in lanes if lane not in self._passed]):
                break
            window = self._lanes.read(lanes, size)
            is_all = len(window) < size
            if not self._start_if_plain(window[: goal - len(self.claims)]):
                self._start_or_park_each(window, goal, None if is_all else window[-1])
            self._write()
            if is_all or self.stopped:
                break
            size = min(size * 4, READ_BATCH)  # jobs are parking, so read further ahead
        return len(self.claims) == goal

    def _take_ahead(self, unfit_tasks: Sequence[str], lanes: list[int], count: int) -> bool:
        """As `_take`, but it stops the request at the first job that is unfit to wait."""
        if self.stopped:
            return False
        window = self._lanes.read(lanes, count)
        unfit = set(self._tx.sql.json("unfit_to_wait", to_json(list(map(_seq_of, window))), DEFAULT_ATTEMPTS))
        for at, row in enumerate(window):
            _, task = self._lanes.names[_lane_of(row)]
            if task in unfit_tasks or _seq_of(row) in unfit or self._limits.govern_any([_lane_of(row)]):
                self._take(lanes, at)
                self.stopped = True
                return False
        return self._take(lanes, count)

    def _start_if_plain(self, window: list[Candidate]) -> bool:
        """The fast path: starts all the candidates if none has a limit or a constraint, and says whether it did."""
        if any(map(_constraints_of, window)) or self._limits.govern_any(map(_lane_of, window)):
            return False
        if not _UNCONSTRAINED.is_plain:
            return False
        if window:
            self._tx.sql.run("start_plain", *self._starting, to_json(list(map(_seq_of, window))))
            self._add_claims(window)
        return True

    def _start_or_park_each(self, heap: list[Candidate], goal: int, last_read: Candidate | None) -> None:
        """The general path: starts or parks candidates in order, until there are `goal` claims. A job woken meanwhile
        joins them, unless it sorts after `last_read`, since unread jobs may then come before it.
        """
        self._limits.read_ahead(heap)
        started: list[Candidate] = []
        wanted, wakes = goal - len(self.claims), self._wakes
        while len(started) < wanted:
            if wakes.earliest and (not heap or wakes.earliest < heap[0]):
                wakes.wake()
            if self._woken:
                self._push_woken(heap, last_read)
            if not heap:
                break
            row = heappop(heap)
            if self._start_or_park(row):
                started.append(row)
            elif self.parked >= MAX_PARKED:
                self.stopped = True
                break
        self._woken.clear()
        self._add_claims(started)

    def _push_woken(self, heap: list[Candidate], last_read: Candidate | None) -> None:
        woken = [row for row in self._woken if last_read is None or row < last_read]
        self._woken.clear()
        self._limits.read_ahead(woken)
        for row in woken:
            heappush(heap, row)

    def _add_claims(self, started: list[Candidate]) -> None:
        add, token, now = self.claims.append, self._token, self._tx.now
        names, heads, tallies = self._lanes.names, self._lanes.heads, self._tx.counts.tallies
        for _, _, seq, lane, id, args, spec, attempt, errors, enqueued_at, run_at, direct, _ in started:
            if args is None:
                args = self._tx.sql.value("large_args", seq)
            queue, task = names[lane]
            add(to_claim((id, token, task, queue, args, spec, attempt, errors, enqueued_at, run_at)))
            tally = tallies[lane]
            tally[STARTS] += 1
            since = run_at if run_at > enqueued_at else enqueued_at  # max() is slow for this loop
            if since < now:
                tally[WAIT_TIME] += now - since
            if direct:
                heads[lane] = tally[HEAD] = seq + 1

    def _start_or_park(self, row: Candidate) -> bool:
        """Starts the job and returns True, or parks it on a shut gate, or corrects its rank. Then each line that it has
        left wakes its next job, and so does each gate that woke this job and is still open.
        """
        priority, rank, seq, lane = row[:4]
        if lane in self._passed:
            return False
        job = to_constraints(row[-1]) if row[-1] else NO_CONSTRAINTS
        rules = self._limits.of_job[seq]
        gates, fair, lacks_key, costs = rules.gates, rules.fair, rules.lacks_key, None
        if rules.has_costs and (costs := costs_of(self._tx, gates, job.keys)) is None:
            gates, lacks_key = {}, True
        if fair and rank < self._tx.ranks.known[fair.gate]:
            self._correct_rank(priority, seq, lane, job, fair)
            self._wake_gates(lane, job, gates, None)
            return False
        if job.expires_at is not None and job.expires_at <= self._tx.now:
            shut: str | None = EXPIRED
        else:
            shut = NEEDS_KEYS if lacks_key else self._limits.shut_gate(seq, lane, rules)
        if costs:
            shut = CostCheck(self._tx, seq, self._lanes.names[lane][0]).shut_gate(gates, costs, shut)
        if shut is not None and _is_direct(row):
            self._tx.counts.recheck_head(lane)
        in_line = in_fair_line = False
        if shut is None:
            self._start(seq, job, rules, costs)
        elif shut not in gates:  # what holds this job need not hold the next
            self._park(Parking(seq, shut))
        elif not gates[shut]["keyed"]:
            # This gate, say a rate, stops the whole lane. If a concurrency gate woke the job, the job remembers that,
            # and wakes the next one there only when it starts. Waking it now would move the whole backlog from one
            # gate to the other, and back, each time that they opened in turn.
            woken_from = "\n".join({gate: None for gate in gate_names(job.woken_from) if gate != shut}) or None
            self._park(Parking(seq, shut, woken_from, in_line=1, in_fair_line=1))
            if self._may_pass:
                self._passed.add(lane)
            return False
        else:
            in_line = True
            in_fair_line = bool(fair and job.fair_line == fair.gate and gates[shut]["per"] == fair.rule["per"])
            if job.line and not job.fair_line:
                self._parks_in_place.append((seq, shut))
                self._count_parked(shut)
            else:
                self._park(Parking(seq, shut, None, int(in_line), int(in_fair_line)))
        if job.line and not in_line:
            self._wakes.leave_line(job, lane, priority, seq, fair.gate if fair else None)
        if job.fair_line and not in_fair_line:
            self._wakes.leave_fair_line(job.fair_line, lane, priority, seq)
        if job.woken_from:
            self._wake_gates(lane, job, gates, shut)
        return shut is None

    def _correct_rank(self, priority: int, seq: int, lane: int, job: JobConstraints, fair: FairKey) -> None:
        """Gives the job its key's rank. It then leads its fair line, or is parked there behind an earlier job."""
        self._wakes.wake()
        self._write()  # so that no job which has left the fair line counts as earlier
        self.parked += 1
        if job.fair_line and job.fair_line != fair.gate:
            self._wakes.leave_fair_line(job.fair_line, lane, priority, seq)
        is_behind = self._tx.sql.value("has_earlier_in_fair_line", fair.gate, lane, priority, seq)
        rank = self._tx.ranks.of(lane, fair.gate)
        candidate = self._tx.sql.value("rerank", rank, fair.gate, IN_FAIR_LINE if is_behind else None, seq)
        if not is_behind:
            self._woken.append(json.loads(candidate))

    def _wake_gates(self, lane: int, job: JobConstraints, gates: dict[str, LimitRule], shut: str | None) -> None:
        for gate in gate_names(job.woken_from):
            if gate == shut or (gate in gates and self._limits.is_shut(lane, gate, gates[gate])):
                continue
            if woken := self._tx.gates.wake_first_parked(gate, lane):
                self._woken.append(woken)

    def _start(self, seq: int, job: JobConstraints, rules: JobRules, costs: dict[str, int] | None) -> None:
        gates = self._tx.gates
        for gate, rule in rules.counted:
            gates.take(gate, rule, costs.get(gate, 1) if costs else 1)
        if rules.fair:
            gate, rule = rules.fair
            self._tx.ranks.count_start(rule["name"], gate, gates.overrides.max_of(gate, rule))
        if job.dedupe is not None:
            self._deduped.append(seq)
        self._starts[seq] = rules.permits

    def _park(self, parking: Parking) -> None:
        self._parks.append(parking)
        self._count_parked(parking.gate)

    def _count_parked(self, gate: str) -> None:
        self.parked += 1
        if gate not in (EXPIRED, NEEDS_KEYS):
            self._tx.gates[gate].parked += 1

    def _write(self) -> None:
        """Writes the wakes, starts and parks that have been decided."""
        sql, start = self._tx.sql, self._starting
        self._wakes.write()
        if len(permits := set(self._starts.values())) == 1:
            sql.run("start_with_same_permits", *start, permits.pop(), to_json(list(self._starts)))
        elif permits:
            sql.run("start_each", *start, to_json(self._starts))
        if self._deduped:
            sql.run("free_keys_at_start", to_json(self._deduped))
        if self._parks_in_place:
            sql.run_rows("park_in_place", self._parks_in_place)
            self._parks_in_place.clear()
        if self._parks:
            sql.run_rows("park", [parking for parking in self._parks if parking.gate != NEEDS_KEYS])
            if lacking_keys := [parking.seq for parking in self._parks if parking.gate == NEEDS_KEYS]:
                sql.run("park_for_keys", self._tx.now, to_json(lacking_keys))
                self.found_missing_keys = True
        self._starts.clear()
        self._deduped.clear()
        self._parks.clear()
