"""`logs=True` keeps what a handler logs with its job."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from treadle import App, Backoff, InvalidOption, JobNotFound, current_job
from treadle.jobs.log_records import MAX_BYTES
from treadle.testing import isolate

log = logging.getLogger("shop.orders")


def messages(job):
    return [line.message for line in job.logs()]


def run(app, task, *args):
    with isolate(app) as sandbox:
        job = task.enqueue(*args)
        sandbox.drain()
        return job.logs()


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)
def test_lines_are_live_and_outlast_attempts_and_go_with_the_job(app):
    seen = threading.Event()

    @app.task(logs=True, backoff=Backoff.fixed(0))
    def pay():
        log.info("try %d \0 \ud800 é", current_job().attempt)
        if current_job().attempt == 1:
            assert seen.wait(10)
            try:
                raise KeyError("card")
            except KeyError:
                log.exception("declined")
                raise
        log.warning("last")

    job = pay.using(id="pay").enqueue()
    with app.worker():
        while not job.logs():
            seen.wait(0.01)
        seen.set()
        job.result(timeout=10)
        lines = job.logs()
    assert [(each.attempt, each.level) for each in lines] == [(1, "INFO"), (1, "ERROR"), (2, "INFO"), (2, "WARNING")]
    assert (lines[0].logger, lines[0].message) == ("shop.orders", "try 1 \0 \\ud800 é")
    assert lines[1].message.startswith("declined\nTraceback")
    assert lines[1].message.endswith("KeyError: 'card'")
    assert asyncio.run(job.alogs()) == lines
    job.remove()
    with pytest.raises(JobNotFound):
        job.logs()
    assert pay.using(id="pay").enqueue().logs() == []


def test_each_job_gets_only_the_lines_of_its_own_threads_and_tasks(local):
    together = asyncio.Barrier(4)

    async def say(name):
        await together.wait()
        log.info("task %s", name)

    async def work(name: str):
        await asyncio.create_task(say(name))
        await asyncio.wrap_future(pool.submit(log.info, "pool %s", name))
        (thread := threading.Thread(target=log.info, args=("thread %s", name))).start()
        thread.join()

    kept, plain = local.task(work, logs=True), local.task(work, name="plain")
    jobs, other = {name: kept.enqueue(name) for name in "abc"}, plain.enqueue("d")
    with ThreadPoolExecutor(1) as pool, local.worker(concurrency=4):
        for name, job in jobs.items():
            job.result(timeout=10)
            assert messages(job) == [f"task {name}", f"pool {name}", f"thread {name}"]
        other.result(timeout=10)
    assert other.logs() == []


def test_a_flood_keeps_the_start_the_errors_and_the_end_and_counts_the_rest(local):
    @local.task(logs=True, backoff=Backoff.fixed(0))
    def flood():
        for number in range(1000):
            log.log(logging.ERROR if number == 500 else logging.INFO, "%d %s", number, "x" * 500)
        if current_job().attempt == 1:
            raise KeyError
        log.info("start %s end", "é" * 100_000)

    job = flood.enqueue()
    with local.worker():
        job.result(timeout=10)
    lines = job.logs()
    kept = [each for each in lines if each.logger == log.name]
    assert len(kept) + sum(int(each.message.split()[0].replace(",", "")) for each in lines if each not in kept) == 2001
    assert MAX_BYTES / 2 < sum(len(each.message.encode()) for each in kept) < MAX_BYTES
    assert (kept[0].message[:2], kept[-2].message[:4]) == ("0 ", "999 ")
    assert [each.attempt for each in kept if each.level == "ERROR"] == [1, 2]
    assert kept[-1].message.startswith("start é")
    assert kept[-1].message.endswith("é end")
    assert "bytes were dropped here" in kept[-1].message


def test_info_is_kept_unless_a_named_logger_says_otherwise_and_handlers_get_no_more(local, caplog, monkeypatch):
    quiet, chatty, disabled, apart = (logging.getLogger(f"levels.{name}") for name in "abcd")
    quiet.setLevel("ERROR")
    chatty.setLevel("DEBUG")
    disabled.disabled, apart.propagate = True, False
    monkeypatch.setattr(log, "filters", [lambda record: record.msg != "secret"])

    @local.task(logs=True)
    def work():
        log.debug("debug")
        log.info("info")
        log.info("secret")
        log.info("%d", "no number")
        quiet.warning("quiet")
        chatty.debug("chatty")
        disabled.info("disabled")
        apart.info("apart")

    kept = [each.message for each in run(local, work)]
    assert kept == ["info", "%d [could not be formatted: TypeError]", "chatty", "disabled", "apart"]
    assert caplog.messages == ["chatty"]
    assert not log.isEnabledFor(logging.INFO)


def test_each_member_of_a_batch_gets_its_lines(local):
    @local.batch(size=3, logs=True)
    def index(ids: list[int]):
        log.info("indexing %s", ids)

    with isolate(local) as sandbox:
        jobs = [index.enqueue(id) for id in range(3)]
        sandbox.drain()
        assert list(map(messages, jobs)) == [["indexing [0, 1, 2]"]] * 3


def test_lines_are_stored_before_an_early_completion_and_after_it(local):
    @local.task(logs=True)
    def work():
        log.info("one")
        log.info("two")
        current_job().complete()
        log.info("after %s", messages(local.job(current_job().id)))

    assert run(local, work)[-1].message == "after ['one', 'two']"


def test_an_apps_default_applies_unless_the_task_says_otherwise():
    with closing(App("memory://", defaults={"logs": True})) as app:
        kept = app.task(lambda: log.info("hello"), name="kept")
        assert len(run(app, kept)) == 1
        assert run(app, app.task(kept.fn, name="plain", logs=False)) == []
        with pytest.raises(InvalidOption, match="where the task is declared"):
            kept.using(logs=True)
