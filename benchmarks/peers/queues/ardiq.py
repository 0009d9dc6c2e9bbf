from collections.abc import Iterable

import uvloop
from ardiq import Ardiq

from ..tally import CONCURRENCY, URL, record
from . import Arguments

SETTINGS = "async handler, concurrency 100, prefetch 200, uvloop, results stored"

loop = uvloop.new_event_loop()
app = Ardiq(URL, concurrency=CONCURRENCY, prefetch=2 * CONCURRENCY)


@app.task()
async def handle(number: int, text: str, sent: float) -> int:
    return record(number, text, sent)


def connect() -> None:
    async def ask() -> None:
        await app.queue_size()

    loop.run_until_complete(ask())


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    async def send() -> None:
        for job in jobs:
            await handle.enqueue(*job)

    loop.run_until_complete(send())


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    loop.run_until_complete(app.enqueue_many([handle.prepare(*job) for job in jobs]))


def work() -> None:
    loop.run_until_complete(app.run())
