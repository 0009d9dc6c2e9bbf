import asyncio
from collections.abc import Iterable
from typing import Any

import uvloop
from bullmq import Queue, Worker

from ..tally import CONCURRENCY, URL, record
from . import Arguments

SETTINGS = "async handler, concurrency 100, uvloop, hiredis, addBulk, results stored"

loop = uvloop.new_event_loop()
asyncio.set_event_loop(loop)
queue = Queue("bench", {"connection": URL})


async def handle(job: Any, token: str) -> int:
    return record(*job.data)


def connect() -> None:
    loop.run_until_complete(queue.getJobCounts("waiting"))


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    async def send() -> None:
        for job in jobs:
            await queue.add("handle", job)

    loop.run_until_complete(send())


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    loop.run_until_complete(queue.addBulk([{"name": "handle", "data": job} for job in jobs]))


def work() -> None:
    async def run() -> None:
        await Worker("bench", handle, {"connection": URL, "concurrency": CONCURRENCY, "autorun": False}).run()

    loop.run_until_complete(run())
