"""These need no server and no worker, and leave the real database alone."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest
from database import Base, Session
from httpx import ASGITransport, AsyncClient
from main import app
from sqlalchemy.exc import NoResultFound
from sqlalchemy.ext.asyncio import create_async_engine
from tasks import count_words, queue

from treadle.testing import Sandbox, isolate, running_job

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    with isolate(queue) as sandbox:
        yield sandbox


@pytest.fixture
async def client(sandbox: Sandbox, tmp_path: Path) -> AsyncIterator[AsyncClient]:
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path / 'test.db'}")
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    Session.configure(bind=engine)
    async with AsyncClient(transport=ASGITransport(app), base_url="http://test") as client:
        yield client
    await engine.dispose()


async def test_a_document_is_counted_later(client: AsyncClient, sandbox: Sandbox) -> None:
    links = (await client.post("/documents", json={"text": "one two"})).json()
    assert [job.args for job in sandbox.enqueued(count_words)] == [{"document_id": 1}]
    assert (await client.get(links["document"])).json()["words"] is None

    assert await sandbox.adrain() == 1
    assert (await client.get(links["document"])).json()["words"] == 2


async def test_the_stream_ends_with_the_result(client: AsyncClient, sandbox: Sandbox) -> None:
    links = (await client.post("/documents", json={"text": "one two"})).json()

    stream, _ = await asyncio.gather(client.get(links["progress"]), sandbox.adrain())

    last = json.loads(stream.text.rpartition("data: ")[2])
    assert last == {"state": "completed", "percent": 100, "words": 2}
    for id in "unknown", "too-long" * 100:
        assert (await client.get(f"/progress/{id}")).status_code == 404


async def test_each_line_is_reported(client: AsyncClient) -> None:
    await client.post("/documents", json={"text": "one\ntwo three"})

    with running_job() as job:
        assert await count_words.fn(1) == 3

    assert job.reports == [(50, "line 1 of 2"), (100, "line 2 of 2")]


async def test_an_error_is_retried(client: AsyncClient, sandbox: Sandbox) -> None:
    job = await count_words.aenqueue(1)
    with pytest.raises(NoResultFound):
        await sandbox.adrain()
    await client.post("/documents", json={"text": "late"})

    sandbox.advance(3600)
    await sandbox.adrain()

    assert await job.aresult(timeout=0) == 1


async def test_a_summary_is_streamed_and_waits_for_approval(client: AsyncClient, sandbox: Sandbox) -> None:
    await client.post("/documents", json={"text": "one two"})
    links = (await client.post("/documents/1/summary")).json()
    await sandbox.adrain()
    assert (await client.get("/documents/1")).json()["summary"] is None

    assert (await client.post(links["approval"], json={"approved": True})).status_code == 204
    assert (await client.post(links["approval"], json={"approved": False})).status_code == 409
    stream, _ = await asyncio.gather(client.get(links["output"], headers={"Last-Event-ID": "1"}), sandbox.adrain())

    assert re.findall("^id: (.*)", stream.text, re.MULTILINE) == ["2", "3", "4"]
    assert [json.loads(data) for data in re.findall("^data: (.*)", stream.text, re.MULTILINE)] == [
        {"attempt": 1, "word": "two"},
        {"attempt": 1, "status": "awaiting approval"},
        {"attempt": 1, "status": "published"},
        "completed",
    ]
    assert (await client.get("/documents/1")).json()["summary"] == "one two"


async def test_a_summary_that_nobody_reviews_is_rejected(client: AsyncClient, sandbox: Sandbox) -> None:
    await client.post("/documents", json={"text": "one"})
    links = (await client.post("/documents/1/summary")).json()
    await sandbox.adrain()

    sandbox.advance(7 * 86_400)
    await sandbox.adrain()

    assert "rejected" in (await client.get(links["output"])).text
    assert (await client.get(links["output"], headers={"Last-Event-ID": "x"})).status_code == 422


async def test_the_dashboard_is_for_the_admin(client: AsyncClient, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("ADMIN_PASSWORD", raising=False)
    assert (await client.get("/admin/queue/", auth=("admin", ""))).status_code == 403

    monkeypatch.setenv("ADMIN_PASSWORD", "right")
    assert (await client.get("/admin/queue/")).status_code == 401
    assert (await client.get("/admin/queue/", auth=("admin", "wrong"))).status_code == 401
    assert (await client.get("/admin/queue/", auth=("admin", "right"))).status_code == 200
