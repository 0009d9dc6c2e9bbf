import asyncio
import re
import sqlite3
import sys
from contextlib import closing, suppress

import psycopg
import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from treadle import App, IncompatibleStore, InvalidOption, LeaseLost, QueueFull, current_job

from .drivers import ASYNC, CASES, Rollback, with_async_session, with_psycopg, with_sqlite3

each_driver = pytest.mark.parametrize(("backend", "driver"), CASES, indirect=["backend"])
each_database = pytest.mark.parametrize(
    ("backend", "driver"), [("sqlite", with_sqlite3), ("postgres", with_psycopg)], indirect=["backend"]
)
AWKWARD = "100% 'sure'? $1 :name %s \\ \0"


@each_driver
def test_a_job_exists_only_once_its_transaction_commits(backend, driver, app, echo):
    async def main():
        with suppress(Rollback):
            async with driver(backend.url) as tx:
                await echo.using(tx=tx).aenqueue("undone")
                raise Rollback
        async with driver(backend.url) as tx:
            calls = [echo.prepare("b"), echo.prepare("c")]
            if driver in ASYNC:
                jobs = [await echo.using(tx=tx).aenqueue(AWKWARD), *await app.aenqueue_many(calls, tx=tx)]
            else:
                jobs = [echo.using(tx=tx).enqueue(AWKWARD), *app.enqueue_many(calls, tx=tx)]
            assert app.jobs.count() == 0
        return jobs

    jobs = asyncio.run(main())
    app.worker().run(until_empty=True)
    assert ([job.result(0) for job in jobs], app.jobs.count()) == ([AWKWARD, "b", "c"], 3)


@each_driver
def test_a_refusal_stores_nothing_and_leaves_the_transaction_usable(backend, driver, app, echo):
    app.queue("default", max_size=2)

    async def main():
        async with driver(backend.url) as tx:
            await echo.using(tx=tx).aenqueue("kept")
            with pytest.raises(QueueFull):
                await app.aenqueue_many([echo.prepare("x"), echo.prepare("y")], tx=tx)
            await echo.using(tx=tx).aenqueue("also kept")

    asyncio.run(main())
    assert ([job.args["text"] for job in app.jobs], app.jobs.count()) == (["also kept", "kept"], 2)


@each_driver
def test_a_completion_lands_with_its_transaction(backend, driver, app, caplog):
    @app.task(attempts=1)
    async def book(commit: bool) -> str:
        with suppress(Rollback):
            async with driver(backend.url) as tx:
                await current_job().acomplete("booked", tx=tx)
                if not commit:
                    raise Rollback
        return "ignored"

    committed, undone = book.enqueue(True), book.enqueue(False)
    app.worker(concurrency=1).run(until_empty=True)
    assert committed.result(0) == "booked"
    assert (undone.info().state, "did not commit" in undone.info().errors[0].message) == ("failed", True)
    assert {record.job_id for record in caplog.records if hasattr(record, "job_id")} == {undone.id}


@pytest.mark.parametrize(
    ("backend", "driver"),
    [("sqlite", with_sqlite3), ("postgres", with_async_session)],
    indirect=["backend"],
)
def test_progress_lands_with_a_completion(backend, driver, app):
    seen = []

    @app.task(attempts=1)
    async def book() -> None:
        job = current_job()
        async with driver(backend.url) as tx:
            job.progress(100, "done")
            await job.acomplete(tx=tx)
        seen.append(app.job(job.id).info())

    book.enqueue()
    app.worker().run(until_empty=True)
    assert [(info.state, info.progress_message) for info in seen] == [("completed", "done")]


@each_database
def test_a_job_that_was_cancelled_cannot_be_completed(backend, driver, app, echo):
    job = echo.enqueue("a")
    [fetched] = echo.fetch()
    job.cancel()

    async def main():
        async with driver(backend.url) as tx:
            with pytest.raises(LeaseLost):
                fetched.complete("late", tx=tx)

    asyncio.run(main())
    assert job.info().result is None


@pytest.mark.also_on("memory", "broadcast", "pglite")
def test_a_transaction_on_another_database_is_refused(app, echo, tmp_path):
    said = re.escape(app.store.description)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other, pytest.raises(InvalidOption, match=said):
        echo.using(tx=other).enqueue("a")
    assert app.jobs.count() == 0


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
def test_what_is_no_open_transaction_is_refused(backend, echo):
    with psycopg.connect(backend.url, autocommit=True) as idle, pytest.raises(InvalidOption, match="no transaction"):
        echo.using(tx=idle).enqueue("a")
    with pytest.raises(InvalidOption, match="not a str"):
        echo.using(tx=backend.url).enqueue("a")

    async def main():
        async with with_async_session(backend.url) as tx:
            with pytest.raises(InvalidOption, match="aenqueue"):
                echo.using(tx=tx).enqueue("a")

    asyncio.run(main())
    assert echo.jobs.count() == 0


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
def test_an_open_completion_blocks_no_heartbeat_and_survives_progress(backend, app):
    @app.task(attempts=1)
    def book() -> str:
        job = current_job()
        with psycopg.connect(backend.url) as tx:
            tx.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            tx.execute("SELECT 1")
            job.progress(50)
            next(info for info in app.job(job.id).watch() if info.progress == 50)
            job.complete("booked", tx=tx)
            job.progress(99)
            next(info for info in app.job(job.id).watch() if info.progress == 99)
        return "ignored"

    with app.worker():
        assert book.enqueue().result(60) == "booked"


def test_a_transaction_never_creates_the_tables(tmp_path):
    with closing(App(f"sqlite:///{tmp_path}/app.db")) as app, closing(sqlite3.connect(tmp_path / "app.db")) as tx:
        ping = app.task(lambda: None, name="ping")
        tx.execute("BEGIN IMMEDIATE")
        with pytest.raises(IncompatibleStore, match=r"app\.migrate"):
            ping.using(tx=tx).enqueue()
        assert tx.execute("SELECT * FROM sqlite_master").fetchall() == []
        tx.rollback()
        with tx:
            ping.using(tx=tx).enqueue()
        assert app.jobs.count() == 1


AUTOCOMMITTING = [{"isolation_level": "AUTOCOMMIT"}, {"connect_args": {"isolation_level": None}}]
if sys.version_info >= (3, 12):  # where sqlite3 has this option
    AUTOCOMMITTING.append({"connect_args": {"autocommit": True}})


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("options", AUTOCOMMITTING)
def test_a_sqlalchemy_engine_that_autocommits_is_refused(backend, echo, options):
    async def main():
        engine = create_async_engine(backend.url.replace("sqlite", "sqlite+aiosqlite", 1), **options)
        async with engine.connect() as tx:
            with pytest.raises(InvalidOption, match="AUTOCOMMIT"):
                await echo.using(tx=tx).aenqueue("a")
        await engine.dispose()

    asyncio.run(main())
    assert echo.jobs.count() == 0
