"""Seeded random histories of deploys and an operator's actions, through the public API. See test_app_model.py.

The model knows only what the code declares, what the operator did, and what each handler was given. It judges each
start against those, and each fetch that comes short, so a limit that starves fails as surely as one that leaks.
"""

import math
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from stores.model.running import run_machine
from support.waiting import until

from treadle import App, Concurrency, Fair, Meta, Rate, Retry, RunningJob
from treadle.testing.conformance import Clock

# For each release, the limits of "convert" in the order declared: how many jobs at once for each value of a parameter.
RELEASES = {
    "first": {"tenant": 2},
    "added": {"region": 2, "tenant": 1},
    "reordered": {"tenant": 3, "region": 3},
    "narrower": {"region": 1, "tenant": 2},
}
TASKS, QUEUES = ("convert", "metered", "plain"), ("default", "narrow", "shared")
TOKENS, PERIOD, SHARED_SLOTS = 10, 4, 3
VALUES = {"seats": [1, 2, 4], "tokens": [TOKENS, 2 * TOKENS], "plans": [1, 2, 4]}  # that an operator sets
DAY = 86_400  # a lease that outlasts any history

among = st.sampled_from
tenants = among("xxyz")
picks = among(range(20))


def handle(tenant: str, region: str, tokens: int) -> None:
    """The machine stands in for it."""


def build(store, release: str) -> App:
    app = App(store)
    app.queue("narrow", limits=[Concurrency(1, per="region")])
    app.queue("shared", limits=[Fair(per=Meta("tenant"), name="plans"), Concurrency(SHARED_SLOTS)])
    limits = [
        Concurrency(n, per=per, name="seats" if per == "tenant" else None) for per, n in RELEASES[release].items()
    ]
    app.task(name="convert", limits=limits)(handle)
    app.task(name="metered", limits=[Rate(TOKENS, PERIOD, per="tenant", cost="tokens", name="tokens")])(handle)
    app.task(name="plain")(handle)
    return app


@dataclass(eq=False)
class Entry:
    id: str
    task: str
    queue: str
    tenant: str
    region: str
    tokens: int
    run_at: int
    held: RunningJob | None = None
    permits: tuple[tuple[str, str], ...] = ()


class TenantMachine(RuleBasedStateMachine):
    def __init__(self, fresh_store) -> None:
        super().__init__()
        self.stack = ExitStack()
        store = self.stack.enter_context(fresh_store())
        store.clock = self.clock = Clock()
        self.apps = {release: self.stack.enter_context(closing(build(store, release))) for release in RELEASES}
        self.operator = App(store)  # it has no code
        self.live: dict[str, ExitStack] = {}  # each release's worker
        self.now = 0
        self.jobs: list[Entry] = []  # that are unfinished, in the order enqueued
        self.values: dict[tuple[str, str | None], int] = {}  # by limit and key, where None is every key
        self.pauses: dict[tuple[str, str | None], float] = {}
        self.spent: list[tuple[int, str, int]] = []  # when, by which tenant, and how many tokens
        self.ranks: dict[str, Fraction] = defaultdict(Fraction)
        self.front = Fraction()

    def teardown(self) -> None:
        with self.stack:
            for worker in self.live.values():
                worker.close()

    def value(self, limit: str, tenant: str, declared: int) -> int:
        return self.values.get((limit, tenant), self.values.get((limit, None), declared))

    def slots(self, job: Entry) -> dict[tuple[str, str], int]:
        """The size of each concurrency limit that governs the job. Among live workers, the strictest value does."""
        slots = {"narrow": {("narrow", job.region): 1}, "shared": {("shared", ""): SHARED_SLOTS}}.get(job.queue, {})
        if job.task == "convert":
            seats = min(RELEASES[release]["tenant"] for release in self.live)
            slots["seats", job.tenant] = self.value("seats", job.tenant, seats)
            slots["region", job.region] = min(RELEASES[release].get("region", math.inf) for release in self.live)
        return {gate: size for gate, size in slots.items() if size < math.inf}

    def fits(self, job: Entry) -> bool:
        spent = sum(tokens for at, tenant, tokens in self.spent if tenant == job.tenant and at > self.now - PERIOD)
        return job.task != "metered" or spent + job.tokens <= self.value("tokens", job.tenant, TOKENS)

    def may_start(self, job: Entry) -> bool:
        named = {"seats": job.task == "convert", "tokens": job.task == "metered", "plans": job.queue == "shared"}
        return (
            not job.held
            and job.run_at <= self.now
            and self.fits(job)
            and all(sum(gate in each.permits for each in self.jobs) < size for gate, size in self.slots(job).items())
            and not any(
                named[limit] and key in (None, job.tenant) and end > self.now
                for (limit, key), end in self.pauses.items()
            )
        )

    def must_start(self, job: Entry) -> bool:
        """A job whose tokens do not fit may have its tenant's budget reserved."""
        rivals = [each for each in self.jobs if (each.task, each.tenant) == (job.task, job.tenant) and not each.held]
        return self.may_start(job) and all(map(self.fits, rivals))

    def start(self, held: RunningJob) -> None:
        [job] = [each for each in self.jobs if each.id == held.id]
        assert (held.queue, held.args["tenant"], held.meta["tenant"]) == (job.queue, job.tenant, job.tenant)
        assert self.may_start(job), f"{job} must not start"
        if job.task == "plain":  # the others may wait out of turn, for a new limit's key or behind a reservation
            rivals = [each for each in self.jobs if (each.task, each.queue) == ("plain", job.queue)]
            ranks = self.ranks if job.queue == "shared" else defaultdict(int)
            assert job is min(filter(self.may_start, rivals), key=lambda each: ranks[each.tenant]), "Out of turn"
        job.held, job.permits = held, tuple(self.slots(job))
        if job.task == "metered":
            self.spent.append((self.now, job.tenant, job.tokens))
        if job.queue == "shared":
            self.front = max(self.front, self.ranks[job.tenant])
            self.ranks[job.tenant] = self.front + Fraction(1, self.value("plans", job.tenant, 1))

    @initialize(release=among(list(RELEASES)), queue=among(QUEUES), pick=picks)
    def begin(self, release: str, queue: str, pick: int) -> None:
        self.start_or_stop_a_worker(release)
        self.enqueue([(tenant, "east", 4) for tenant in "xxxyy"], TASKS, queue, None, 0)
        self.enqueue([(tenant, "west", 0) for tenant in "xxxxyyyy"], ["plain"], "shared", None, 0)
        self.set_or_reset("plans", "y", pick + 2)

    @rule(release=among(list(RELEASES)))
    def start_or_stop_a_worker(self, release: str) -> None:
        """The worker is paused, so it only stands for its release. One is always live."""
        if release not in self.live:
            worker = self.apps[release].worker(lease=DAY)
            worker.pause()
            self.live[release] = ExitStack()
            self.live[release].enter_context(worker)
        elif len(self.live) > 1:
            self.live.pop(release).close()
        until(lambda: len(self.operator.workers()) == len(self.live))

    @rule(
        batch=st.lists(st.tuples(tenants, among(["east", "west"]), among([1, 4, TOKENS, 0])), min_size=2, max_size=5),
        tasks=among([TASKS, ("convert",), ("plain",)]),
        queue=among(QUEUES),
        release=among([None, *RELEASES]),
        delay=among([0, 0, 2]),
    )
    def enqueue(self, batch, tasks, queue: str, release: str | None, delay: int) -> None:
        """The producer has no code, or that of any release, live or not."""
        producer = self.apps.get(release, self.operator)
        for task in tasks:
            for tenant, region, tokens in batch:
                args = {"tenant": tenant, "region": region, "tokens": tokens}
                job = producer.enqueue(task, args, queue=queue, delay=delay, meta={"tenant": tenant})
                self.jobs.append(Entry(job.id, task, queue, tenant, region, tokens, self.now + delay))

    @rule(tasks=st.permutations(TASKS), limit=among([20, 1, 2]), pick=picks)
    def fetch(self, tasks: list[str], limit: int, pick: int) -> None:
        app = self.apps[list(self.live)[pick % len(self.live)]]
        for task in tasks:
            self.fetch_one_task(app.tasks[task], limit)

    def fetch_one_task(self, task, limit: int) -> None:
        started = []

        def is_done() -> bool:
            for held in task.fetch(limit - len(started), lease=DAY):
                self.start(held)
                started.append(held)
            return len(started) == limit or not any(self.must_start(j) for j in self.jobs if j.task == task.name)

        # A worker's maintenance may be giving jobs their keys just as a fetch looks, so a second fetch can get more.
        until(is_done, 5)

    @rule(pick=picks, count=among([1, 3, 20]), tasks=st.permutations(TASKS), limit=among([20, 1, 2]))
    def finish_and_fetch(self, pick: int, count: int, tasks: list[str], limit: int) -> None:
        for _ in range(count):
            if running := [job for job in self.jobs if job.held]:
                job = running[pick % len(running)]
                job.held.complete()
                self.jobs.remove(job)
        self.fetch(tasks, limit, pick)

    @rule(pick=picks, seconds=among([1, 5]))
    def answer_a_429(self, pick: int, seconds: int) -> None:
        if running := [job for job in self.jobs if job.held and job.task != "plain"]:
            job = running[pick % len(running)]
            limit = "seats" if job.task == "convert" else "tokens"
            job.held.fail(Retry(seconds, spend=False, pause=limit))
            job.held, job.permits, job.run_at = None, (), self.now + seconds
            self.pauses[limit, job.tenant] = max(job.run_at, self.pauses.get((limit, job.tenant), 0))

    @rule(pick=picks, queue=among(QUEUES))
    def move_a_job(self, pick: int, queue: str) -> None:
        if movable := [job for job in self.jobs if not job.held and job.queue != queue]:
            job = movable[pick % len(movable)]
            assert self.operator.job(job.id).move(queue)
            job.queue = queue

    @rule(task=among(TASKS), queues=st.permutations(QUEUES))
    def move_a_query(self, task: str, queues: list[str]) -> None:
        source, target, _ = queues
        moved = [job for job in self.jobs if (job.task, job.queue) == (task, source) and not job.held]
        query = self.operator.jobs.filter(task=task, queue=source, state=["ready", "scheduled", "retrying"])
        assert query.move(target) == len(moved)
        for job in moved:
            job.queue = target

    @rule(limit=among(list(VALUES)), key=tenants | st.none(), pick=picks)
    def set_or_reset(self, limit: str, key: str | None, pick: int) -> None:
        choices, which = [*VALUES[limit], None], {"key": key} if key else {}
        if value := choices[pick % len(choices)]:
            self.operator.limit(limit).set(value, **which)
            self.values[limit, key] = value
        else:
            self.operator.limit(limit).reset(**which)
            self.values.pop((limit, key), None)

    @rule(limit=among(list(VALUES)), key=tenants | st.none(), seconds=among([2, 5, None]))
    def pause_or_resume(self, limit: str, key: str | None, seconds: int | None) -> None:
        which = {"key": key} if key else {}
        if self.pauses.pop((limit, key), 0) > self.now:
            self.operator.limit(limit).resume(**which)
        else:
            self.operator.limit(limit).pause(seconds, **which)
            self.pauses[limit, key] = self.now + (seconds or math.inf)

    @rule(seconds=among([1, 2, 4]))
    def wait(self, seconds: int) -> None:
        self.now += seconds
        self.clock.advance(seconds)

    @invariant()
    def counts_agree(self) -> None:
        counts = self.operator.stats().counts
        queued = sum(counts.get(state, 0) for state in ("ready", "scheduled", "retrying"))
        running = sum(bool(job.held) for job in self.jobs)
        assert (counts.get("running", 0), queued) == (running, len(self.jobs) - running)


@pytest.mark.timeout(600)  # shrinking a failure takes minutes
@pytest.mark.also_on("memory")
def test_limits_hold_through_deploys_and_an_operators_actions(backend, fresh_store) -> None:
    run_machine(lambda: TenantMachine(fresh_store), backend.name, examples=6 if backend.name == "memory" else 2)
