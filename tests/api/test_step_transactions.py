"""A step whose result commits with its effects."""

import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest

from treadle import App, Backoff, current_job
from treadle.testing import isolate


@pytest.mark.parametrize("ending", ["commit", "rollback", "open"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_steps_effects_happen_once(tmp_path, ending, fails):
    path, calls = tmp_path / "shop.db", []
    app = App(f"sqlite:///{path}")
    app.migrate()

    def insert(tx) -> None:
        tx.execute("INSERT INTO ledger VALUES (1)")
        calls.append(1)
        if fails and len(calls) == 1:
            raise ConnectionError

    @app.task(backoff=Backoff.fixed(0))
    def flow() -> None:
        job = current_job()
        with closing(sqlite3.connect(path)) as tx:
            try:
                job.using(tx=tx, attempts=3).step("insert", insert, tx)
            except BaseException:
                tx.commit()  # as middleware does at a wait
                raise
            if job.attempt > 1 or ending != "open":
                getattr(tx, "commit" if job.attempt > 1 else ending)()
            job.step("next", print)

    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE ledger (n)")
        job = flow.enqueue()
        app.worker().run(until_empty=True)
        assert (job.result(0), db.execute("SELECT * FROM ledger").fetchall()) == (None, [(1,)])
    assert ["has not committed" in error.message for error in job.info().errors] == [True] * (ending != "commit")
    app.close()


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_statement_leaves_a_postgres_transaction_usable(app, backend, is_async):
    def divide(tx, by):
        return tx.execute(f"SELECT 1 / {by}")

    async def adivide(tx, by) -> None:
        await divide(tx, by)

    @app.task
    async def aflow() -> None:
        async with await psycopg.AsyncConnection.connect(backend.url) as tx:
            with suppress(psycopg.DataError):
                await current_job().using(tx=tx).astep("divide", adivide, tx, 0)
            await current_job().using(tx=tx).astep("divide", adivide, tx, 1)

    @app.task
    def flow() -> None:
        with psycopg.connect(backend.url) as tx:
            with suppress(psycopg.DataError):
                current_job().using(tx=tx).step("divide", lambda: divide(tx, 0).rowcount)
            current_job().using(tx=tx).step("divide", lambda: divide(tx, 1).rowcount)

    job = (aflow if is_async else flow).enqueue()
    app.worker().run(until_empty=True)
    assert (job.result(0), [step.state for step in job.info().steps]) == (None, ["completed"])


@pytest.mark.parametrize("isolated", [False, True])
def test_another_database_is_refused_but_for_the_test_kit(tmp_path, isolated):
    app, calls = App(f"sqlite:///{tmp_path / 'jobs.db'}"), []

    @app.task
    def flow() -> None:
        with closing(sqlite3.connect(tmp_path / "other.db")) as tx, tx:
            current_job().using(tx=tx).step("note", calls.append, 1)
        current_job().sleep("rest", 0)

    if isolated:
        with isolate(app) as box:
            job = flow.enqueue()
            box.drain()
            assert (job.result(0), calls) == (None, [1])
    else:
        job = flow.enqueue()
        app.worker().run(until_empty=True)
        assert ([error.type for error in job.info().errors], calls) == (["StepError"], [])
    app.close()
