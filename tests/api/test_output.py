"""What a handler emits, and what a reader then gets."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest

from treadle import App, Backoff, InvalidArguments, JobNotFound, LeaseLost, PayloadTooLarge, Signal, current_job
from treadle.testing import isolate, running_job
from treadle.workflows import output

AT_ONCE = Backoff.fixed(0)


def values(job, after=0):
    return [each.value for each in job.output(after)]


def test_a_reader_gets_each_value_while_the_job_runs_and_resumes_from_any_cursor(app):
    seen = threading.Event()

    @app.task(attempts=1)
    def talk() -> None:
        current_job().emit({"text": "é\0'"})
        assert seen.wait(3)
        for n in range(300):
            current_job().emit(n)

    job, got = talk.enqueue(), []
    with app.worker():
        for each in job.output():
            got.append(each)
            seen.set()

    assert [each.value for each in got] == [{"text": "é\0'"}, *range(300)]
    assert [each.cursor for each in got] == list(range(1, 302))
    assert [values(job, after) for after in (299, 301, 999)] == [[298, 299], [], []]


def test_a_replay_repeats_nothing_and_each_retry_has_a_higher_number(local):
    failures = [ValueError(), ValueError()]

    @local.task(attempts=2, backoff=AT_ONCE)
    def flow() -> None:
        job = current_job()
        job.emit("start")
        job.step("a", job.emit, "inside")
        job.emit("tired")
        job.sleep("nap", 60)
        job.emit("awake")
        if failures:
            raise failures.pop()

    with isolate(local) as sandbox:
        job = flow.enqueue()
        sandbox.drain()
        sandbox.advance(60)
        for _ in range(2):
            with pytest.raises(ValueError):
                sandbox.drain()
        for _ in range(2):  # the failed job, and then the completed one
            job.retry()
            sandbox.drain()
        job.cancel()
        assert [(each.attempt, each.value) for each in job.output()] == [
            *[(1, "start"), (1, "inside"), (1, "tired"), (1, "awake"), (2, "awake"), (3, "awake")],
            *[(4, "start"), (4, "inside"), (4, "tired")],
        ]


def test_a_finally_block_emits_when_it_really_ends_and_not_at_a_wait(local):
    @local.task
    def talk() -> None:
        try:
            current_job().sleep("nap", 60)
        finally:
            current_job().emit("end")

    with isolate(local) as box:
        job = talk.enqueue()
        box.drain()
        box.advance(60)
        box.drain()
        assert values(job) == ["end"]


def test_a_refused_signal_is_no_retry(local):
    @local.task
    def flow() -> None:
        current_job().emit("asked")
        current_job().emit(current_job().wait("answer", Signal("answer", int)))

    with isolate(local) as sandbox:
        job = flow.enqueue()
        for value in "no number", 42:
            sandbox.drain()
            job.send(Signal("answer", type(value)), value)
        sandbox.drain()
        assert [(each.attempt, each.value) for each in job.output()] == [(1, "asked"), (1, 42)]


def test_a_step_that_is_tried_again_has_a_higher_number(local):
    failures = [ValueError()]

    def write() -> None:
        current_job().emit("word")
        if failures:
            raise failures.pop()

    @local.task
    def flow() -> None:
        job = current_job()
        job.emit("start")
        job.using(attempts=2, backoff=Backoff.fixed(1, jitter=0)).step("write", write)
        job.sleep("nap", 60)

    with isolate(local) as sandbox:
        job = flow.enqueue()
        sandbox.drain()
        sandbox.advance(1)
        sandbox.drain()
        assert job.retry(from_step="write")  # while it sleeps
        sandbox.drain()
        job.cancel()
        assert [(each.attempt, each.value) for each in job.output()] == [
            *[(1, "start"), (1, "word"), (2, "word")],
            *[(3, "start"), (3, "word")],
        ]


def test_a_deploy_that_drops_a_step_loses_nothing(local):
    steps = ["old"]

    @local.task(backoff=AT_ONCE)
    def flow() -> None:
        job = current_job()
        job.emit("tick")
        if steps:
            job.step(steps.pop(), int)
            raise ValueError
        job.emit("tick")
        job.step("new", job.emit, "tick")

    job = flow.enqueue()
    local.worker().run(until_empty=True)
    assert [each.attempt for each in job.output()] == [1, 2, 2]


@pytest.mark.parametrize(("steps", "attempts"), [(["added", "old"], [1]), (["renamed"], [1, 2])])
def test_a_value_after_a_deploy_s_new_step_comes_again_only_if_no_stored_step_follows(local, steps, attempts):
    @local.task(backoff=AT_ONCE)
    def flow() -> None:
        job = current_job()
        if job.attempt == 2:
            job.step(steps[0], int)
        job.emit("tick")
        if job.attempt == 1 or "old" in steps:
            job.step("old", int)
        if job.attempt == 1:
            raise ValueError

    job = flow.enqueue()
    local.worker().run(until_empty=True)
    assert [each.attempt for each in job.output()] == attempts


def test_one_task_s_stored_step_drops_no_new_value_of_another(local):
    @local.task
    async def flow() -> None:
        job, awake = current_job(), asyncio.Event()
        job.emit("start")

        async def second() -> None:
            await awake.wait()
            await job.astep("b", int)

        if is_first:
            await job.astep("b", int)
        task = asyncio.create_task(second())

        async def first() -> None:
            await job.asleep("nap", 60)
            job.emit("awake")
            awake.set()

        if is_first:
            task.cancel()
            await job.asleep("nap", 60)
        await asyncio.gather(first(), task)

    with isolate(local) as sandbox:
        job, is_first = flow.enqueue(), True
        sandbox.drain()
        sandbox.advance(60)
        is_first = False
        sandbox.drain()
        assert values(job) == ["start", "awake"]


def test_a_lost_attempt_adds_nothing_and_a_completed_one_refuses(app, clock):
    task = app.task(lambda: None, name="task", backoff=AT_ONCE)
    job = task.enqueue()
    [lost] = task.fetch(lease=1)
    clock.advance(60)
    [held] = task.fetch()
    lost.emit("lost")
    held.emit("held")
    with pytest.raises(LeaseLost):
        lost.complete()
    held.complete()
    with pytest.raises(LeaseLost):
        held.emit("late")
    assert values(job) == ["held"]


@pytest.mark.parametrize("commits", [True, False])
def test_output_survives_a_transaction_that_holds_the_write_lock(tmp_path, commits):
    with closing(App(f"sqlite:///{tmp_path}/db")) as app, closing(sqlite3.connect(tmp_path / "db")) as tx:

        @app.task(attempts=1)
        def task() -> None: ...

        job = task.enqueue()
        [running] = task.fetch()
        tx.execute("BEGIN IMMEDIATE")
        running.emit("once")
        running.complete(tx=tx)
        if commits:
            tx.commit()
        else:
            tx.rollback()
            running.fail(ValueError())
        assert values(job) == ["once"]


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
def test_output_is_stored_before_a_completion_under_repeatable_read(app, backend):
    with psycopg.connect(backend.url) as tx:
        task = app.task(lambda: None, name="task")
        job = task.enqueue()
        [running] = task.fetch()
        tx.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        tx.execute("SELECT 1")
        running.emit("last")
        running.complete(tx=tx)
        tx.commit()
        assert values(job) == ["last"]


def test_many_async_readers_and_one_in_the_only_slot_get_everything(local):
    @local.task
    async def talk() -> None:
        for n in range(3):
            current_job().emit(n)
            await asyncio.sleep(0.01)

    @local.task
    def listen() -> list[int]:
        for each in talk.enqueue().output():
            current_job().emit(each.value)
        return []

    async def read(job):
        return [each.value async for each in job.output()]

    async def main():
        job = await listen.aenqueue()
        async with local.worker(concurrency=1):
            return await asyncio.wait_for(asyncio.gather(*[read(job) for _ in range(50)]), 10)

    assert asyncio.run(main()) == [[0, 1, 2]] * 50


def test_a_reader_does_not_go_on_to_another_job_with_the_same_id(local):
    task = local.task(lambda: None, name="task").using(id="same")
    job = task.enqueue()
    [running] = task.fetch()
    running.emit(1)
    running.complete()
    reader = iter(job.output())
    assert next(reader).value == 1
    job.remove()
    with pytest.raises(JobNotFound):
        values(job)
    task.enqueue()
    with pytest.raises(JobNotFound):
        next(reader)


def test_bad_values_and_too_many_are_refused():
    with running_job() as job:
        with pytest.raises(InvalidArguments, match="An emitted value"):
            job.emit(object())
        with pytest.raises(InvalidArguments, match=r"would become list\. Convert it with"):
            job.emit((1, 2))
        large = "x" * (output.MAX_CHARS // 16 - 2)
        for _ in range(16):
            job.emit(large)
        with pytest.raises(PayloadTooLarge, match="8 MiB"):
            job.emit(1)
    assert job.emitted == [large] * 16


def test_a_batch_handler_cannot_emit(local):
    @local.batch(2, attempts=1)
    def many(items: list[int]) -> None:
        current_job().emit(1)

    job = many.enqueue(1)
    local.worker().run(until_empty=True)
    assert "cannot emit" in job.info().errors[-1].message
