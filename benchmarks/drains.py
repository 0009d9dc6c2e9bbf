"""Drains one of the feature apps under real workers, and checks that every job ran once."""

import os
import secrets
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from delay import delayed
from feature_apps import KEYS, declare
from run_log import RunLog
from workers import cpu_seconds, descendants, running, treadle_worker

from treadle import App

BATCH = 1000


@dataclass(frozen=True)
class Drain:
    """What a drain took. CPU is in microseconds a job."""

    rate: float  # jobs a second, from the first handler's start to the last one's end
    busy_slots: float  # the handlers that ran at once, on average
    worker_cpu: float
    server_cpu: float  # 0 unless the benchmark started a server


def drain(url: str, folder: Path, case: str, jobs: int, *options: str, delay: float = 0, workers: int = 1) -> Drain:
    """Enqueues the jobs, and then runs them under `treadle worker` with the options."""
    namespace = f"bench_{secrets.token_hex(4)}"
    log = RunLog.create(folder / "runs", jobs)
    with closing(App(url, namespace=namespace)) as app, delayed(url, delay) as distant:
        tasks = declare(app, case, log)
        if workers > 1:  # or the first to start would have a lead
            app.queue("default").pause()
        for first in range(0, jobs, BATCH):
            numbers = range(first, min(first + BATCH, jobs))
            app.enqueue_many([tasks[number % len(tasks)].prepare(number, f"key-{number % KEYS}") for number in numbers])
        environment = {"TREADLE_URL": distant, "BENCH_CASE": case, "BENCH_NAMESPACE": namespace}
        with running(folder, environment, treadle_worker("feature_apps:app", *options), count=workers) as started:
            if workers > 1:
                started.wait_until(lambda: len(app.workers()) == workers, "the workers to start", every=0.1)
                started.wait_until(started.are_idle, "their children to start")
                app.queue("default").resume()
            started.wait_until(lambda: log.count(0) < jobs, "the first job", every=0.005)
            ours, everyone = started.pids(), descendants(os.getpid())
            before, left = cpu_seconds(everyone), log.count(0)
            started.wait_for_all(log)
            after = cpu_seconds(everyone | descendants(os.getpid()))
            completed = app.jobs.filter(state="completed")
            started.wait_until(lambda: completed.count() == jobs, f"all {jobs} jobs to complete")
    seconds = log.seconds()
    cpu = {pid: (used - before.get(pid, 0)) / left * 1e6 if left else 0 for pid, used in after.items()}
    return Drain(
        rate=jobs / seconds,
        busy_slots=sum(end - start for start, end in zip(log.starts, log.ends, strict=True)) / seconds,
        worker_cpu=sum(used for pid, used in cpu.items() if pid in ours),
        server_cpu=sum(used for pid, used in cpu.items() if pid not in ours),
    )
