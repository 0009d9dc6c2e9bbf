"""treadle.testing"""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import pytest

from treadle import App, Cron, Every, InvalidOption, JobFailed, Rate, Retry, TreadleError, current_job
from treadle.testing import isolate, running_job


@pytest.fixture
def app(tmp_path):
    @contextmanager
    def lifespan(app):
        yield "resource"

    yield App(f"sqlite:///{tmp_path}/real.db", lifespan=lifespan)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def sandbox(app):
    with isolate(app) as sandbox:
        yield sandbox


@pytest.mark.parametrize("around", [False, True])
def test_handlers_run_in_the_callers_thread_and_see_its_transaction(app, sandbox, around):
    if around:

        @app.middleware
        async def wrap(job):
            yield

    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript("CREATE TABLE t (n); BEGIN; INSERT INTO t VALUES (5)")

        @app.task
        def read() -> list[object]:
            current_job().progress(50)
            return [db.execute("SELECT n FROM t").fetchone()[0], asyncio.run(asyncio.sleep(0, current_job().resources))]

        job = read.using(tx=db).enqueue()
        assert (sandbox.drain(), job.result(0), job.info().progress) == (1, [5, "resource"], 50)


def test_progress_is_stored_while_the_handler_runs(app, sandbox):
    @app.task
    def report() -> None:
        current_job().progress(50)
        with closing(sqlite3.connect(":memory:")) as db, db:
            current_job().complete(tx=db)

    job = report.enqueue()
    sandbox.drain()
    assert (job.info().state, job.info().progress) == ("completed", 50)


def test_async_handlers_run_on_the_callers_loop(app, sandbox):
    heard = []
    app.on("completed", lambda info: heard.append(info.result))

    @app.task
    async def where() -> list[int]:
        return [id(asyncio.get_running_loop()), threading.get_ident()]

    async def main():
        await where.aenqueue()
        assert (await sandbox.adrain(), heard) == (1, [await where.fn()])

    asyncio.run(main())


def test_the_clock_moves_rates_sleeps_and_schedules(app, sandbox):
    ticks = []
    limited = app.task(lambda: None, name="limited", limits=[Rate(2, 60)])
    napper = app.task(lambda: current_job().sleep("nap", 3600), name="napper")
    app.task(lambda: ticks.append(current_job().run_at), name="often", schedule=Every(600, missed="skip"))
    app.task(lambda: None, name="never", schedule=Cron("0 0 29 2 *", start=sandbox.now.replace(2104, 1, 1)))
    app.enqueue_many([napper.prepare(), *(limited.prepare() for _ in range(3))])
    assert (sandbox.drain(), [each.task for each in sandbox.enqueued()]) == (3, ["napper", "limited"])
    sandbox.advance(60)
    assert sandbox.drain() == 1
    sandbox.advance(3540)
    assert (sandbox.drain(), ticks, sandbox.enqueued()) == (2, [sandbox.now], [])


def test_a_drain_runs_graphs_and_batches_to_their_end(app, sandbox):
    @app.batch(10, wait=3600)
    def double(numbers: list[int]) -> list[int]:
        return [n * len(numbers) for n in numbers]

    @app.task
    def total(first: int) -> int:
        return first + sum(current_job().gather("all", [double.prepare(1), double.prepare(2)]))

    job = total.enqueue(double.prepare(100).future_result)
    sandbox.drain()
    assert job.result(0) == 106


@pytest.mark.parametrize(
    ("error", "attempts", "raised"), [(KeyError(), 2, KeyError), (Retry(), 1, JobFailed), (Retry(), 2, None)]
)
def test_a_drain_raises_what_went_wrong(app, sandbox, error, attempts, raised):
    @app.task(attempts=attempts)
    def broken() -> None:
        raise error

    job = broken.enqueue()
    with pytest.raises(raised) if raised else nullcontext():
        sandbox.drain()
    assert len(job.info().errors) == 1


def test_a_stand_in_serves_a_handler_that_is_called_directly(app, sandbox):
    @app.task
    async def child(n: int) -> int:
        return n + 1

    @app.task
    def flow() -> int:
        job = current_job()
        job.progress(10, job.meta["who"])
        job.sleep("nap", 3600)
        child.enqueue(0)
        return job.step("attempt", lambda: job.attempt) + job.gather("one", [child.prepare(1)])[0]

    with running_job(attempt=3, meta={"who": "me"}, correlation_id="c") as job:
        assert (flow.fn(), job.reports, job.stopping) == (5, [(10, "me")], False)
    assert [(each.parent, each.correlation_id) for each in sandbox.enqueued(child)] == [(job.id, "c")]
    with pytest.raises(InvalidOption, match="Did you mean 'attempt'"), running_job(atempt=1):
        pass


def test_an_enqueue_under_a_stand_in_never_reaches_the_real_store(app):
    child = app.task(lambda: None, name="child")
    gathered = app.task(lambda: child.enqueue().created, name="gathered")
    with running_job() as job, ThreadPoolExecutor(1) as pool:
        pool.submit(child.enqueue).result()
        asyncio.run(child.aenqueue())
        assert job.gather("all", [gathered.prepare()]) == [True]
        assert [each.state for each in app.jobs] == ["ready"] * 3
    assert "real.db" in app.store.description  # and the fixture sees that the file was never made


def test_a_stand_in_refuses_a_gather_that_would_never_end(app):
    @app.task
    def restless() -> None:
        raise Retry(1, spend=False)

    with running_job() as job, pytest.raises(TreadleError, match="restless stays retrying"):
        job.gather("all", [restless.prepare()])
