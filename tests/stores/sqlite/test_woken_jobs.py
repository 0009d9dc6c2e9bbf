"""Random traffic through gates and lines, to show that woken jobs strand no job and let none through too soon."""

import json
import random
from itertools import count

import pytest

from treadle.stores import types as records
from treadle.stores.sqlite import SqliteStore
from treadle.stores.types import (
    LIMITS,
    SECOND,
    Change,
    ClaimRequest,
    JobTemplate,
    LeaseOwner,
    NewJob,
    OrderedGate,
    Outcome,
    Patch,
    Put,
)

TASKS, QUEUES = ["t", "u"], ["p", "q"]
RULES = [
    {"name": "all", "keyed": False, "max": 3, "period": None, "burst": None},
    {"name": "each", "keyed": True, "max": 1, "period": None, "burst": None},
    {"name": "window", "keyed": False, "max": 4, "period": SECOND, "burst": None},
    {"name": "bucket", "keyed": True, "max": 3, "period": SECOND, "burst": 2},
]
FAIR = {"name": "Fair", "keyed": True, "max": 1, "period": None, "burst": None, "kind": "fair"}


class Traffic:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_fair = seed % 2
        self.now = 1_800_000_000 * SECOND
        self.store = SqliteStore.memory("treadle")
        self.store.clock = lambda: self.now
        self.numbers = count(1)
        self.running = []

    def jobs(self, *states):
        return self.store.page(records.Selection(states=states), None, 10_000)

    def fair_keys(self):
        return [("Fair", self.random.choice("ab"))] if self.is_fair else []

    def add(self):
        pick = self.random.choice
        keys = (("each", pick("ab")), ("bucket", pick("ab")), *self.fair_keys())
        ordered_gates = tuple(OrderedGate(gate, True) for gate in ("x", "y") if self.random.random() < 0.15)
        template = JobTemplate(pick(TASKS), pick(QUEUES), pick([0, 1]), keys=keys, ordered_gates=ordered_gates)
        self.store.enqueue([NewJob(f"job{next(self.numbers)}", "{}", template) for _ in range(pick([1, 4] * 8 + [20]))])

    def change_limits(self):
        name = self.random.choice(["task:t", "task:u", "queue:p"])
        rules = self.random.sample(RULES, 2)
        if self.is_fair and name == "queue:p" and self.random.random() < 0.8:
            rules.append(FAIR)
        rules = [rule | {"per": [rule["name"]]} for rule in rules]
        self.store.apply(Change(puts=[Put(LIMITS, name, json.dumps(rules))]))

    def patch(self):
        if jobs := self.jobs("ready", "failed"):
            job = self.random.choice(jobs)
            fields = self.random.choice([None, {"state": "cancelled"}, {"state": "ready"}, {"queue": "p"}])
            assert self.store.apply(Change([Patch(job.id, job.version, fields)])) == []

    def tick(self):
        self.now += SECOND // 3

    def exchange(self, done, request):
        self.random.shuffle(self.running)
        outcomes = [Outcome(claim.id, claim.token, state) for state, claim in zip(done, self.running, strict=False)]
        reply = self.store.exchange(LeaseOwner("w", SECOND), next(self.numbers), outcomes, [request])
        self.running = self.running[len(outcomes) :] + reply.claims
        held = self.store.gates(["all", "each#a", "each#b"])
        assert all(0 <= gate.held <= most for gate, most in zip(held, [3, 1, 1], strict=True))
        return reply

    def work(self):
        done = self.random.choices(["completed", "failed", "retrying"], k=self.random.randrange(3))
        self.exchange(done, ClaimRequest(self.random.sample(TASKS, 1), None, self.random.randrange(4)))


@pytest.mark.parametrize("seed", range(30))
def test_every_job_gets_through(seed):
    traffic = Traffic(seed)
    steps = [traffic.add, traffic.change_limits, traffic.patch, traffic.tick, traffic.work]
    for step in traffic.random.choices(steps, [4, 1, 2, 2, 8], k=200):
        step()
    parked = [job.parked_on for job in traffic.jobs("ready") if job.parked_on]
    assert {gate.name: gate.parked for gate in traffic.store.gates()} == {gate: parked.count(gate) for gate in parked}

    while True:
        reply = traffic.exchange(["completed"] * 2, ClaimRequest(TASKS, None, 5))
        if not traffic.running:
            if reply.next_at is None:
                break
            traffic.now = reply.next_at
    assert traffic.jobs("ready", "retrying", "running") == []
    assert traffic.store.gates() == []
