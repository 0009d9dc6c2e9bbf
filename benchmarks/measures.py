"""One function for each figure. Each starts with no jobs, and checks that every job it made ran."""

import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil
from workload import app, hourly, read_clock, total

from treadle import App, Call, Task

Add = Task[[int, int], int]

CONCURRENCY = 100
BATCH = 1000


def bulk_enqueue(task: Add, jobs: int) -> float:
    started = time.perf_counter()
    fill(task, jobs)
    return _checked_rate(task, jobs, time.perf_counter() - started)


def single_enqueue(task: Add, jobs: int) -> float:
    started = time.perf_counter()
    for number in range(jobs):
        task.enqueue(number, 1)
    return _checked_rate(task, jobs, time.perf_counter() - started)


def drain_embedded(task: Add, jobs: int) -> float:
    fill(task, jobs)
    _drain()
    return jobs / _check_and_clear(task, jobs)


@contextmanager
def parked(jobs: int, keys: int) -> Iterator[float]:
    """Keeps that many jobs behind spent rate limits. Gives the seconds that a worker took to set them aside."""
    run = secrets.token_hex(4)  # a spent limit outlives its jobs
    _fill_hourly([f"{run}-{key}" for key in range(keys)])
    _drain()
    hourly.jobs.remove()
    _fill_hourly([f"{run}-{number % keys}" for number in range(jobs)])
    last = read_clock.using(priority=1).enqueue()  # a claim reaches it only after all the others
    started = time.time()
    with app.worker(concurrency=CONCURRENCY):
        seconds = last.result(timeout=3600) - started
    last.remove()
    yield seconds
    if (left := hourly.jobs.filter(state="ready").remove()) != jobs:
        sys.exit(f"{jobs} jobs should have stayed parked, but {left} did.")


def drain_free(on: App, task: Add, jobs: int) -> tuple[float, float]:
    """Jobs a second, and the microseconds of CPU for each, with that of a server which the benchmark started."""
    fill(task, jobs - 1, on)
    last = task.enqueue(jobs - 1, 1)
    before = _own_cpu_seconds()
    with on.worker(concurrency=CONCURRENCY):  # `until_empty` would wait for the parked jobs
        last.result(timeout=3600)
    cpu = _own_cpu_seconds() - before
    return jobs / _check_and_clear(task, jobs), cpu / jobs * 1e6


def fan_in(task: Add, width: int) -> float:
    def build() -> Call[int]:
        return total.prepare([task.prepare(number, 1).future_result for number in range(width)])

    return _graph_seconds(build, jobs=width + 1, expected=width * (width + 1) // 2)


def pick_up(samples: int) -> tuple[float, float]:
    """The median and the 95th percentile of the milliseconds from calling `enqueue` to the handler's first line."""
    waits = []
    with _idle_supervisor():
        for number in range(samples):
            time.sleep(0.1 + number % 10 * 0.0113)  # uneven, so as not to keep step with a poll
            sent = time.time()
            job = read_clock.enqueue()
            time.sleep(0.05)  # leaves the store to the worker
            waits.append((job.result(timeout=60) - sent) * 1000)
    return statistics.median(waits), statistics.quantiles(waits, n=20, method="inclusive")[-1]


def idle_cpu(seconds: float) -> float:
    """The percentage of one core that a supervisor and its children use together."""
    with _idle_supervisor() as process:
        parent = psutil.Process(process.pid)
        family = [parent, *parent.children(recursive=True)]
        before = _cpu_seconds(family)
        time.sleep(seconds)
        return (_cpu_seconds(family) - before) / seconds * 100


def _graph_seconds(build: Callable[[], Call[int]], jobs: int, expected: int) -> float:
    """From preparing the first call to holding the last one's result."""
    with app.worker(concurrency=CONCURRENCY, poll=60):  # so that a link which waits for a poll shows
        warm_up = total.enqueue([total.prepare([]).future_result])
        warm_up.result(timeout=3600)
        started = time.perf_counter()
        result = build().enqueue().result(timeout=3600)
        seconds = time.perf_counter() - started
    completed = app.jobs.filter(state="completed").count() - 2  # less the warm-up
    if (result, completed) != (expected, jobs):
        sys.exit(f"{jobs} jobs should have given {expected}, but {completed} gave {result}.")
    app.jobs.remove()
    return seconds


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


def _own_cpu_seconds() -> float:
    return time.process_time() + server_cpu_seconds()


def server_cpu_seconds() -> float:
    """Of this process's living children."""
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def _fill_hourly(keys: list[str]) -> None:
    for first in range(0, len(keys), BATCH):
        app.enqueue_many(map(hourly.prepare, keys[first : first + BATCH]))


def fill(task: Add, jobs: int, on: App = app) -> None:
    for first in range(0, jobs, BATCH):
        on.enqueue_many([task.prepare(number, 1) for number in range(first, min(first + BATCH, jobs))])


def _drain() -> None:
    app.worker(concurrency=CONCURRENCY).run(until_empty=True)


def _checked_rate(task: Add, jobs: int, seconds: float) -> float:
    _drain()
    _check_and_clear(task, jobs)
    return jobs / seconds


def _check_and_clear(task: Add, jobs: int) -> float:
    """Returns the seconds from the first start to the last finish, on the store's clock."""
    numbers = []
    moments: list[datetime] = []
    for info in task.jobs:
        if (info.state, info.attempt, info.result) != ("completed", 1, info.args["a"] + 1):
            sys.exit(f"Job {info.id} is {info.state} after attempt {info.attempt}, with the result {info.result}.")
        numbers.append(info.args["a"])
        moments += filter(None, (info.started_at, info.finished_at))
    if sorted(numbers) != list(range(jobs)):
        sys.exit(f"{jobs} different jobs were enqueued, but the {len(numbers)} that ran are not those.")
    task.jobs.remove()
    return (max(moments) - min(moments)).total_seconds()


@contextmanager
def supervisor(*options: str, environment: dict[str, str] | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    treadle = Path(sys.executable).with_name("treadle")
    command = [str(treadle), "worker", "workload:app", "--concurrency", str(CONCURRENCY), *options]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.terminate()
            if process.wait():
                log.seek(0)
                sys.exit(f"treadle worker exited with {process.returncode}:\n{log.read()[-4000:]}")


@contextmanager
def _idle_supervisor() -> Iterator["subprocess.Popen[bytes]"]:
    with supervisor() as process:
        read_clock.enqueue().result(timeout=60)
        time.sleep(1)
        yield process
    read_clock.jobs.remove()
