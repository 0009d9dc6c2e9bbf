"""Sending a signal's value in a transaction, and from SQL."""

import asyncio
from contextlib import suppress

import psycopg
import pytest

from treadle import Signal, current_job
from treadle.app import context_of
from treadle.jobs.maintenance import run_maintenance
from treadle.stores.types import Change, Put, job_scope

from .drivers import ASYNC, Rollback, with_async_session, with_sqlite3

WORD = Signal("wörd's", str)
on_postgres = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.fixture
def listen(app):
    @app.task
    def listen(count: int) -> list[str]:
        return [current_job().wait(f"wait {n}", WORD, timeout=3600) for n in range(count)]

    return listen


def run(app):
    while app.worker().run_once():
        pass


@pytest.mark.parametrize(
    ("backend", "driver"), [("sqlite", with_sqlite3), ("postgres", with_async_session)], indirect=["backend"]
)
def test_a_value_arrives_only_if_its_transaction_commits(backend, driver, app, listen):
    job = listen.enqueue(2)
    run(app)

    async def send(tx, word, id):
        return await job.asend(WORD, word, id=id, tx=tx) if driver in ASYNC else job.send(WORD, word, id=id, tx=tx)

    async def main():
        with suppress(Rollback):
            async with driver(backend.url) as tx:
                assert await send(tx, "undone", "a")
                raise Rollback
        async with driver(backend.url) as tx:
            assert [await send(tx, word, word) for word in "aab"] == [True, False, True]
            assert job.info().state == "scheduled"

    asyncio.run(main())
    run(app)
    assert job.result(0) == ["a", "b"]


@on_postgres
def test_an_open_send_holds_up_no_maintenance(backend, app, listen, echo):
    first = listen.enqueue(1)
    locked = listen.using(after=[first]).enqueue(1)
    run(app)
    with psycopg.connect(backend.url) as tx:
        assert locked.send(WORD, "b", tx=tx)
        first.send(WORD, "a")
        dependant = echo.using(after=[locked]).enqueue("last")
        unrelated = echo.enqueue(echo.prepare("free").future_result)
        run(app)
        assert (first.result(0), unrelated.result(0)) == (["a"], "free")
        assert not run_maintenance(context_of(app), lambda: False).needs_followup
    run(app)
    assert (locked.result(0), dependant.result(0)) == (["b"], "last")


@on_postgres
def test_sql_sends_as_python_does(backend, app, listen):
    job = listen.enqueue(3)
    run(app)
    with psycopg.connect(backend.url, autocommit=True) as connection:

        def send(value, id=None, signal=WORD.name, to=job.id):
            sql = f"SELECT {backend.namespace}.send(%s, %s, %s, %s)"
            return connection.execute(sql, (to, signal, value, id)).fetchone()[0]

        assert (send("1", signal="other"), job.info().state) == (True, "scheduled")
        assert (send('"é"', "a"), job.info().state) == (True, "ready")
        assert [job.send(WORD, id, id=id) for id in "ab"] == [False, True]
        assert [send('"again"', "b"), send("5"), send('"c"'), send("1", to="missing")] == [False, True, True, False]
        for wrong, words in (
            ({"signal": None}, "signal's name"),
            ({"id": " a"}, "The id"),
            ({"value": f'"{"x" * context_of(app).max_payload}"'}, "max_payload"),
        ):
            with pytest.raises(psycopg.DataError, match=words):
                send(**{"value": "1", **wrong})
        run(app)
        assert (job.result(0), [error.type for error in job.info().errors]) == (["é", "b", "c"], ["SignalRefused"])
        assert app.store.lookup([(job_scope(job.id), "inbox:0")]) == ["[5,1,1]"]
        assert not send('"late"')
        job.retry()
        app.store.apply(Change(puts=[Put(job_scope(job.id), "inbox:1", "[999,999,999]")]))
        assert send("1")
        with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="no room"):
            send("1")
