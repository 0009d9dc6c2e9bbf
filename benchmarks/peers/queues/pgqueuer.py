import json
from collections.abc import Iterable

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from ..tally import CONCURRENCY, URL, record
from . import Arguments

SETTINGS = "async handler, batch 100, no cap on concurrency, asyncpg, uvloop, durable tables, no results"


async def open_queries() -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(URL)))


loop = uvloop.new_event_loop()
queries = loop.run_until_complete(open_queries())


async def handle(job: Job) -> None:
    record(*json.loads(job.payload))


def connect() -> None:
    loop.run_until_complete(queries.install())


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    async def send() -> None:
        for job in jobs:
            await queries.enqueue("handle", json.dumps(job).encode())

    loop.run_until_complete(send())


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    payloads = [json.dumps(job).encode() for job in jobs]
    loop.run_until_complete(queries.enqueue(["handle"] * len(payloads), payloads, [0] * len(payloads)))


def work() -> None:
    async def run() -> None:
        manager = QueueManager(queries)
        manager.entrypoint("handle")(handle)
        await manager.run(batch_size=CONCURRENCY)

    loop.run_until_complete(run())
