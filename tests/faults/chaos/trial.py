"""One run on one store: start everything, carry out the plan, let the work drain, and check."""

import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from support.imports import hide_opentelemetry

from faults.random_workflows import Workflows
from faults.workflow_workload import TASKS, declare
from treadle import App, Store, StoreUnavailable

from . import journal, ledger
from .actors import Actor, Fault
from .checker import Checker
from .mutations import Mutation
from .plan import PRODUCERS, WORKERS, Step, draw, freezes
from .remains import collect, unfinished
from .sites import Site, open_site


@dataclass
class Report:
    jobs: Counter[str]  # accepted, by task
    faults: Counter[str]
    reruns: int
    problems: dict[str, list[str]]
    crossed: dict[str, int] = field(default_factory=dict)  # jobs that were accepted before a change and ran after it
    actions: dict[str, int] = field(default_factory=dict)  # of an operator


def environment_for(folder: Path, lease: float, mutation: Mutation | None) -> dict[str, str]:
    """The environment of a run's processes. With a mutation, they import a broken copy of Treadle from the folder."""
    if mutation:
        mutation.apply(folder)
    hide_opentelemetry(folder)
    path = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "CHAOS_FOLDER": str(folder), "CHAOS_LEASE": str(lease)}


@dataclass
class Trial:
    store: str
    jobs: int
    faults: int
    seconds: float
    seed: int = 1
    lease: float = 2
    patience: float = 60  # for the work to drain, once the faults are over
    mutation: Mutation | None = None
    workflows: int = 15

    def run(self, folder: Path) -> Report:
        with ExitStack() as stack:
            site = open_site(self.store, folder, stack)
            app = declare(stack.enter_context(closing(App(site.url))))
            store, first = app.store, self.seed * self.workflows
            workflows = Workflows(app, folder, range(first, first + self.workflows))
            store.now()
            ledger.create(site.url)
            with ExitStack() as cast:
                actors, began = self._start(folder, site, cast)
                person, is_over = cast.enter_context(ThreadPoolExecutor(1)), threading.Event()
                cast.callback(is_over.set)
                attending = person.submit(self._attend, workflows, began, is_over)
                faults = self._strike(actors, site, began)
                self._drain(actors, store, workflows, attending)
                codes = {name: actor.process.poll() for name, actor in actors.items()}
            attending.result()
            workflow_problems, disturbed = workflows.problems(), workflows.disturbed()
            remains = collect(store, site.url)
        (folder / "faults").write_text("".join(f"{fault}\n" for fault in faults))
        history = journal.read(folder)
        others = {id: job for id, job in remains.jobs.items() if job.task not in TASKS}
        checker = Checker(history, faults, remains._replace(jobs=others), self.lease)
        problems = checker.problems() | workflow_problems
        if odd := [f"{name}: {code}" for name, code in codes.items() if code != (0 if name in PRODUCERS else None)]:
            problems["exit code"] = odd
        jobs = Counter(each.task for each in history.accepted if each.created)
        jobs["workflow"] = sum(each.is_started for each in workflows.all)
        crossed = {"workflows' jobs that a fault interrupted": disturbed}
        return Report(jobs, Counter(fault.kind for fault in faults), checker.reruns, problems, crossed)

    def _start(self, folder: Path, site: Site, cast: ExitStack) -> tuple[dict[str, Actor], float]:
        environment = environment_for(folder, self.lease, self.mutation)

        def start(name: str, *argv: object) -> Actor:
            actor = Actor([sys.executable, "-m", *map(str, argv)], environment, folder / f"{name}.out", site)
            return cast.enter_context(closing(actor))

        command = ["treadle", "worker", "faults.chaos.workload_with_workflows:app", "-c", 100, "--lease", self.lease]
        actors = {name: start(name, *command) for name in WORKERS}
        for actor in actors.values():
            actor.child()
        began, quota = time.monotonic(), -(-self.jobs // len(PRODUCERS))
        pace = quota, began, self.seconds, max(2, min(quota // 30, 300))
        actors |= {name: start(name, "faults.chaos.producer", name, *pace) for name in PRODUCERS}
        return actors, began

    def _strike(self, actors: dict[str, Actor], site: Site, began: float) -> list[Fault]:
        """Each target suffers its faults in turn, while the others suffer theirs."""
        if self.mutation:
            steps = freezes(self.faults, self.seconds)
        else:
            steps = draw(self.store, self.seed, self.faults, self.seconds)
        abandoned = threading.Event()

        def strike(step: Step) -> Fault | None:
            if abandoned.wait(max(0, began + step.at - time.monotonic())):
                return None
            if step.target in actors:
                return actors[step.target].suffer(step, self.lease)
            at = time.monotonic()
            site.fail()
            return Fault(step.kind, None, at, time.monotonic())

        with ExitStack() as stack:
            threads = {name: stack.enter_context(ThreadPoolExecutor(1)) for name in [*actors, "server"]}
            stack.callback(abandoned.set)
            struck = [threads[step.target].submit(strike, step) for step in steps]
            faults = [fault for each in struck if (fault := each.result())]
        time.sleep(max(0, began + self.seconds - time.monotonic()))
        return faults

    def _attend(self, workflows: Workflows, began: float, is_over: threading.Event) -> None:
        """Starts the workflows evenly through the run, and sends their signals and cancels."""
        while not is_over.wait(0.1):
            with suppress(StoreUnavailable):
                if workflows.attend(share=min(1, (time.monotonic() - began) / (0.8 * self.seconds))):
                    return

    def _drain(self, actors: dict[str, Actor], store: Store, workflows: Workflows, attending: Future[None]) -> None:
        """Waits for the work to end. Each workflow that ends renews the patience, since one thread attends to all."""
        deadline, ended = time.monotonic() + self.patience, 0
        while time.monotonic() < deadline:
            if (count := sum(each.is_over for each in workflows.all)) > ended:
                deadline, ended = time.monotonic() + self.patience, count
            has_producers = any(actors[name].process.poll() is None for name in PRODUCERS)
            if not has_producers and attending.done() and not unfinished(store):
                return
            time.sleep(0.2)
