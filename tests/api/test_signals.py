"""Signals: `wait` and `send`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Literal

import pytest

from treadle import App, Fail, InboxFull, InvalidArguments, Ordered, Signal, StepError, TreadleError, current_job
from treadle.testing import isolate, running_job

NUMBER = Signal("number", int)
OTHER = Signal("number:0", int)
UNTYPED = Signal("number", object)  # as a sender outside Python


@pytest.fixture
def box(local):
    with isolate(local) as box:
        yield box


def taker(app, **options):
    @app.task(name="take", **options)
    def take(count: int = 1, timeout: float | None = None) -> list[int]:
        return [current_job().wait(f"wait {n}", NUMBER, timeout=timeout) for n in range(count)]

    return take


def test_values_are_taken_once_and_oldest_first(app):
    job = taker(app).enqueue(12)
    assert job.send(OTHER, -1)
    assert [job.send(NUMBER, n, id=f"id {n}") for n in (*range(11), 3)] == [True] * 11 + [False]
    app.worker().run(until_empty=True)
    info = job.info()
    assert (info.state, info.attempt, info.blocked_by) == ("waiting", 0, "signal 'number'")
    assert not job.send(NUMBER, 0, id="id 0")  # though its value has been taken
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: job.send(NUMBER, 11, id="last"), range(4))) == 1
    app.worker().run(until_empty=True)
    assert job.result(0) == list(range(12))
    assert not job.send(NUMBER, 1)


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_value_sent_between_the_last_look_and_the_outcome_wakes_the_job(local, box, timeout):
    @local.task
    def late() -> int:
        try:
            return current_job().wait("w", NUMBER, timeout=timeout)
        finally:
            job.send(NUMBER, 7, id="once")

    job = late.enqueue()
    box.drain()
    assert job.result(0) == 7


def test_senders_that_race_with_the_handler_lose_nothing(app):
    job = taker(app).enqueue(8)
    with ThreadPoolExecutor(3) as pool:
        sends = [pool.submit(job.send, NUMBER, n) for n in range(8)]
        app.worker().run(until_empty=True)
    assert all(send.result() for send in sends)
    app.worker().run(until_empty=True)
    assert sorted(job.result(0)) == list(range(8))


def test_a_value_sent_in_time_wins_and_a_timeout_is_replayed(local, box):
    @local.task
    async def patient() -> list[int | None]:
        first = None
        with suppress(TimeoutError):
            first = await current_job().await_("first", NUMBER, timeout=60)
        await current_job().asleep("nap", 5)
        return [first, await current_job().await_("second", NUMBER)]

    in_time, late = patient.enqueue(), patient.enqueue()
    box.drain()
    assert late.info().blocked_by == f"signal 'number', until {box.now + timedelta(seconds=60):%Y-%m-%d %H:%M:%S} UTC"
    [step] = late.info().steps
    assert (step.state, step.signal, step.until) == ("waiting", "number", box.now + timedelta(seconds=60))
    box.advance(59)
    assert asyncio.run(in_time.asend(NUMBER, 1))
    box.advance(100)
    late.send(NUMBER, 2)
    box.drain()
    in_time.send(NUMBER, 3)
    assert box.drain() == 0  # the send does not cut the sleep short
    assert in_time.info().blocked_by is None
    box.advance(5)
    box.drain()
    assert (in_time.result(0), late.result(0)) == ([1, 3], [None, 2])


def test_a_value_sent_at_the_deadline_is_late_unless_the_wait_begins_then(local, box):
    take = taker(local)
    late, early = take.enqueue(timeout=60), take.using(delay=60).enqueue(timeout=0)
    box.drain()
    box.advance(60)
    assert late.send(NUMBER, 1)
    assert early.send(NUMBER, 2)
    box.drain(raises=False)
    assert (late.info().errors[-1].type, early.result(0)) == ("StepTimeout", [2])


def test_concurrent_waits_take_turns_so_the_first_one_times_out(local, box):
    @local.task
    async def both() -> None:
        job = current_job()
        others = [job.await_(f"other {n}", OTHER) for n in range(4)]
        try:
            await asyncio.gather(job.await_("first", NUMBER, timeout=60), *others)
        finally:
            await asyncio.sleep(0.02)  # in which the next wait begins

    jobs = [both.enqueue() for _ in range(3)]
    box.drain()
    assert [[step.name for step in job.info().steps] for job in jobs] == [["first"]] * 3
    box.advance(60)
    box.drain(raises=False)
    assert [job.info().state for job in jobs] == ["failed"] * 3


@pytest.mark.parametrize("kind", ["wait", "sleep"])
def test_one_task_s_wait_does_not_make_another_s_step_run_twice(local, box, kind):
    calls = []

    async def ask(n: int) -> None:
        calls.append(n)
        await asyncio.sleep(0.03 * n)

    async def review(n: int) -> None:
        job = current_job()
        await job.astep(f"ask {n}", ask, n)
        await (job.await_(f"wait {n}", NUMBER) if kind == "wait" else job.asleep(f"wait {n}", 60))

    @local.task
    async def review_all() -> None:
        await asyncio.gather(*map(review, range(3)))

    job = review_all.enqueue()
    for n in range(4):
        box.drain()
        job.send(NUMBER, n)
        box.advance(60)
    assert (job.info().state, sorted(calls)) == ("completed", [0, 1, 2])


def test_a_step_that_swallows_its_own_wait_is_not_stored(local, box):
    async def take() -> str:
        return repr(await asyncio.gather(current_job().await_("wait", NUMBER), return_exceptions=True))

    @local.task
    async def outer() -> str:
        return await current_job().astep("take", take)

    job = outer.enqueue()
    box.drain()
    job.send(NUMBER, 7)
    box.drain()
    assert job.result(0) == "[7]"


def test_an_uncaught_timeout_fails_the_job_for_good(local, box):
    job = taker(local).enqueue(timeout=60)
    box.drain()
    box.advance(60)
    assert box.drain(raises=False) == 1
    assert (job.info().state, job.info().errors[-1].type) == ("failed", "StepTimeout")


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_retry_does_not_pass_the_wait(local, box, timeout):
    job = taker(local).enqueue(timeout=timeout)
    box.drain()
    before = job.info()
    box.advance(10)
    assert job.retry()
    assert box.drain() == 1
    assert (job.info().state, job.info().blocked_by) == (before.state, before.blocked_by)


def test_send_restarts_nothing_and_a_failed_job_keeps_the_value(local, box):
    errors = [Fail("no"), OSError("later")]

    @local.task
    def shaky() -> int:
        if errors:
            raise errors.pop()
        return current_job().wait("w", NUMBER)

    job = shaky.enqueue()
    box.drain(raises=False)
    assert job.send(OTHER, 1)
    assert (job.info().state, box.drain()) == ("retrying", 0)
    box.advance(3600)
    box.drain(raises=False)
    assert job.send(NUMBER, 2)
    assert job.send(NUMBER, 3)
    assert (job.info().state, box.drain()) == ("failed", 0)
    job.retry()
    box.drain()
    assert job.result(0) == 2
    job.retry()  # a completed job starts afresh, so the spare value must not pass its wait
    box.drain()
    assert job.info().state == "waiting"
    job.cancel()
    assert not job.send(NUMBER, 4)
    assert not local.job("missing").send(NUMBER, 4)


def test_a_job_that_was_undone_keeps_the_value_too(local, box):
    refund = local.task(lambda: None, name="refund")

    @local.task
    def order() -> int:
        current_job().undo("refund", refund.prepare())
        return current_job().wait("w", NUMBER)

    job = order.enqueue()
    box.drain()
    job.fail("no answer")
    box.drain()
    assert job.send(NUMBER, 1)
    job.retry()
    box.drain()
    assert job.result(0) == 1


def test_a_gather_after_a_wait_is_not_taken_for_the_wait(local, box):
    child = local.task(lambda: 5, name="child")

    @local.task
    def both() -> int:
        return current_job().wait("w", NUMBER) + current_job().gather("g", [child.prepare()])[0]

    job = both.enqueue()
    box.drain()
    job.send(NUMBER, 1)
    box.drain()
    assert job.result(0) == 6


def test_until_empty_does_not_wait_behind_a_job_that_waits(local):
    take = taker(local, limits=[Ordered()])
    jobs = [take.enqueue(timeout=3600) for _ in range(2)]
    local.worker().run(until_empty=True)
    assert [job.info().state for job in jobs] == ["scheduled", "ready"]


def test_a_value_that_does_not_fit_is_refused_or_dropped(local, box):
    job = taker(local).enqueue()
    with pytest.raises(InvalidArguments, match="signal 'verdict'"):
        job.send(Signal("verdict", Literal["yes", "no"] | None), "maybe")
    with pytest.raises(InvalidArguments, match="Expected a Signal"):
        job.send("number", 1)
    job.send(UNTYPED, "seven")
    box.drain()
    info = job.info()
    assert (info.state, [error.type for error in info.errors]) == ("waiting", ["SignalRefused"])
    job.send(UNTYPED, 7)
    box.drain()
    assert job.result(0) == [7]


@pytest.mark.parametrize(("deployed", "words"), [(OTHER, "is now for"), (Signal("number", str), "no longer fits")])
def test_a_deploy_cannot_change_a_wait_that_has_ended(local, box, deployed, words):
    signal = NUMBER

    @local.task
    def changing() -> None:
        current_job().wait("w", signal)
        current_job().sleep("nap", 1)

    changing.enqueue().send(NUMBER, 1)
    box.drain()
    signal = deployed
    box.advance(1)
    with pytest.raises(StepError, match=words):
        box.drain()


def test_untaken_values_are_capped(local, box):
    take, text = taker(local), Signal("text", str)
    job = take.enqueue(2)
    for n in range(1000):
        job.send(OTHER if n else NUMBER, n)
    with pytest.raises(InboxFull, match="1000 values"):
        job.send(NUMBER, 1, id="kept")
    box.drain()
    assert job.send(NUMBER, 1, id="kept")
    job = take.enqueue()
    for _ in range(16):
        job.send(text, "x" * 1_000_000)
    with pytest.raises(InboxFull, match="16777216 bytes"):
        job.send(text, "x" * 1_000_000)


def test_a_fake_job_takes_the_values_that_it_is_given():
    take = taker(App("memory://"))
    with running_job() as job:
        job.send(NUMBER, 1)
        job.send(NUMBER, 2)
        assert take.fn(2) == [1, 2]
        with pytest.raises(TimeoutError):
            asyncio.run(job.await_("timed", NUMBER, timeout=3600))
        with pytest.raises(TreadleError, match="would never end"):
            job.wait("endless", NUMBER)
