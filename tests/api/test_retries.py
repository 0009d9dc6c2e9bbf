import asyncio
import sys

import pytest

from treadle import Backoff, Fail, JobFailed, Retry, current_job

from .handlers import AT_ONCE, drain, explode, explode_later, state


def wait_of(job, clock):
    return round(job.info().run_at.timestamp() - clock.now / 1e6, 3)


@pytest.mark.parametrize("fn", [explode, explode_later])
def test_a_job_fails_after_its_attempts_and_keeps_its_last_ten_errors(app, fn):
    job = app.task(attempts=12, backoff=AT_ONCE)(fn).enqueue("no luck \0")
    drain(app)
    with pytest.raises(JobFailed, match="no luck") as caught:
        job.result(0)
    info = caught.value.info
    assert (info.state, info.attempt) == ("failed", 12)
    assert [(each.attempt, each.type, each.message) for each in info.errors] == [
        (attempt, "ValueError", "no luck \0") for attempt in range(3, 13)
    ]
    assert "raise ValueError(message)" in info.errors[0].traceback


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [
        (Backoff.exponential(2, max=10, jitter=0), [2, 4, 8, 10]),
        (Backoff.linear(3, max=10, jitter=0), [3, 6, 9, 10]),
        (Backoff.fixed(5, jitter=0), [5, 5, 5, 5]),
    ],
)
def test_each_backoff_sets_the_waits(app, clock, backoff, waits):
    job = app.task(backoff=backoff)(explode).enqueue()
    for wait in waits:
        assert app.worker().run_once() == 1
        assert (state(job), wait_of(job, clock)) == ("retrying", wait)
        assert app.worker().run_once() == 0
        clock.advance(wait)


def test_jitter_spreads_the_waits_within_its_fraction(app, clock):
    declared = app.task(backoff=Backoff.fixed(100, jitter=0.2))(explode)
    jobs = app.enqueue_many(declared.prepare() for _ in range(20))
    app.worker(concurrency=20).run_once()
    waits = {wait_of(job, clock) for job in jobs}
    assert len(waits) > 10
    assert 80 <= min(waits) < max(waits) <= 120


@pytest.mark.parametrize(
    ("error", "attempts"), [(ConnectionError(), 3), (KeyError(), 1), (Retry(), 3), (Fail("hopeless"), 1)]
)
def test_retry_on_decides_unless_the_handler_does(local, error, attempts):
    @local.task(attempts=3, backoff=AT_ONCE, retry_on=(OSError, Fail))
    def raiser() -> None:
        raise error

    job = raiser.enqueue()
    drain(local)
    assert (state(job), job.info().attempt) == ("failed", attempts)


def test_retry_can_name_a_delay_and_give_the_attempt_back(app, clock):
    seen = []

    @app.task(attempts=2)
    def poll() -> None:
        seen.append(current_job().attempt)
        raise Retry(30, spend=False)

    job = poll.enqueue()
    for _ in range(3):
        app.worker().run_once()
        assert (state(job), wait_of(job, clock)) == ("retrying", 30)
        clock.advance(30)
    assert seen == [1, 1, 1]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, StopIteration, GeneratorExit, Unprintable]
)
def test_no_exception_takes_the_worker_down(local, error, is_async):
    def raiser(really: bool) -> str:
        if really:
            raise error
        return "fine"

    async def async_raiser(really: bool) -> str:
        return raiser(really)

    declared = local.task(attempts=1)(async_raiser if is_async else raiser)
    bad, good = declared.enqueue(True), declared.enqueue(False)
    drain(local, concurrency=1)
    assert (state(bad), len(bad.info().errors), good.result(0)) == ("failed", 1, "fine")


def test_a_job_that_recovers_keeps_its_errors(local):
    @local.task(backoff=AT_ONCE)
    def flaky() -> int:
        return current_job().attempt if current_job().attempt > 2 else sys.maxsize // 0

    job = flaky.enqueue()
    drain(local)
    assert (job.result(0), [each.type for each in job.info().errors]) == (3, ["ZeroDivisionError"] * 2)
