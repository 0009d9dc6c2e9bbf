"""The jobs. Run them with `treadle worker tasks:queue`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from database import URL, Document, Session, engine
from sqlalchemy import update

from treadle import App, current_job


@asynccontextmanager
async def close_connections(queue: App) -> AsyncIterator[None]:
    yield
    await engine.dispose()


queue = App(URL, lifespan=close_connections)


@queue.task(attempts=3, timeout=600)
async def count_words(document_id: int) -> int:
    job = current_job()
    async with Session() as session:
        lines = (await session.get_one(Document, document_id)).text.splitlines()

    words = 0
    for number, line in enumerate(lines, 1):
        await asyncio.sleep(0.2)  # stands for slow work, which holds no transaction open
        words += len(line.split())
        job.progress(100 * number / len(lines), f"line {number} of {len(lines)}")

    async with Session.begin() as session:
        await session.execute(update(Document).filter_by(id=document_id).values(words=words))
        await job.acomplete(words, tx=session)
    return words
