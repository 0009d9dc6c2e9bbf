"""How cost grows, and the footprint. Each drain has a new namespace, so that none waits for a clean-up."""

import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

import psutil
from measures import BATCH, CONCURRENCY, Add, fill, server_cpu_seconds, supervisor
from workload import add_async

from treadle import App, Job

UNSERVED = 500  # tasks in a crowd that the worker does not run


class Drained(NamedTuple):
    rate: float  # jobs a second
    server_cpu: float  # microseconds a job, or 0 unless the benchmark started a server
    memory: float  # the peak megabytes of the largest process


class Site:
    """A namespace, and an app that declares that many tasks."""

    def __init__(self, tasks: int) -> None:
        self.namespace = f"treadle_benchmark_{secrets.token_hex(4)}"
        self.app = App(namespace=self.namespace)
        self._completed = 0
        self.names = [add_async.name, *(f"other_{number}" for number in range(1, tasks))]
        self.tasks: list[Add] = [self.app.task(name=name)(_add) for name in self.names]

    def crowd(self, jobs: int) -> None:
        """Adds jobs that its worker cannot take, a quarter each finished, future, paused and of other tasks."""
        task = self.tasks[0]
        self.drain(jobs - jobs // 4 * 3)
        self.app.queue("paused").pause()
        for each in task.using(delay=86_400), task.using(queue="paused"):
            fill(each, jobs // 4, self.app)
        for number in range(UNSERVED):
            fill(self.app.task(name=f"unserved_{number}")(_add), (jobs // 4 + number) // UNSERVED, self.app)

    def drain(self, jobs: int, *, spread: bool = False) -> float:
        """Jobs a second on an embedded worker. They are of the first task, or `spread` over all in turn."""
        first, last = self._fill(self.tasks if spread else self.tasks[:1], jobs)
        with self.app.worker(concurrency=CONCURRENCY, tasks=self.names):
            last.result(timeout=3600)
        return self._checked_rate(first, jobs)

    def drain_supervised(self, jobs: int, processes: int = 1) -> Drained:
        first, _ = self._fill(self.tasks[:1], jobs)
        before, peak = server_cpu_seconds(), 0
        environment = {**os.environ, "BENCHMARK_NAMESPACE": self.namespace}
        with supervisor("--until-empty", f"--processes={processes}", environment=environment) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    parent = psutil.Process(process.pid)
                    peak = max(peak, *(each.memory_info().rss for each in (parent, *parent.children(recursive=True))))
                time.sleep(0.1)
        cpu = server_cpu_seconds() - before
        return Drained(self._checked_rate(first, jobs), cpu / jobs * 1e6, peak / 1e6)

    def redis_bytes(self, jobs: int) -> float:
        """What the server keeps for each finished job."""

        def used() -> int:
            memory = self.app.store.client.info("memory")
            return int(memory["used_memory"] - memory["mem_not_counted_for_evict"] - memory["mem_clients_normal"])

        self.drain(10)  # loads the scripts
        before = used()
        self.drain(jobs)
        return (used() - before) / jobs

    def _fill(self, tasks: Sequence[Add], jobs: int) -> tuple[Job[int], Job[int]]:
        """Returns the first job and the last."""
        first = last = tasks[0].enqueue(0, 1)
        for start in range(1, jobs, BATCH):
            numbers = range(start, min(start + BATCH, jobs))
            last = self.app.enqueue_many([tasks[number % len(tasks)].prepare(number, 1) for number in numbers])[-1]
        return first, last

    def _checked_rate(self, first: Job[int], jobs: int) -> float:
        """From the first start to the last finish, on the store's clock."""
        completed = self.app.jobs.filter(state="completed")
        self._completed += jobs
        if completed.count() != self._completed:
            sys.exit(f"{self._completed} jobs should have completed, but {completed.count()} did.")
        latest = islice(completed, BATCH)
        moments = list(filter(None, (first.info().started_at, *(info.finished_at for info in latest))))
        return jobs / (max(moments) - min(moments)).total_seconds()


@contextmanager
def site(tasks: int = 1, *, tidy: bool) -> Iterator[Site]:
    """Removing jobs is slower than running them, and a store that is about to be deleted need not be `tidy`."""
    new = Site(tasks)
    with closing(new.app):
        try:
            yield new
        finally:
            if tidy:
                new.app.jobs.remove()


def import_milliseconds(rounds: int) -> float:
    code = "import time; started = time.perf_counter(); import treadle; print(time.perf_counter() - started)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(rounds)]
    return statistics.median(times) * 1000


async def _add(a: int, b: int) -> int:
    return a + b
