from collections.abc import Iterable

from huey import SqliteHuey

from ..tally import SQLITE_PATH, record
from . import Arguments

SETTINGS = "def handler, 1 thread, 1 ms poll, results stored; syncs each commit, but deletes a job before it runs"

huey = SqliteHuey(filename=SQLITE_PATH, fsync=True)
handle = huey.task()(record)


def connect() -> None:
    huey.pending_count()


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    for job in jobs:
        handle(*job)


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    handle.map(jobs)


def work() -> None:
    huey.create_consumer(workers=1, periodic=False, initial_delay=0.001, max_delay=0.001, backoff=1).run()
