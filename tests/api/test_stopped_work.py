"""What a handler leaves behind when it is stopped or completes early: its middleware, its threads and its errors."""

import asyncio
import logging
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from treadle import App, current_job

from .handlers import AT_ONCE, add, drain, linger, state


async def linger_and_return() -> str:
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(5)
    return "partial"


def complete_and_linger() -> None:
    current_job().complete()
    current_job().wait_for_stop(5)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync middleware", "async middleware"])
@pytest.mark.parametrize(
    ("fn", "ending", "rows"),
    [(linger, "failed", 0), (linger_and_return, "failed", 0), (complete_and_linger, "completed", 1)],
)
def test_middleware_commits_a_stopped_handlers_work_only_if_its_job_completed(local, is_async, fn, ending, rows):
    def transaction(job):
        with db:
            db.execute("INSERT INTO work VALUES (1)")
            yield

    async def async_transaction(job):
        with db:
            db.execute("INSERT INTO work VALUES (1)")
            yield

    def swallow(job):
        with suppress(BaseException):
            yield

    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.execute("CREATE TABLE work (n)")
        local.middleware(async_transaction if is_async else transaction)
        local.middleware(swallow)
        job = local.task(timeout=0.5 if rows else 0.05, attempts=1)(fn).enqueue()
        drain(local)
        assert (state(job), db.execute("SELECT count(*) FROM work").fetchone()[0]) == (ending, rows)


@pytest.mark.parametrize("has_own_pool", [False, True])
@pytest.mark.parametrize("on_callers_loop", [False, True])
def test_a_retry_does_not_overlap_what_the_last_attempt_sent_to_a_thread(local, on_callers_loop, has_own_pool):
    trail = []

    def work():
        time.sleep(0.4)
        trail.append("the thread ended")

    @local.task(timeout=0.1, attempts=2, backoff=AT_ONCE)
    async def offload() -> None:
        if current_job().attempt == 1:
            await asyncio.get_running_loop().run_in_executor(pool if has_own_pool else None, work)
        trail.append("the retry began")

    offload.enqueue()
    with ThreadPoolExecutor(1) as pool:
        asyncio.run(local.worker().arun(until_empty=True)) if on_callers_loop else drain(local)
    assert trail == ["the thread ended", "the retry began"]


@pytest.mark.parametrize("is_started_by_a_job", [False, True])
def test_a_wait_in_a_shared_pool_lends_the_slot_of_the_job_that_submitted_it(local, is_started_by_a_job):
    child = local.task(add)

    @local.task(attempts=1)
    def start_thread() -> None:
        pool.submit(threading.get_ident).result()

    @local.task(attempts=1)
    def wait_in_pool() -> int:
        return pool.submit(child.enqueue(1, 2).result, timeout=3).result()

    with ThreadPoolExecutor(1) as pool:
        start_thread.enqueue() if is_started_by_a_job else start_thread.fn()
        job = wait_in_pool.enqueue()
        drain(local, concurrency=1)
    assert job.result(0) == 3


@pytest.mark.parametrize("in_tx", [False, True])
def test_an_error_after_complete_is_logged(tmp_path, caplog, in_tx):
    with closing(App(f"sqlite:///{tmp_path}/jobs.db")) as app:

        @app.task
        def finish_early() -> int:
            with closing(sqlite3.connect(tmp_path / "jobs.db")) as db, db:
                current_job().complete(7, tx=db if in_tx else None)
            raise ConnectionError("the receipt was not sent")

        job = finish_early.enqueue()
        drain(app)
        assert job.result(0) == 7
    [record] = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert (record.job_id, record.exc_info[0]) == (job.id, ConnectionError)
    assert "completed, and then its handler raised" in record.getMessage()
