"""The app that the workers and producers load. Its settings come from the environment."""

import asyncio
import gc
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from treadle import App, Backoff, Concurrency, Every, Ordered, Rate, Unique, current_job

from .journal import Journal
from .ledger import connect
from .rules import PERIOD, POOL, RATE

URL, FOLDER, LEASE = os.environ["CHAOS_URL"], Path(os.environ["CHAOS_FOLDER"]), float(os.environ["CHAOS_LEASE"])

app = App(URL, defaults={"attempts": 100, "backoff": Backoff.fixed(0.1)})
gc.freeze()  # or each exit would walk every module several times
gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector
journal = Journal(FOLDER, "handler")


class Planned(Exception):
    pass


@contextmanager
def logged(note: object = "-") -> Iterator[int]:
    job, stamp, how = current_job(), time.monotonic_ns(), "returned"
    journal.write(f"start {job.id} {stamp} {job.task} {job.attempt} {note} {job.queue}")
    try:
        yield stamp
    except BaseException as error:
        how = type(error).__name__ if isinstance(error, Exception | asyncio.CancelledError) else "waits"
        raise
    finally:
        journal.write(f"end {job.id} {stamp} {time.monotonic()} {how}")


@app.task
async def plain(number: int) -> int:
    with logged(number) as stamp:
        return stamp


@app.task
def slow() -> int:
    """Outlasts a lease, so only renewals keep it."""
    with logged() as stamp:
        time.sleep(2 * LEASE)
        return stamp


@app.task(limits=[Concurrency(POOL, per="key")])
def limited(key: int) -> int:
    with logged(key) as stamp:
        time.sleep(0.02)
        return stamp


@app.task(limits=[Rate(RATE, PERIOD)])
async def rated() -> int:
    with logged() as stamp:
        return stamp


@app.task(limits=[Ordered(per="line")])
async def ordered(line: int, stumbles: bool) -> int:
    with logged(line) as stamp:
        await asyncio.sleep(0.002)
        if stumbles and current_job().attempt == 1:
            raise Planned
        return stamp


@app.task(dedupe=Unique(until="finished"))
async def deduped(key: int) -> int:
    with logged(key) as stamp:
        await asyncio.sleep(0.05)
        return stamp


@app.task
async def delayed(due: float) -> int:
    with logged(due) as stamp:
        return stamp


@app.task(schedule=Every(0.5))
async def tick() -> int:
    with logged(current_job().run_at.timestamp()) as stamp:
        return stamp


@app.task
async def join(results: list[int]) -> int:
    with logged(",".join(map(str, results))) as stamp:
        return stamp


@app.task
def stepped() -> int:
    job = current_job()
    with logged() as stamp:
        journal.write(f"step {job.id} {job.step('draw', lambda: stamp)}")
        job.gather("children", [plain.prepare(0)])
        job.sleep("rest", 0.05)
        return stamp


@app.task
def book() -> int:
    job = current_job()
    with logged() as stamp, closing(connect(URL)) as tx:
        tx.execute(f"INSERT INTO ledger VALUES ('{job.id}', {stamp})")
        job.complete(stamp, tx=tx)
        tx.commit()
        return stamp
