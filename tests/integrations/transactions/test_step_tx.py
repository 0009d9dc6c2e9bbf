"""A step with tx= stores its result if and when its effects commit."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager, nullcontext, suppress

import psycopg
import pytest

from treadle import Backoff, LeaseLost, current_job
from treadle.testing import isolate, running_job

from .drivers import ASYNC, CASES, Rollback, is_sqlite, with_asyncpg, with_sqlite3

on_both = pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


class Ledger:
    def __init__(self, backend):
        self.url = backend.url
        self.table = "ledger" if is_sqlite(self.url) else f"{backend.namespace}.ledger"
        with self.open() as tx:
            tx.execute(f"CREATE TABLE {self.table} (entry integer)")

    @contextmanager
    def open(self):
        url = self.url
        tx = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite(url) else psycopg.connect(url)
        with closing(tx), tx:
            yield tx

    def book(self, tx, entry):
        return current_job().using(tx=tx).step(f"book {entry}", self.insert, tx, entry)

    def insert(self, tx, entry):
        tx.execute(f"INSERT INTO {self.table} VALUES ({entry})")
        return entry

    def entries(self):
        with self.open() as tx:
            return sorted(entry for (entry,) in tx.execute(f"SELECT entry FROM {self.table}"))


@pytest.fixture
def ledger(app, backend):
    app.migrate()
    return Ledger(backend)


def run(app, handler):
    job = app.task(name="flow", attempts=2, backoff=Backoff.fixed(0))(handler).enqueue()
    while app.worker().run_once():
        pass
    return job.info()


def steps(info):
    return [(step.name, step.state) for step in info.steps]


@pytest.mark.parametrize(
    ("backend", "driver", "in_kit"),
    [*((*case, False) for case in CASES), ("sqlite", with_sqlite3, True), ("postgres", with_asyncpg, True)],
    indirect=["backend"],
)
def test_only_a_committed_step_is_replayed(backend, driver, app, in_kit):
    calls = []

    async def step(tx, name):
        job, call = current_job().using(tx=tx), lambda: calls.append(name) or len(calls)
        return await job.astep(name, call) if driver in ASYNC else job.step(name, call)

    async def flow():
        if current_job().attempt == 1:
            with suppress(Rollback):
                async with driver(backend.url) as tx:
                    await step(tx, "a"), await step(tx, "b")
                    raise Rollback
        async with driver(backend.url) as tx:
            values = [await step(tx, "a"), await step(tx, "b")]
        if current_job().attempt == 1:
            raise ConnectionError
        return values

    with isolate(app) if in_kit else nullcontext() as sandbox:
        job = app.task(name="flow", attempts=2, backoff=Backoff.fixed(0))(flow).enqueue()
        sandbox.drain(raises=False) if in_kit else [app.worker().run_once() for _ in range(2)]
        assert (job.result(0), calls) == ([3, 4], list("abab"))
        assert [error.type for error in job.info().errors] == ["ConnectionError"]


@on_sqlite
@pytest.mark.parametrize("then", ["step", "astep", "sleep", "complete", "complete in another", "return"])
def test_a_handler_cannot_go_on_from_a_step_that_has_not_committed(app, ledger, then):
    def flow():
        job = current_job()
        with ledger.open() as tx:
            ledger.book(tx, 1)
            if job.attempt == 2:
                return
            if then == "step":
                job.step("next", int)
            elif then == "astep":
                asyncio.run(job.astep("next", int))
            elif then == "sleep":
                job.sleep("next", 60)
            elif then == "complete":
                job.complete()
            tx.rollback()
            if then == "complete in another":
                job.complete(tx=tx)

    info = run(app, flow)
    assert (info.state, [error.type for error in info.errors]) == ("completed", ["StepNotCommitted"])
    assert (ledger.entries(), steps(info)) == ([1], [("book 1", "completed")])


@on_both
def test_output_errors_and_completion_commit_with_a_step(app, ledger):
    def flow():
        job = current_job()
        with suppress(ValueError):
            job.step("parse", int, "x")
        with ledger.open() as tx:
            ledger.insert(tx, 0)
            job.emit("booking")
            ledger.book(tx, 1)
            tx.rollback()
            job.complete(ledger.book(tx, 1) + ledger.book(tx, 2), tx=tx)

    info = run(app, flow)
    assert (info.result, list(info.errors), ledger.entries()) == (3, [], [1, 2])
    assert steps(info) == [("parse", "failed"), ("book 1", "completed"), ("book 2", "completed")]
    assert [each.value for each in app.job(info.id).output()] == ["booking"]


@on_sqlite
def test_a_gathers_failures_are_stored_in_the_steps_transaction(app, ledger):
    child = app.task(name="child", attempts=1)(lambda: 1 / 0)

    def flow():
        current_job().gather("all", [child.prepare()], return_exceptions=True)
        with ledger.open() as tx:
            ledger.book(tx, 1)
        return current_job().step("next", int, "2")

    info = run(app, flow)
    assert (info.result, list(info.errors), ledger.entries()) == (2, [], [1])


@on_both
def test_an_attempt_that_lost_its_job_rolls_back(app, ledger):
    (task := app.task(name="flow")(lambda: None)).enqueue()
    [job] = task.fetch()
    job.fail(ConnectionError())
    with pytest.raises(LeaseLost), ledger.open() as tx:
        job.using(tx=tx).step("book", ledger.insert, tx, 1)
    assert (ledger.entries(), steps(app.job(job.id).info())) == ([], [])


@on_sqlite
def test_an_attempt_that_is_asked_to_stop_rolls_back(app, ledger):
    def flow():
        with ledger.open() as tx:
            job = current_job()
            job.using(tx=tx).step("book", lambda: (ledger.insert(tx, 1), job.wait_for_stop(5)))

    job = app.task(name="flow", attempts=1, timeout=0.1)(flow).enqueue()
    app.worker().run_once()
    assert (job.info().state, ledger.entries(), steps(job.info())) == ("failed", [], [])


@on_both
def test_middleware_may_commit_after_the_handler_returns(app, ledger):
    opened = []

    @app.middleware
    def in_transaction(job):
        with ledger.open() as tx:
            opened.append(tx)
            yield

    info = run(app, lambda: ledger.book(opened[0], 1))
    assert (info.result, list(info.errors), ledger.entries()) == (1, [], [1])


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_store_with_no_transactions_refuses_before_the_function_runs(app):
    calls = []
    info = run(app, lambda: current_job().using(tx=object()).step("book", calls.append, 1))
    assert (info.errors[0].type, calls) == ("StepError", [])


def test_a_fake_job_takes_tx():
    with running_job() as job, closing(sqlite3.connect(":memory:")) as tx:
        assert job.using(tx=tx).step("book", int, "1") == 1
