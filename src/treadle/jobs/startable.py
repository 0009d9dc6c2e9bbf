"""The ready jobs that could start now if a slot were free: those that no limit and no pause holds back.

Jobs are taken oldest first, and each uses up room at its gates as a claim would. Whether a job is parked does not
matter, since a gate may have opened while no worker was there to wake it. Where the jobs of a lane all meet the same
gates, the count is exact. Where keys or costs tell them apart, only a sample and the lines behind it are counted, so
the count may be too low but not too high.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from treadle.limits.stored_limits import JobGates, numbers_in, read_overrides, read_pauses
from treadle.stores.gauges import GateUse, SamplingStore
from treadle.stores.limit_records import read_rules
from treadle.stores.protocol import Store
from treadle.stores.types import COST_PREFIX, GATE_PAUSES, LIMITS, Lane, LimitRule, Micros, Snapshot, StoredJob

SAMPLE = 500  # unparked jobs that are read, shared among the lanes that need a sample
_LEAST_SAMPLE = 10  # for each of those lanes
_IN_LINE = 6  # jobs that are counted in line, for each job of the sample

LaneName = tuple[str, str]  # queue and task


class Startable(NamedTuple):
    """The jobs of one lane that could start now."""

    jobs: int
    since: Micros  # when the oldest of them began to wait for a slot


class _Group(NamedTuple):
    """Ready jobs of one lane that meet the same gates."""

    lane: LaneName
    size: int
    since: Micros
    gates: Mapping[str, LimitRule]
    first: StoredJob | None = None  # None if the group is the whole lane


def read_startable(store: Store, snapshot: Snapshot, paused: Collection[str]) -> dict[LaneName, Startable]:
    """Counts the jobs that could start in each lane that has any. `paused` has the paused queues."""
    now = snapshot.now
    lanes = [lane for lane in snapshot.lanes if lane.counts.get("ready") and lane.queue not in paused]
    if not isinstance(store, SamplingStore):
        return {(lane.queue, lane.task): Startable(lane.counts["ready"], lane.ready_since or now) for lane in lanes}
    groups = sorted(_read_groups(store, store, lanes, now), key=lambda group: group.since)
    room = _Room(store, store, groups, now)
    found: dict[LaneName, Startable] = {}
    for group in groups:
        if jobs := room.take(group):
            earlier = found.get(group.lane, Startable(0, now))
            found[group.lane] = Startable(earlier.jobs + jobs, min(earlier.since, room.waiting_since(group)))
    return found


def _read_groups(store: Store, sampler: SamplingStore, lanes: Sequence[Lane], now: Micros) -> Iterator[_Group]:
    owners = list({owner for lane in lanes for owner in (f"task:{lane.task}", f"queue:{lane.queue}")})
    texts = store.lookup([(LIMITS, owner) for owner in owners]) if owners else []
    rules = {owner: read_rules(text or "[]") for owner, text in zip(owners, texts, strict=True)}
    sampled = []
    for lane in lanes:
        of_task, of_queue = rules[f"task:{lane.task}"], rules[f"queue:{lane.queue}"]
        if of_task is None or of_queue is None:  # a damaged record holds all its jobs
            continue
        holding = {rule["name"]: rule for rule in (*of_task, *of_queue) if _may_hold(store, rule, now)}
        if any(rule["keyed"] or "cost" in rule or "kind" in rule for rule in holding.values()):
            sampled.append(lane)
        else:
            yield _Group((lane.queue, lane.task), lane.counts["ready"], lane.ready_since or now, holding)
    for lane in sampled:
        size = max(SAMPLE // len(sampled), _LEAST_SAMPLE)
        behind = sampler.sample_ready(lane.queue, lane.task, size, size * _IN_LINE)
        yield from _sampled_groups(store, behind, now)


def _may_hold(store: Store, rule: LimitRule, now: Micros) -> bool:
    """Whether a rule can hold a job back. Fair only orders jobs, unless one of its keys is paused."""
    if rule.get("kind") != "fair":
        return True
    return any(until > now for until in numbers_in(store.records(GATE_PAUSES, rule["name"])).values())


def _sampled_groups(store: Store, behind: Mapping[str, int], now: Micros) -> Iterator[_Group]:
    found = store.get(list(behind), payloads=False).values() if behind else ()
    jobs = [job for job in found if job.state == "ready" and (job.expires_at is None or job.expires_at > now)]
    alike: dict[object, list[StoredJob]] = {}
    for job in sorted(jobs, key=lambda job: job.seq):
        has_cost = any(name.startswith(COST_PREFIX) for name, _ in job.keys)
        alike.setdefault(job.id if job.ordered_gates or has_cost else job.keys, []).append(job)
    rules = JobGates(store, jobs)
    for key, members in alike.items():
        first = members[0]
        # Jobs in line may differ in cost, or in their place at an ordered gate, so those count one by one.
        size = 1 if key == first.id else max(len(members), 1 + max(behind[job.id] for job in members))
        since = min(max(job.enqueued_at, job.run_at) for job in members)
        yield _Group((first.queue, first.task), size, since, rules.gates(first), first)


class _Room:
    """How much more each gate of some groups would let through now."""

    def __init__(self, store: Store, sampler: SamplingStore, groups: Sequence[_Group], now: Micros) -> None:
        rules = {gate: rule for group in groups for gate, rule in group.gates.items()}
        overrides, pauses = read_overrides(store, rules), read_pauses(store, rules)
        periods = {gate: rule["period"] or 0 for gate, rule in rules.items()}
        asked = list({(gate, now - times * period) for gate, period in periods.items() for times in (1, 2)})
        uses = dict(zip(asked, sampler.gate_use(asked) if asked else (), strict=True))
        self._left: dict[str, float] = {}
        self._fronts: dict[str, str | None] = {}
        self._paced_until: dict[str, Micros] = {}
        for gate, rule in rules.items():
            use, most = uses[gate, now - periods[gate]], overrides.get(gate, rule["max"])
            self._left[gate] = -1 if gate in pauses else _room_at(rule, most, use, now)
            self._fronts[gate] = use.first
            lately = use.drawn if rule["burst"] else uses[gate, now - 2 * periods[gate]].spent
            if rule["period"] and lately >= (rule["burst"] or most) / 2:
                self._paced_until[gate] = use.idle_at

    def take(self, group: _Group) -> int:
        """Returns how many of the group's jobs fit through all its gates, and uses up that room."""
        job = group.first
        if job and any(self._fronts.get(gate) not in (None, job.id) for gate, _ in job.ordered_gates):
            return 0
        if any(self._left[gate] < 0 for gate in group.gates):
            return 0
        keys = dict(job.keys if job else ())
        given = numbers_in({gate: keys.get(COST_PREFIX + rule["name"]) for gate, rule in group.gates.items()})
        costs = {gate: cost for gate in group.gates if (cost := given.get(gate, 1))}
        jobs = int(min([group.size, *(self._left[gate] / cost for gate, cost in costs.items())]))
        for gate, cost in costs.items():
            self._left[gate] -= jobs * cost
        return jobs

    def waiting_since(self, group: _Group) -> Micros:
        """Since when the group has waited for a slot.

        A rate that is half used or more is what sets the pace. It has room for a moment before each start, and the
        backlog's whole wait must not show in that moment.
        """
        return max([group.since, *(self._paced_until.get(gate, 0) for gate in group.gates)])


def _room_at(rule: LimitRule, most: int, use: GateUse, now: Micros) -> float:
    if "kind" in rule:
        return inf
    if rule["period"] is None:
        return max(most - use.held, 0)
    if rule["burst"] is None:
        return max(most - use.spent, 0)
    refilled = max(now - use.drawn_at, 0) * most / rule["period"]
    return max(rule["burst"] - max(use.drawn - refilled, 0), 0)
