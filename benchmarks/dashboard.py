"""Times the dashboard's pages over a crowded store: `PYTHONPATH=tests python benchmarks/dashboard.py [STORE]`."""

import argparse
import logging
import secrets
import statistics
import tempfile
import time
from contextlib import closing

from starlette.testclient import TestClient
from support.servers.shared import shared as servers

from treadle import App, Ordered, current_job
from treadle.web import dashboard

BATCH, ROUNDS = 5000, 9


def crowd(app: App, jobs: int) -> str:
    """2% have failed, 2% have completed, 100 keys are blocked, and the rest wait. Returns one job's id."""

    @app.task(name="work", attempts=1)
    async def work(number: int) -> None:
        if number % 2:
            raise ValueError(number)

    @app.task(name="ordered", attempts=1, limits=[Ordered(per="key")])
    async def ordered(key: int) -> None:
        raise KeyError(key)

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
    ran = jobs // 25
    app.enqueue_many(ordered.prepare(number % 100) for number in range(300))
    middle = app.enqueue_many(work.prepare(number) for number in range(ran))[ran // 2]
    with app.worker(concurrency=200):
        while app.stats().total_failed + app.stats().total_completed < ran + 101:
            time.sleep(0.1)
    for start in range(ran + 300, jobs, BATCH):
        task = work.using(queue=f"queue-{start // BATCH % 10}")
        app.enqueue_many(task.prepare(number) for number in range(start, min(start + BATCH, jobs)))
    return middle.id


def measure(app: App, id: str) -> None:
    searches = "", "?state=failed", "?queue=queue-3&task=work", f"?after={id}", '?args={"number":-1}', "?error=OSError"
    others = (
        f"/jobs/{id}",
        "/tasks?span=30d",
        "/task?name=work",
        "/jobs/long",
        "/failures",
        "/limits",
        "/workers",
        "/schedules",
        "/schedules?show=overdue",
        "/topics",
        "/metrics",
    )
    questions = "/confirm?action=retry", '/confirm?action=remove&args={"number":-1}'
    with TestClient(dashboard(app, authorize=lambda request: True)) as client:
        for path in "/", *(f"/jobs{each}" for each in searches), *others, *questions:
            times = []
            for _ in range(ROUNDS):
                began = time.perf_counter()
                client.get(path).raise_for_status()
                times.append((time.perf_counter() - began) * 1000)
            print(f"{path.replace(id, 'ID'):32} median {statistics.median(times):4.0f} ms, worst {max(times):4.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", choices=["sqlite", "postgres", "redis"], default="sqlite")
    parser.add_argument("--jobs", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(servers):
        url = f"sqlite:///{folder}/jobs.db" if options.store == "sqlite" else servers.url(options.store)
        with closing(App(url, namespace=f"treadle_benchmark_{secrets.token_hex(4)}")) as app:
            id = crowd(app, options.jobs)
            print(f"{app.jobs.count():,} jobs on {options.store}")
            measure(app, id)


if __name__ == "__main__":
    main()
