"""Times the dashboard's pages over a crowded store: `PYTHONPATH=tests python benchmarks/dashboard.py [STORE]`."""

import argparse
import logging
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import closing

from starlette.testclient import TestClient
from support.servers.shared import shared as servers

from treadle import App, Concurrency, Ordered, current_job
from treadle.web import dashboard

BATCH, ROUNDS, TARGET_MS = 2000, 5, 300


def crowd(app: App, jobs: int) -> None:
    """Fills the store. docs/dashboard.md says with what."""

    @app.task(name="work", attempts=1)
    async def work(number: int) -> None:
        if number % 2:
            raise ValueError(number)

    @app.task(name="ordered", attempts=1, limits=[Ordered(per="key")])
    async def ordered(key: int) -> None:
        raise KeyError(key)

    @app.task(name="limited", limits=[Concurrency(2, per="customer", name="customers")])
    async def limited(customer: int) -> None: ...

    @app.task(name="join")
    async def join(results: list[None]) -> None: ...

    @app.task(name="long", logs=True)
    def long() -> None:
        job = current_job()
        for number in range(10_000):
            job.step(f"step-{number}", int)
        for number in range(10_000):
            job.emit(number)
            logging.getLogger("benchmark").info("line %d", number)

    long.using(id="long").enqueue()
    app.worker().run(until_empty=True)
    logging.disable()  # only now, since the long job's log is part of its page
    ran, held = jobs // 25, jobs // 100
    app.limit("customers").pause()
    for start in range(0, held, BATCH):
        app.enqueue_many(limited.prepare(number % 1000) for number in range(start, min(start + BATCH, held)))
    app.enqueue_many(ordered.prepare(number % 100) for number in range(300))
    work.using(id="old").enqueue(1)
    for start in range(0, ran, BATCH):
        app.enqueue_many(work.prepare(number) for number in range(start, min(start + BATCH, ran)))
    with app.worker(concurrency=200):
        while (stats := app.stats()).total_failed + stats.total_completed < ran + 102:
            time.sleep(0.1)
    app.jobs.filter(task="work", state="failed").archive()
    app.enqueue_many(work.prepare(1) for _ in range(1000))
    with app.worker(concurrency=200):
        while app.stats().total_failed < ran // 2 + 1101:
            time.sleep(0.1)
    app.limit("customers").resume()
    join.using(id="graph").enqueue([work.prepare(number).future_result for number in range(1000)])
    for number in range(200):
        app.schedules.add(f"schedule-{number}", work.prepare(number), "* * * * *")
    for turn, start in enumerate(range(app.jobs.count(), jobs, BATCH)):
        task = (work if turn % 7 else limited).using(queue=f"queue-{turn % 10}")
        app.enqueue_many(task.prepare(number % 10_000) for number in range(start, min(start + BATCH, jobs)))


def paths(app: App) -> list[str]:
    """The address of each page, and of its costlier forms."""
    then = f"{app.job('old').info().enqueued_at:%Y-%m-%dT%H:%M:%S}"
    searches = (
        "",
        "state=failed",
        "state=failed&archived=no",
        "queue=queue-3&task=work",
        "queue=queue-3&task=ordered",
        "after=old",
        "args=number=-1",
        "task=limited&args=customer=4711",
        "error=OSError",
        f"until={then}",
        f"since={then}&until={then}&args=number=-1",
    )
    questions = "retry", "cancel", "remove&args=number=-1", "move&queue=queue-3", f"remove&until={then}"
    return [
        "/",
        *(f"/jobs?{each}" for each in searches),
        *(f"/jobs/{id}" for id in ("old", "long", "graph")),
        *(f"/confirm?action={each}" for each in questions),
        "/tasks?span=30d",
        "/task?name=work&span=30d",
        "/failures",
        "/limits",
        "/limits?name=customers",
        "/limits/change?name=customers",
        "/workers",
        "/schedules",
        "/schedules?show=overdue",
        "/topics",
        "/metrics",
    ]


def measure(app: App) -> float:
    """Prints each page's times, and returns the highest median."""
    medians = []
    with TestClient(dashboard(app, authorize=lambda request: True)) as client:
        for path in paths(app):
            times = []
            for _ in range(ROUNDS):
                began = time.perf_counter()
                client.get(path).raise_for_status()
                times.append((time.perf_counter() - began) * 1000)
            medians.append(statistics.median(times))
            print(f"median {medians[-1]:4.0f} ms, worst {max(times):4.0f} ms  {path}")
    return max(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", choices=["sqlite", "postgres", "redis"], default="sqlite")
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--url", help="A store to use instead. It is filled once and kept, for the next run.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(servers):
        url = options.url or (
            f"sqlite:///{folder}/jobs.db" if options.store == "sqlite" else servers.url(options.store)
        )
        namespace = f"treadle_benchmark_{'kept' if options.url else secrets.token_hex(4)}"
        with closing(App(url, namespace=namespace)) as app:
            if not app.jobs.count():
                crowd(app, options.jobs)
        with closing(App(url, namespace=namespace)) as app:  # with no task's code, as under `--store`
            print(f"{app.jobs.count():,} jobs")
            if measure(app) >= TARGET_MS:
                sys.exit(f"A page took {TARGET_MS} ms or more.")


if __name__ == "__main__":
    main()
