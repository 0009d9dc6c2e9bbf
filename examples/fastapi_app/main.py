"""The web app. Run it with `uvicorn main:app`."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from database import Base, Document, Session, engine
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Request
from fastapi.security import HTTPBasic
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from tasks import approval, count_words, queue, summarize

from treadle import InvalidOption, Job, JobNotFound
from treadle.web import dashboard


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await queue.amigrate()  # an enqueue in a transaction never creates Treadle's tables
    yield
    await queue.aclose()
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def transaction() -> AsyncIterator[AsyncSession]:
    async with Session.begin() as session:
        yield session


# This scope commits before the response is sent, so a client never learns of a job that does not exist.
Transaction = Annotated[AsyncSession, Depends(transaction, scope="function")]


@app.post("/documents", status_code=202)
async def add_document(text: Annotated[str, Body(embed=True, max_length=10_000)], tx: Transaction) -> dict[str, str]:
    tx.add(document := Document(text=text))
    await tx.flush()  # gives it an id
    job = await count_words.using(tx=tx).aenqueue(document.id)
    return {"document": f"/documents/{document.id}", "progress": f"/progress/{job.id}"}


@app.get("/documents/{id}")
async def read_document(id: Annotated[int, Path(ge=1, lt=2**31)], tx: Transaction) -> dict[str, str | int | None]:
    if (document := await tx.get(Document, id)) is None:
        raise HTTPException(404, "No such document")
    return {"text": document.text, "words": document.words, "summary": document.summary}


class Progress(BaseModel):
    state: str
    percent: float
    words: int | None


async def find_job(id: str) -> Job[int]:
    """A dependency, since it is too late for a 404 once the stream has begun."""
    try:
        job = count_words.job(id)
        await job.ainfo()
    except (InvalidOption, JobNotFound):
        raise HTTPException(404, "No such job") from None
    return job


@app.get("/progress/{id}", response_class=EventSourceResponse)
async def follow(job: Annotated[Job[int], Depends(find_job)]) -> AsyncIterator[Progress]:
    async for info in job.watch():
        percent = 100 if info.state == "completed" else info.progress or 0
        yield Progress(state=info.state, percent=percent, words=info.result)


@app.post("/documents/{id}/summary", status_code=202)
async def start_summary(id: Annotated[int, Path(ge=1, lt=2**31)], tx: Transaction) -> dict[str, str]:
    await read_document(id, tx)  # for its 404
    job = await summarize.using(tx=tx).aenqueue(id)
    return {"output": f"/summaries/{job.id}/output", "approval": f"/summaries/{job.id}/approval"}


async def find_summary(id: str) -> Job[None]:
    try:
        job = summarize.job(id)
        await job.ainfo()
    except (InvalidOption, JobNotFound):
        raise HTTPException(404, "No such job") from None
    return job


Summary = Annotated[Job[None], Depends(find_summary)]


@app.get("/summaries/{id}/output", response_class=EventSourceResponse)
async def stream_summary(
    job: Summary, last_event_id: Annotated[int, Header(ge=0, lt=2**53)] = 0
) -> AsyncIterator[ServerSentEvent]:
    async for each in job.output(after=last_event_id):
        yield ServerSentEvent(id=str(each.cursor), data={"attempt": each.attempt, **each.value})
    yield ServerSentEvent(event="end", data=(await job.ainfo()).state)


@app.post("/summaries/{id}/approval", status_code=204)
async def review(job: Summary, approved: Annotated[bool, Body(embed=True)]) -> None:
    if not await job.asend(approval, approved, id="review"):  # the id makes a second click do nothing
        raise HTTPException(409, "This summary can no longer be reviewed")


async def is_admin(request: Request) -> bool:
    password = os.environ.get("ADMIN_PASSWORD")
    if not password:
        return False
    given = await HTTPBasic()(request)
    if given and secrets.compare_digest(f"{given.username}:{given.password}".encode(), f"admin:{password}".encode()):
        return True
    raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})  # the browser asks again


app.mount("/admin/queue", dashboard(queue, authorize=is_admin))
