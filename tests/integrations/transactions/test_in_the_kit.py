"""Under `isolate`, a transaction decides as it does in production."""

import asyncio
import sqlite3
from contextlib import closing, suppress
from unittest.mock import AsyncMock, MagicMock

import pytest
import sqlalchemy
from django import db
from sqlalchemy.orm import Session

from treadle import App, Debounce, InvalidOption, Throttle, TreadleError, current_job
from treadle.testing import isolate, running_job

from .drivers import (
    ASYNC,
    CASES,
    Rollback,
    django_connection,
    sync_engine,
    with_async_psycopg,
    with_asyncpg,
    with_django,
    with_psycopg,
    with_sqlite3,
)

each_driver = pytest.mark.parametrize(("backend", "driver"), CASES, indirect=["backend"])
on_postgres = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.fixture
def app(tmp_path):
    yield App(f"sqlite:///{tmp_path}/real.db")
    assert not (tmp_path / "real.db").exists()


@pytest.fixture
def sandbox(app):
    with isolate(app) as sandbox:
        yield sandbox


@pytest.fixture
def echo(app, sandbox):
    return app.task(lambda text: text, name="echo")


@pytest.fixture
def memory():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


def texts(sandbox):
    return [each.args["text"] for each in sandbox.enqueued()]


async def execute(driver, tx, sql):
    if driver is with_django:
        tx.cursor().execute(sql)
        return
    is_raw = driver in (with_sqlite3, with_psycopg, with_async_psycopg, with_asyncpg)
    result = tx.execute(sql if is_raw else sqlalchemy.text(sql))
    if driver in ASYNC:
        await result


@each_driver
def test_a_rollback_takes_back_the_jobs_since_its_savepoint(backend, driver, sandbox, echo):
    async def main():
        with suppress(Rollback):
            async with driver(backend.url) as tx:
                await echo.using(tx=tx).aenqueue("undone")
                await echo.aenqueue("apart")
                assert texts(sandbox) == ["undone", "apart"]
                raise Rollback
        async with driver(backend.url) as tx:
            await echo.using(tx=tx).aenqueue("before")
            for name, end in ("a", "ROLLBACK TO"), ("b", "RELEASE"):
                await execute(driver, tx, f"SAVEPOINT {name}")
                await echo.using(tx=tx).aenqueue(name)
                await execute(driver, tx, f"{end} SAVEPOINT {name}")

    asyncio.run(main())
    assert texts(sandbox) == ["apart", "before", "b"]


@each_driver
def test_a_rollback_undoes_a_completion(backend, driver, app, sandbox):
    @app.task
    async def book() -> int:
        job = current_job()
        with suppress(Rollback):
            async with driver(backend.url) as tx:
                await job.acomplete(job.attempt, tx=tx)
                if job.attempt == 1:
                    raise Rollback
        return 7

    job = book.enqueue()
    sandbox.drain(raises=False)
    assert (job.info().state, "did not commit" in job.info().errors[0].message) == ("retrying", True)
    sandbox.advance(3600)
    sandbox.drain()
    assert job.result(0) == 2
    for attempt, result in (1, None), (2, 2):
        with running_job(attempt=attempt) as fake:
            asyncio.run(book.fn())
        assert fake.result == result


def test_a_rollback_undoes_what_dedupe_did(sandbox, echo, memory):
    debounced, throttled = echo.using(dedupe=Debounce(60, key="d")), echo.using(dedupe=Throttle(60, key="t"))
    debounced.enqueue("first")
    debounced.using(tx=memory).enqueue("replaced")
    throttled.using(tx=memory).enqueue("undone")
    memory.rollback()
    throttled.enqueue("second")
    assert texts(sandbox) == ["first", "second"]


def test_a_job_that_ran_before_its_rollback_is_reported(sandbox, echo, memory):
    echo.using(tx=memory).enqueue("early")
    assert sandbox.drain() == 1
    memory.rollback()
    with pytest.raises(TreadleError, match="No worker would have run it"):
        sandbox.enqueued()


@on_postgres
def test_a_commit_that_fails_or_is_a_rollback_keeps_no_job(backend, sandbox, echo):
    with Session(sync_engine(backend.url)) as session:
        echo.using(tx=session).enqueue("aborted")
        with pytest.raises(sqlalchemy.exc.DataError):
            session.execute(sqlalchemy.text("SELECT 1 / 0"))
        session.commit()
        echo.using(tx=session).enqueue("refused")
        session.execute(sqlalchemy.text("CREATE TEMP TABLE t (n int UNIQUE INITIALLY DEFERRED)"))
        session.execute(sqlalchemy.text("INSERT INTO t VALUES (1), (1)"))
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            session.commit()
    assert texts(sandbox) == []


@on_postgres
@pytest.mark.parametrize("option", ["tx", "on_commit"])
def test_a_test_may_run_in_a_transaction_that_never_commits(backend, sandbox, echo, option):
    with sync_engine(backend.url).connect() as outer:
        outer.begin()
        with Session(outer, join_transaction_mode="create_savepoint") as session:
            for text, end in ("undone", session.rollback), ("kept", session.commit):
                session.begin()
                echo.using(**{option: session}).enqueue(text)
                end()
        assert (texts(sandbox), sandbox.drain()) == (["kept"], 1)


def test_a_long_django_transaction_may_enqueue_often(sandbox, echo):
    with closing(django_connection("sqlite:///:memory:")) as connection, db.transaction.atomic(connection.alias):
        for _ in range(3):
            echo.using(tx=connection).enqueue("often")
        assert len(connection.execute_wrappers) == 1  # each would deepen the stack
    assert (len(texts(sandbox)), connection.execute_wrappers) == (3, [])


@pytest.mark.parametrize("stand_in", [object, MagicMock, AsyncMock])
def test_a_stand_in_for_a_transaction_commits(echo, sandbox, stand_in):
    echo.using(tx=stand_in()).enqueue("sync")
    asyncio.run(echo.using(tx=stand_in()).aenqueue("async"))
    assert texts(sandbox) == ["sync", "async"]


def test_what_production_refuses_is_refused(echo, memory):
    with pytest.raises(InvalidOption, match="not a bool"):
        echo.using(tx=True).enqueue("")
    memory.isolation_level = None
    with pytest.raises(InvalidOption, match="no transaction open"):
        echo.using(tx=memory).enqueue("")


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_redis_app_takes_no_transaction(backend, memory):
    app = App(backend.url)
    with isolate(app), pytest.raises(InvalidOption, match="own SQL database, and this app's is redis"):
        app.task(lambda: None, name="task").using(tx=memory).enqueue()


def test_a_commit_after_the_kit_has_ended_does_not_reach_the_real_store(app):
    task = app.task(lambda: None, name="task")
    with Session(sync_engine("sqlite://")) as session, session.begin():
        with isolate(app):
            task.using(on_commit=session).enqueue()
        with running_job():
            task.using(on_commit=session).enqueue()
