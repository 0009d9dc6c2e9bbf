"""One run of deploys and an operator's actions, under load and faults. The producer has none of the workers' code."""

import itertools
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.waiting import until

from treadle import App, Job

from . import journal, ledger
from .actors import Actor, Fault
from .checker import Checker
from .mutations import Mutation
from .plan import draw_for_a_worker
from .promises import AtOnce, Budget, Promise, Shares, peaks
from .releases import NARROW, RELEASES, TOKENS
from .remains import collect, unfinished
from .sites import open_site
from .trial import Report, environment_for

TENANTS, REGIONS = "abcd", ("east", "west")


@dataclass
class Deploys:
    store: str
    rounds: int
    batch: int  # jobs for each step of a round
    with_faults: bool = True  # each release then has a second worker, which suffers a fault at each step
    seed: int = 1
    lease: float = 2
    patience: float = 60  # for each wait
    mutation: Mutation | None = None

    def run(self, folder: Path) -> Report:
        with ExitStack() as stack:
            return _Run(self, folder, stack).report()


class _StalledError(Exception):
    """Something that a step waits for never came."""


class _Run:
    def __init__(self, plan: Deploys, folder: Path, stack: ExitStack) -> None:
        self._plan, self._folder = plan, folder
        self._site = open_site(plan.store, folder, stack)
        self._app = stack.enter_context(closing(App(self._site.url)))
        self._app.migrate()
        ledger.create(self._site.url)
        self._cast = stack.enter_context(ExitStack())
        self._environment = environment_for(folder, plan.lease, plan.mutation)
        self._dice = random.Random(f"{plan.store} {plan.seed}")
        self._workers: list[Actor] = []  # of the current release
        self._names = (f"worker{n}" for n in itertools.count())
        self._accepted: list[journal.Accepted] = []
        self._faults: list[Fault] = []
        self._promises: list[Promise] = []
        self._moved: dict[str, float] = {}  # when each job was moved, which may be after it had finished
        self._actions: Counter[str] = Counter()

    def report(self) -> Report:
        stalled = []
        try:
            for _ in range(self._plan.rounds):
                self._replace_workers(self._start("first"))
                for step in self._deploy, self._override, self._pause, self._move, self._spend, self._share:
                    step()
        except _StalledError as error:
            stalled.append(str(error))
        self._cast.close()
        history = journal.read(self._folder)
        history.accepted = self._accepted
        checker = Checker(history, self._faults, collect(self._app.store, self._site.url), self._plan.lease)
        problems = checker.problems() | ({"stalled": stalled} if stalled else {})
        for promise in self._promises:
            for breach in promise.breaches(promise.governed(checker.recorded)):
                problems.setdefault(promise.check, []).append(breach)
        for id, at in self._moved.items():
            if (run := checker.recorded.get(id)) and run.began > at and run.queue != "narrow":
                problems.setdefault("move", []).append(f"{id} was moved, and ran in {run.queue}")
        jobs, faults = Counter(each.task for each in self._accepted), Counter(each.kind for each in self._faults)
        return Report(jobs, faults, checker.reruns, problems, actions=dict(self._actions))

    # The steps of a round. Each acts while jobs that were enqueued before it are queued and running.

    def _deploy(self) -> None:
        """Adds a limit before another and lowers that one; runs old code beside it; then reorders and raises both."""
        with self._holding(*self._limits_of("first")):
            self._work()
            with self._held_batch():
                stricter = self._start("stricter")
        with self._holding(*self._limits_of("stricter")):
            self._work()
            self._replace_workers(stricter)
            self._work()
            [old] = self._start("first", count=1)
            self._work()
            old.stop()
            self._work()
            reordered = self._start("reordered")
            self._work()
        with self._holding(*self._limits_of("reordered")):
            self._replace_workers(reordered)
            self._work_until_at_once(RELEASES["reordered"]["tenant"], "the looser limit to govern")

    def _override(self) -> None:
        seats, (low, high) = self._app.limit("seats"), self._dice.sample(TENANTS, 2)
        self._convert(low)
        seats.set(1, key=low)
        seats.set(3, key=high)
        self._actions["overrides"] += 2
        most = RELEASES["reordered"]["tenant"]
        with self._holding(
            AtOnce(check="override", task="convert", per="tenant", most=most, overrides={low: 1, high: 3})
        ):
            self._work()
            self._work_until_at_once(3, "a raised limit to govern", high)
        seats.reset(key=low)
        seats.reset(key=high)

    def _pause(self) -> None:
        seats, paused = self._app.limit("seats"), self._dice.choice(TENANTS)
        self._convert(paused)
        seats.pause(key=paused)
        self._actions["pauses"] += 1
        with self._holding(AtOnce(check="pause", task="convert", per="tenant", most=math.inf, overrides={paused: 0})):
            others = self._convert(TENANTS.replace(paused, ""))
            self._strike()
            self._wait(
                lambda: all(job.info().state == "completed" for job in others), "the tenants that are not paused"
            )
        seats.resume(key=paused)
        self._drain()

    def _move(self) -> None:
        with self._holding(AtOnce(check="move", task="convert", queue="narrow", per="region", most=NARROW)):
            with self._held_batch() as batch:
                self._actions["moves"] += self._app.jobs.filter(task="convert", state="ready").move("narrow")
                self._moved |= dict.fromkeys((job.id for job in batch), 0)
            for job in reversed(self._convert()):  # these race the workers
                if job.move("narrow"):
                    self._moved[job.id] = time.monotonic()
                    self._actions["moves"] += 1
            self._strike()
            self._drain()

    def _spend(self) -> None:
        with self._holding(Budget(check="cost", task="metered")):
            for _ in range(self._plan.batch):
                tenant, tokens = self._dice.choice("ab"), self._dice.choice([0, 1, 5, 15, TOKENS])
                self._enqueue("metered", f"{tenant},{tokens}", {"tenant": tenant, "tokens": tokens})
            self._strike()
            self._drain()

    def _share(self) -> None:
        """Each tenant's jobs all come after those of the one before, and the weights change each round."""
        weights = dict(zip("abc", self._dice.sample([1, 2, 5], 3), strict=True))
        self._app.queue("shared").pause()
        for tenant, weight in weights.items():
            self._app.limit("plans").set(weight, key=tenant)
            for _ in range(self._plan.batch * weight):
                self._enqueue("imported", tenant, {}, meta={"tenant": tenant})
        self._actions["weights"] += len(weights)
        with self._holding(shares := Shares(check="fairness", task="imported", weights=weights)):
            before = self._starts("imported") + self._plan.batch * sum(weights.values())
            self._app.queue("shared").resume()
            self._strike()
            self._drain()
            shares.lost_turns = self._starts("imported") - before

    # What the steps are made of.

    def _start(self, release: str, count: int | None = None) -> list[Actor]:
        """Starts workers of a release, and returns once the store lists them."""
        command = [
            "treadle",
            "worker",
            "faults.chaos.tenant_workload:app",
            "-c",
            "20",
            "--lease",
            str(self._plan.lease),
        ]
        environment, workers = self._environment | {"CHAOS_RELEASE": release}, []
        for name in itertools.islice(self._names, count or 1 + self._plan.with_faults):
            actor = Actor([sys.executable, "-m", *command], environment, self._folder / f"{name}.out", self._site)
            workers.append(self._cast.enter_context(closing(actor)))
        self._wait(lambda: self._are_listed(workers), f"the workers of the {release} release")
        self._actions["deploys"] += 1
        return workers

    def _are_listed(self, workers: list[Actor]) -> bool:
        return {each.process.pid for each in workers} <= {each.pid for each in self._app.workers()}

    def _replace_workers(self, workers: list[Actor]) -> None:
        self._wait(lambda: self._are_listed(self._workers), "a worker that was struck to come back")
        for worker in self._workers:
            worker.stop()
        self._workers = workers

    @contextmanager
    def _held_batch(self) -> Iterator[list[Job]]:
        """Enqueues a batch, and keeps it queued for the length of the block."""
        self._app.queue("default").pause()
        yield self._convert()
        self._app.queue("default").resume()

    def _limits_of(self, release: str) -> list[Promise]:
        return [AtOnce(check="deploy", task="convert", per=per, most=most) for per, most in RELEASES[release].items()]

    @contextmanager
    def _holding(self, *promises: Promise) -> Iterator[None]:
        """Makes promises for the length of the block. The store says only which jobs were claimed before it."""
        in_flight = {job.id for job in self._app.jobs.filter(state="running")}
        for promise in promises:
            promise.since, promise.in_flight = time.monotonic(), in_flight
        self._promises += promises
        yield
        for promise in promises:
            promise.until = time.monotonic()

    def _enqueue(self, task: str, note: str, args: dict[str, object], **options: object) -> Job:
        sent, job = time.monotonic(), self._app.enqueue(task, args, **options)
        self._accepted.append(journal.Accepted(job.id, task, job.created, sent, note))
        return job

    def _convert(self, tenants: str = TENANTS) -> list[Job]:
        keys = [(self._dice.choice(tenants), self._dice.choice(REGIONS)) for _ in range(self._plan.batch)]
        return [self._enqueue("convert", f"{t},{region}", {"tenant": t, "region": region}) for t, region in keys]

    def _work(self, tenants: str = TENANTS) -> None:
        """Enqueues a batch and strikes a worker. It returns while half a batch may still be queued."""
        self._convert(tenants)
        self._strike()
        self._wait(lambda: unfinished(self._app.store) <= self._plan.batch // 2, "half of a batch to run")

    def _work_until_at_once(self, count: int, what: str, tenant: str = TENANTS[0]) -> None:
        """Gives a tenant work until the handlers' logs show that many of its jobs running at once."""
        promise = Promise(check=what, task="convert", since=time.monotonic())

        def is_reached() -> bool:
            self._work(tenant)
            runs = {id: runs[-1] for id, runs in journal.read(self._folder).runs.items()}
            return peaks(promise.governed(runs), "tenant").get(tenant, 0) >= count

        self._wait(is_reached, what)

    def _strike(self) -> None:
        """Spares the first worker, since a release's limits need hold only while one of its workers is live."""
        for victim in self._workers[1:]:
            step = draw_for_a_worker(self._plan.store, self._dice)
            if fault := victim.suffer(step, self._plan.lease):
                self._faults.append(fault)

    def _starts(self, task: str) -> int:
        return sum(lane.totals.started for lane in self._app.store.stats().lanes if lane.task == task)

    def _drain(self) -> None:
        self._wait(lambda: not unfinished(self._app.store), "the work to drain")

    def _wait(self, condition: Callable[[], object], what: str) -> None:
        try:
            until(condition, self._plan.patience)
        except AssertionError:
            raise _StalledError(f"waited {self._plan.patience} s for {what}") from None
