"""Measures how soon one thing follows another, under `treadle worker -c 100`."""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

from by_store import Measure, Setting, main
from delay import delayed
from latency_app import GO, Tasks
from run_log import RunLog
from workers import PATIENCE, Workers, running, treadle_worker

from treadle import App, Every


@contextmanager
def _site(
    setting: Setting, jobs: int = 1
) -> Iterator[tuple[Tasks, RunLog, Callable[[], AbstractContextManager[Workers]]]]:
    """Gives tasks in a new namespace, their log, and a way to run a worker. Only the worker is across the delay."""
    namespace = f"bench_{secrets.token_hex(4)}"
    log = RunLog.create(setting.folder / "runs", jobs)
    with closing(App(setting.url, namespace=namespace)) as app, delayed(setting.url, setting.delay) as distant:
        environment = {"TREADLE_URL": distant, "BENCH_NAMESPACE": namespace}
        command = treadle_worker("latency_app:app", "--concurrency=100")
        yield Tasks(app, log), log, partial(running, setting.folder, environment, command)


def _pauses(setting: Setting) -> list[float]:
    """Returns seconds to wait before each sample: uneven, so as not to keep step with a poll."""
    return [0.03 + number % 10 * 0.00413 for number in range(setting.scaled(20))]


def send_to_next_line(setting: Setting) -> float:
    waits = []
    with _site(setting) as (tasks, _, worker), worker() as started:
        pauses = _pauses(setting)
        jobs = [tasks.resume.enqueue() for _ in pauses]
        waiting = tasks.app.jobs.filter(state="waiting")
        started.wait_until(lambda: waiting.count() == len(jobs), "the jobs to wait")
        for job, pause in zip(jobs, pauses, strict=True):
            time.sleep(pause)
            waits.append(time.monotonic())
            job.send(GO, True)
        time.sleep(0.05)  # leaves the store to the worker
        return median(job.result(timeout=PATIENCE) - sent for job, sent in zip(jobs, waits, strict=True)) * 1000


def end_to_result(setting: Setting) -> float:
    waits = []
    with _site(setting) as (tasks, _, worker), worker():
        tasks.end_after.enqueue(0).result(timeout=PATIENCE)
        for pause in _pauses(setting):
            ended = tasks.end_after.enqueue(pause).result(timeout=PATIENCE)
            waits.append(time.monotonic() - ended)
    return median(waits) * 1000


def chain_link(setting: Setting) -> float:
    with _site(setting, setting.scaled(200)) as (tasks, log, worker):
        link = tasks.record.prepare(0)
        for _ in range(log.jobs - 1):
            link = tasks.record.prepare(link.future_result)
        link.enqueue()
        with worker() as started:
            started.wait_for_all(log)
    return log.seconds() / (log.jobs - 1) * 1000


def schedules_due_together(setting: Setting) -> float:
    """Returns the seconds from when a worker that finds them all due imports its app until the last job has run."""
    with _site(setting, setting.scaled(10_000)) as (tasks, log, worker):

        def add(number: int) -> None:
            soon = datetime.now(UTC) + timedelta(seconds=0.5)
            tasks.app.schedules.add(f"schedule-{number}", tasks.record.prepare(number), Every(3600, start=soon))

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(add, range(log.jobs)))
        time.sleep(0.5)
        with worker() as started:
            started.wait_for_all(log)
    return max(log.ends) - min(map(float, (setting.folder / "imported").read_text().split()))


MEASURES = {
    "send": Measure("From `send` to the waiting job's next line", "ms", send_to_next_line),
    "result": Measure("From a handler's end to `result()`", "ms", end_to_result),
    "chain": Measure("A link of a chain", "ms", chain_link),
    "schedules": Measure("10,000 schedules due together, to the last job", "s", schedules_due_together, once=True),
}

if __name__ == "__main__":
    main(__doc__, MEASURES, delay=0)
