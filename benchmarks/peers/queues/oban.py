import asyncio
from collections.abc import Iterable
from typing import Any

import uvloop
from oban import Oban, Record, worker
from oban.schema import install

from ..tally import CONCURRENCY, URL, record
from . import Arguments

SETTINGS = "async handler, queue limit 100, uvloop, psycopg's C build, results stored"

loop = uvloop.new_event_loop()
pool = loop.run_until_complete(Oban.create_pool(dsn=URL))


@worker()
class Handle:
    async def process(self, job: Any) -> Any:
        return Record(record(**job.args))


def _new(number: int, text: str, sent: float) -> Any:
    return Handle.new({"number": number, "text": text, "sent": sent})  # type: ignore[attr-defined]


client = Oban(pool=pool)


def connect() -> None:
    loop.run_until_complete(install(pool))


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    async def send() -> None:
        for job in jobs:
            await client.enqueue(_new(*job))

    loop.run_until_complete(send())


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    loop.run_until_complete(client.enqueue_many([_new(*job) for job in jobs]))


def work() -> None:
    async def run() -> None:
        async with Oban(pool=pool, queues={"default": CONCURRENCY}):
            await asyncio.Event().wait()

    loop.run_until_complete(run())
