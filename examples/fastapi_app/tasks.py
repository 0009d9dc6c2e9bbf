"""The jobs. Run them with `treadle worker tasks:queue`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from database import URL, Document, Session, engine
from sqlalchemy import update

from treadle import App, Signal, current_job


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


approval = Signal("approval", bool)


async def write_summary(document_id: int) -> str:
    async with Session() as session:
        words = (await session.get_one(Document, document_id)).text.split()[:20]
    for word in words:
        await asyncio.sleep(0.05)  # stands for a model that gives a token at a time
        current_job().emit({"word": word})
    return " ".join(words)


async def save_summary(document_id: int, summary: str) -> None:
    async with Session.begin() as session:
        await session.execute(update(Document).filter_by(id=document_id).values(summary=summary))


@queue.task(attempts=3)
async def summarize(document_id: int) -> None:
    job = current_job()
    summary = await job.astep("write", write_summary, document_id)
    job.emit({"status": "awaiting approval"})
    try:
        approved = await job.await_("review", approval, timeout=7 * 86_400)
    except TimeoutError:
        approved = False
    if approved:
        await job.astep("save", save_summary, document_id, summary)
    job.emit({"status": "published" if approved else "rejected"})
