from collections.abc import Iterable

from taskito import Queue

from ..tally import CONCURRENCY, SQLITE_PATH, record
from . import Arguments

SETTINGS = "async handler, 100 workers, batch 100, 1 ms poll, results stored; does not sync each commit"

queue = Queue(SQLITE_PATH, workers=CONCURRENCY, scheduler_batch_size=CONCURRENCY, scheduler_poll_interval_ms=1)


@queue.task(name="handle")
async def handle(number: int, text: str, sent: float) -> int:
    return record(number, text, sent)


def connect() -> None:
    queue.stats()


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    for job in jobs:
        handle.delay(*job)


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    queue.enqueue_many("handle", list(jobs))


def work() -> None:
    queue.run_worker()
