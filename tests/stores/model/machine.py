"""Makes the same calls on a store and on the model, and compares them after each.

The contract lets a store choose among jobs of different queues, so the model judges each claim and does not predict it.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import fields

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stores.model.model import LACKS_A_KEY, MAY_BE_RESERVED, Model, ModelJob
from treadle.stores.protocol import Store
from treadle.stores.types import (
    COST_PREFIX,
    EXEMPT,
    FINISHED,
    GATE_PAUSES,
    LIMITS,
    NEEDS_KEYS,
    OVERRIDES,
    SECOND,
    UNTIL_RESUMED,
    Change,
    ClaimRequest,
    Dedupe,
    Fields,
    JobTemplate,
    LeaseOwner,
    LimitRule,
    NewJob,
    OrderedGate,
    Outcome,
    Patch,
    Put,
    Retention,
    State,
)
from treadle.testing.conformance.driver import MAX_CALLS, OTHER, TASKS, WORKER, Driver, ids
from treadle.testing.conformance.driver import rule as limit

Keys = tuple[tuple[str, str], ...]
Batch = list[tuple[str | None, JobTemplate]]  # each job's custom id, if any, and its template

QUEUES = ("p", "q")
LIMIT_RECORDS = ("task:t", "task:u", "queue:p", "queue:q")
FAIR = "Fair[key]:queue:p:"  # only of queue "p", since turns that two queues shared would depend on the store's choices
GATES = ("slots", "user#x", "user#y", "user#", "region#e", "window", "bucket", "tokens", "credit#x", "one", "two")
OVERRIDDEN = ("slots", "user", "user#x", "window", "tokens", FAIR, f"{FAIR}#x", f"{FAIR}#y")
PAUSABLE = ("slots", "user", "user#x", "region#e", "window", "bucket", "credit#x", f"{FAIR}#x")
EVERYTHING = ClaimRequest(TASKS, None, 100)
NOTHING = ClaimRequest(TASKS, None, 0)
COMPARED = [field.name for field in fields(ModelJob)][:-3]


def keys_of(user: str, region: str = "e", cost: int = 1) -> Keys:
    """A key for every rule. Rules that have the same `per` get the same key."""
    costs = ((COST_PREFIX + name, str(cost)) for name in ("tokens", "credit"))
    return (FAIR, user), ("user", user), ("credit", user), ("region", region), *costs


# Few values, with the plain one repeated, so that jobs often meet and most of them can run.
among = st.sampled_from
delays = among([0, 0, 0, SECOND, 5 * SECOND])
whole_keys = st.builds(keys_of, among("xxyz"), among("eew"), among([1, 1, 3, 2, 0]))
# As while a deploy adds or removes a rule.
some_keys = st.builds(
    lambda keys, rules: tuple(each for each in keys if each[0] in rules),
    whole_keys,
    among([(FAIR,), (FAIR,), (FAIR, "region"), (FAIR, "user"), ("user",), ("user", "region")]),
)
key_sets = whole_keys | among(
    [(*keys_of(EXEMPT), ("one", EXEMPT)), keys_of("x", cost=5), (("user", "x"),), (), (("another", "x"),)]
)
ordered_gate_sets = among(
    [(OrderedGate("one", False),), (OrderedGate("two", True),), (OrderedGate("one", True), OrderedGate("two", False))]
)
templates = st.builds(
    lambda **chosen: JobTemplate(**chosen),  # given the class, Hypothesis would invent the other fields
    task=among(TASKS),
    queue=among(QUEUES),
    priority=among([0, 0, -1, 1]),
    delay=delays,
    expires=among([None, None, None, SECOND, 5 * SECOND]),
    keep=among([Retention(0, 0, 0), Retention()]),
    has_followup=among([False, False, False, True]),
    dedupe=among(
        [None] * 6
        + [Dedupe("s", "started"), Dedupe("f", "finished"), Dedupe("t", 70 * SECOND)]
        + [Dedupe("d", "started", replace=True, max_wait=6 * SECOND)]
    ),
    keys=st.just(()) | key_sets,
    ordered_gates=st.just(()) | ordered_gate_sets,
)
batches = st.lists(st.tuples(among([None, None, None, "a", "b"]), templates), min_size=1, max_size=5)
# Jobs that only a limit can stop, so that gates are crowded.
backlogs = among([whole_keys, some_keys]).flatmap(
    lambda key_choices: st.lists(
        st.builds(
            lambda task, queue, priority, keys: (None, JobTemplate(task, queue, priority, keys=keys)),
            among("ttu"),
            among("ppq"),
            among([0, 0, 0, 1]),
            key_choices,
        ),
        min_size=6,
        max_size=12,
    )
)
requests = st.builds(
    ClaimRequest,
    tasks=among([TASKS, TASKS, ("t",), ("u",)]),
    queues=among([None, None, ("p",), ("q",)]),
    limit=among([9, 1, 2]),
    turn=among([0, 1]),
    ahead=among([False, False, False, True]),
    unfit_tasks=among([(), ("u",)]),
)
lease_owners = among([WORKER, OTHER])
sizes = among([2, 1, 3])
picks = among(range(30))
states: st.SearchStrategy[State] = among(
    ["completed", "completed", "failed", "cancelled", "retrying", "scheduled", "ready", "waiting"]
)
limit_names = among(
    [
        *[()] * 3,
        *[("slots",), ("slots",), ("user",), ("region",), ("window",), ("tokens",), ("credit",), ("one",)],
        *[("slots", "user"), ("bucket", "user"), ("window", "slots"), ("user", "region"), ("tokens", "user")],
    ]
)


class StoreMachine(RuleBasedStateMachine):
    """Makes random calls on a store and on the model, and checks that they agree."""

    def __init__(self, open_store: Callable[[], AbstractContextManager[Store]]) -> None:
        super().__init__()
        self.stack = ExitStack()
        self.jobs = Driver(self.stack.enter_context(open_store()))
        self.store = self.jobs.store
        self.model = Model(self.jobs.now)
        self.counter = itertools.count()
        self.claims: list[tuple[str, str]] = []  # every (id, token) so far
        self.seen: dict[str, tuple[int, int, list[object]]] = {}
        self.limits: dict[str, LimitRule] = {
            "slots": limit(1, "slots"),
            "user": limit(1, "user", keyed=True),
            "window": limit(2, "window", period=5 * SECOND),
            "bucket": limit(2, "bucket", period=4 * SECOND, burst=2),
            "region": limit(2, "region", keyed=True) | {"per": ["region"]},
            "tokens": limit(4, "tokens", period=5 * SECOND) | {"cost": "n"},
            "credit": limit(2, "credit", keyed=True, period=2 * SECOND, burst=4) | {"cost": "n"},
            "one": limit(1, "one") | {"kind": "ordered"},
            FAIR: limit(1, FAIR, keyed=True) | {"kind": "fair"},
        }

    def teardown(self) -> None:
        self.stack.close()

    def pick(self, n: int, wanted: Callable[[ModelJob], bool]) -> ModelJob | None:
        jobs = [job for job in self.model.jobs.values() if wanted(job)]
        return jobs[n % len(jobs)] if jobs else None

    def patch(self, job: ModelJob | None, fields: Fields | None) -> None:
        if job:
            assert self.store.apply(Change([Patch(job.id, self.jobs[job.id].version, fields)])) == []
            self.model.patch(job, fields)

    def write_limits(self, names: dict[str, tuple[str, ...]]) -> None:
        """Writes the records together, since the contract gives no meaning to two sizes of one gate."""
        limits = {owner: [self.limits[name] for name in names[owner]] for owner in names}
        puts = [Put(LIMITS, owner, json.dumps(rules) if rules else None) for owner, rules in limits.items()]
        assert self.store.apply(Change(puts=puts)) == []
        self.model.limits.update(limits)

    def rule_names(self, owner: str) -> tuple[str, ...]:
        return tuple(each["name"] for each in self.model.limits[owner])

    def parked_for_keys(self, wanted: list[str]) -> set[str]:
        return {job.id for job in self.store.get(wanted, payloads=False).values() if job.parked_on == NEEDS_KEYS}

    def judge_parking_for_keys(self) -> None:
        """A claim may park any ready job that lacks a key. The invariant catches it if it parks any other."""
        model = self.model
        if lacking := [job.id for job in model.jobs.values() if job.state == "ready" and model.lacks_a_key(job)]:
            for id in self.parked_for_keys(lacking) - model.parked_for_keys:
                model.park_for_keys(model.jobs[id])

    def withheld(self, request: ClaimRequest, at: int | None = None, only: set[str] | None = None) -> list[str]:
        """The jobs that could start, and that no reservation can be keeping out."""
        model = self.model
        return [
            job.id
            for job in model.jobs.values()
            if (only is None or job.id in only)
            and model.obstacle(job, request, at) is None
            and not model.may_have_passed_on(job)
        ]

    def exchange(self, outcomes: list[Outcome], request: ClaimRequest, holder: LeaseOwner) -> None:
        model, overruled = self.model, {}
        for outcome in outcomes:
            overruled.update(model.settle(outcome))
        model.promote()
        for _ in range(MAX_CALLS):
            reply = self.jobs.exchange(outcomes, [request], holder)
            had_followups = bool(model.followups)
            self.judge_parking_for_keys()
            assert reply.overruled == overruled
            assert reply.needs_followup in (had_followups, bool(model.followups))  # as of its start, or of its end
            assert len(reply.claims) <= request.limit
            started = [model.jobs[claim.id] for claim in reply.claims]
            model.note_refusals(request)
            passed_over = {}  # for each start, the jobs of its queue that stood ahead of it
            for job, claim in zip(started, reply.claims, strict=True):
                assert model.obstacle(job, request) in (None, MAY_BE_RESERVED), f"{job.id} must not start"
                assert not model.lacks_a_key(job), f"{job.id} must not start without its keys"
                assert not request.ahead or model.is_fit_to_wait(job, request), f"{job.id} must not be claimed ahead"
                passed_over[job.id] = {
                    other.id
                    for other in model.startable(request)
                    if other.queue == job.queue and model.order(other) < model.order(job)
                }
                model.start(job, holder.id, claim.token)
                model.note_refusals(request)
                model.leases[holder.id] = model.now + holder.lease
                self.claims.append((claim.id, claim.token))
                assert (claim.args, claim.attempt) == (job.args, job.attempt)
            # The reply does not say how the queues' starts interleaved, so a job that was passed over may have been
            # shut out by a start that is listed later. That excuses no job that then started, or that still can.
            unexcused = {
                *self.withheld(request, only=set().union(*passed_over.values())),
                *(job.id for job in started if not any(model.refused[gate] for gate in model.gates(job))),
            }
            assert not {id: ahead for id, ahead in passed_over.items() if ahead & unexcused}, "Started out of order"
            if len(started) == request.limit or (request.ahead and model.may_stop_ahead(request)):
                return
            if reply.next_at is None or reply.next_at > reply.now:
                break
            outcomes, overruled, request = [], {}, request._replace(limit=request.limit - len(started))
        assert self.withheld(request) == [], "A claim came short and left these"
        lacking = [job for job in model.jobs.values() if model.obstacle(job, request) == LACKS_A_KEY]
        unflagged = [job.id for job in lacking if not model.may_be_in_fair_line(job, request)]
        assert unflagged == [], "A claim came short, and nobody will compute the keys of these"
        asleep_until = model.now + 3600 * SECOND if reply.next_at is None else reply.next_at - 1
        assert self.withheld(request, asleep_until) == [], "next_at oversleeps these"

    @initialize(
        names=st.fixed_dictionaries(dict.fromkeys(LIMIT_RECORDS, limit_names)),
        first=batches,
        backlog=backlogs,
        size=sizes,
        fair=st.booleans(),
    )
    def start_busy(
        self, names: dict[str, tuple[str, ...]], first: Batch, backlog: Batch, size: int, fair: bool
    ) -> None:
        self.write_limits(names)
        if fair:
            self.add_or_remove_fairness()
        self.resize("slots", size)
        self.enqueue(first + backlog)
        self.exchange([], EVERYTHING, WORKER)

    @rule(batch=batches | backlogs)
    def enqueue(self, batch: Batch) -> None:
        jobs = [
            NewJob(template.task + id if id else f"j{n}", f"args {n}", template, custom_id=id is not None)
            for (id, template), n in zip(batch, self.counter, strict=False)
        ]
        enqueued = self.store.enqueue(jobs)
        assert enqueued == [self.model.enqueue(job) for job in jobs]
        if not all(each.created for each in enqueued):
            # A job that absorbs another may be unparked, even if its keys stay the same.
            absorbing = [each.id for each in enqueued if not each.created]
            self.model.parked_for_keys -= set(absorbing) - self.parked_for_keys(absorbing)
            # An overdue job that absorbs without changing may become ready now, or at the next exchange.
            self.exchange([], NOTHING, WORKER)

    @rule(request=requests, holder=lease_owners)
    def claim(self, request: ClaimRequest, holder: LeaseOwner) -> None:
        self.exchange([], request, holder)

    @rule(ends=st.lists(st.tuples(states, delays, st.booleans()), min_size=1, max_size=3), n=picks, request=requests)
    def settle_and_claim(self, ends: list[tuple[State, int, bool]], n: int, request: ClaimRequest) -> None:
        if first := self.pick(n, lambda job: job.state == "running"):
            held = [first, *(job for job in self.model.jobs.values() if job.holder == first.holder and job != first)]
            outcomes = [
                Outcome(job.id, str(job.token), state, delay=delay, refund=refund)
                for job, (state, delay, refund) in zip(held, ends, strict=False)
            ]
            self.exchange(outcomes, request, WORKER if first.holder == WORKER.id else OTHER)

    @rule(n=picks, state=states)
    def settle_alone(self, n: int, state: State) -> None:
        """Leaves a gate open with no claim, so that other steps fall between the wake-up and its use."""
        if job := self.pick(n, lambda job: job.state == "running"):
            self.exchange([Outcome(job.id, str(job.token), state)], NOTHING, WORKER)

    @rule(rounds=st.lists(requests, min_size=2, max_size=4), cancel_the_next=st.booleans())
    def work(self, rounds: list[ClaimRequest], cancel_the_next: bool) -> None:
        """Completes all that runs and claims again, so that wake-ups pass down a backlog."""
        for request in rounds:
            running = [job for job in self.model.jobs.values() if job.state == "running"]
            self.exchange([Outcome(job.id, str(job.token), "completed") for job in running], NOTHING, WORKER)
            if cancel_the_next:
                job = min(self.model.startable(request), key=self.model.order, default=None)
                self.patch(job, Fields(state="cancelled"))
            self.exchange([], request, WORKER)

    @rule(n=picks)
    def send_a_stale_outcome(self, n: int) -> None:
        outcomes = [Outcome(id, token, "retrying", refund=True) for id, token in self.claims]
        if stale := [outcome for outcome in outcomes if not self.model.lands(outcome)]:
            outcome = stale[n % len(stale)]
            job, overruled = self.model.jobs.get(outcome.id), self.jobs.exchange([outcome]).overruled
            assert (overruled.get(outcome[:2], "retrying") is None) == (not job or job.token != outcome.token)
            self.model.promote()

    @rule(n=picks)
    def write_under_a_claim(self, n: int) -> None:
        if self.claims:
            id, token = self.claims[-1 - n % len(self.claims)]
            job, name = self.model.jobs.get(id), str(next(self.counter))
            holds = job is not None and (job.state, job.token) == ("running", token)
            assert self.store.apply(Change(puts=[Put("notes", name, "")], held={id: token})) == ([] if holds else None)
            assert self.store.lookup([("notes", name)]) == ["" if holds else None]

    @rule(n=picks, how=among(["cancel", "fail", "remove"]))
    def stop(self, n: int, how: str) -> None:
        job = self.pick(n, lambda job: job.state not in FINISHED)
        if job and job.state == "running":
            self.patch(job, Fields(request="cancel" if how == "cancel" else "fail" if how == "fail" else "remove"))
        else:
            self.patch(job, None if how == "remove" else Fields(state="cancelled" if how == "cancel" else "failed"))

    @rule(n=picks)
    def retry(self, n: int) -> None:
        job = self.pick(n, lambda job: job.state not in ("running", "ready"))
        self.patch(job, Fields(state="ready", run_at=self.model.now, request=None, needs_followup=False))

    @rule(n=picks, queue=among(QUEUES), keys=st.none() | whole_keys)
    def move(self, n: int, queue: str, keys: Keys | None) -> None:
        fields = Fields(queue=queue, keys=keys) if keys else Fields(queue=queue)
        self.patch(self.pick(n, lambda job: job.state != "running"), fields)

    @rule(n=picks, gates=st.just(()) | ordered_gate_sets)
    def change_ordered_gates(self, n: int, gates: tuple[OrderedGate, ...]) -> None:
        if job := self.pick(n, lambda job: True):
            had = {ordered.gate: ordered for ordered in job.template.ordered_gates}
            self.patch(job, Fields(ordered_gates=tuple(had.get(ordered.gate, ordered) for ordered in gates)))

    @rule(n=picks, keys=key_sets)
    def change_keys(self, n: int, keys: Keys) -> None:
        self.patch(self.pick(n, lambda job: job.state not in FINISHED), Fields(keys=keys))

    @rule(n=picks)
    def delete(self, n: int) -> None:
        self.patch(self.pick(n, lambda job: True), None)

    @rule(queue=among(QUEUES))
    def pause_or_resume(self, queue: str) -> None:
        self.model.paused ^= {queue}
        (self.jobs.pause if queue in self.model.paused else self.jobs.resume)(queue)

    @rule(owner=among(LIMIT_RECORDS), names=limit_names)
    def change_rules(self, owner: str, names: tuple[str, ...]) -> None:
        self.write_limits({owner: names + (FAIR,) * (FAIR in self.rule_names(owner))})

    @rule()
    def add_or_remove_fairness(self) -> None:
        names = self.rule_names("queue:p")
        self.write_limits({"queue:p": names[:-1] if FAIR in names else (*names, FAIR)})

    @rule(name=among(OVERRIDDEN), value=among([2, 4, 1, None]))
    def override(self, name: str, value: int | None) -> None:
        """Weights are powers of two, so that a store's ranks are exact."""
        self.jobs.put(OVERRIDES, name, value and str(value))
        self.model.overrides.pop(name, None)
        if value:
            self.model.overrides[name] = value

    @rule(name=among(PAUSABLE), seconds=among([3, 40, None]))
    def pause_or_resume_a_gate(self, name: str, seconds: int | None) -> None:
        pauses = self.model.gate_pauses
        if pauses.pop(name, 0) <= self.model.now:
            pauses[name] = self.model.now + seconds * SECOND if seconds else UNTIL_RESUMED
        self.jobs.put(GATE_PAUSES, name, str(pauses[name]) if name in pauses else None)

    @rule(name=among(["slots", "user"]), size=sizes)
    def resize(self, name: str, size: int) -> None:
        self.limits[name] = limit(size, name, keyed=name == "user")
        self.write_limits({owner: self.rule_names(owner) for owner in self.model.limits})

    @rule(seconds=among([1, 2, 5, 31, 65]))
    def wait(self, seconds: int) -> None:
        self.jobs.clock.advance(seconds)
        self.model.now = self.jobs.now

    @rule(holder=lease_owners, leave=st.booleans())
    def heartbeat(self, holder: LeaseOwner, leave: bool) -> None:
        holder = holder._replace(lease=0) if leave else holder
        held = [(job.id, job.token, job.request) for job in self.model.jobs.values() if job.holder == holder.id]
        assert sorted(self.store.heartbeat(holder)) == sorted(held)
        self.model.leases[holder.id] = self.model.now + holder.lease

    @rule(act=st.booleans(), keys=key_sets)
    def sweep(self, act: bool, keys: Keys) -> None:
        model, jobs = self.model, list(self.model.jobs.values())
        # An exchange that claims nothing may or may not renew a lease, so each is set to what the model has.
        for holder, end in model.leases.items():
            self.store.heartbeat(LeaseOwner(holder, max(0, end - model.now)))
        swept = self.jobs.sweep(1000)
        assert set(ids(swept.needs_followup)) == set(model.followups)
        assert set(ids(swept.expired)) == {job.id for job in jobs if job.expires_at and job.expires_at <= model.now}
        assert set(ids(swept.lost)) == {job.id for job in jobs if job.holder and model.leases[job.holder] <= model.now}
        kept = self.store.get(list(model.jobs))
        for job in jobs:
            if job.id in kept:
                assert not model.prunable(job, SECOND + 1), f"{job.id} was not pruned"
            else:
                assert model.prunable(job, -SECOND), f"{job.id} was pruned early"
                model.patch(job, None)
        if act:
            for id in ids(swept.needs_followup):
                computed = Fields(keys=keys) if id in model.parked_for_keys else Fields()
                self.patch(model.jobs[id], computed | Fields(needs_followup=False))
            for id in ids(swept.expired):
                self.patch(model.jobs[id], Fields(state="failed"))
            for id in ids(swept.lost):
                self.patch(model.jobs[id], Fields(state="retrying", run_at=model.now, request=None))

    @invariant()
    def the_store_matches_the_model(self) -> None:
        model, stored = self.model, self.jobs.listed()
        assert ids(stored) == list(reversed(model.jobs))
        assert {job.id for job in stored if job.parked_on == NEEDS_KEYS} == model.parked_for_keys
        for job in stored:
            values = {name: getattr(job, name) for name in COMPARED}
            assert values == {name: getattr(model.jobs[job.id], name) for name in COMPARED}
            assert job.parked_on is None or job.state == "ready"
            now = (job.seq, job.version, list(values.values()))
            if (before := self.seen.get(job.id)) and before[2] != now[2]:
                assert now[:2] > before[:2], f"{job.id} changed, and its version did not rise"
            self.seen[job.id] = now
        counts = {(*lane[:2], state): n for lane in self.store.stats().lanes for state, n in lane.counts.items() if n}
        assert counts == Counter((job.queue, job.task, job.state) for job in stored)
        for name, gate in zip(GATES, self.store.gates(GATES), strict=True):
            assert (gate.name, gate.held, gate.first) == (name, model.held(name), model.front(name))
            # A job in line is counted at its leader's gate, whatever its own `parked_on` says.
            parked = [job for job in stored if job.parked_on == name]
            lanes = {(job.queue, job.task) for job in parked}
            in_line = [
                job
                for job in stored
                if job.state == "ready" and (job.queue, job.task) in lanes and job.parked_on not in (*GATES, NEEDS_KEYS)
            ]
            assert len(parked) <= gate.parked <= len(parked) + len(in_line)
