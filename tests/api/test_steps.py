"""Durable steps inside a handler."""

import asyncio
from contextlib import suppress
from copy import copy
from datetime import date

import pytest

from treadle import Backoff, JobCancelled, JobFailed, Ordered, Unique, current_job

pytestmark = pytest.mark.one_backend


def drain(app):
    app.worker(concurrency=1).drain(60)  # one slot, which a waiting job must not hold


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def square(app, broken):
    @app.task(attempts=1)
    def square(n: int) -> int:
        if n in broken:
            raise ValueError(n)
        return n * n

    return square


def test_a_retry_skips_finished_steps_and_a_rerun_of_a_completed_job_does_not(app):
    calls = []

    def today(name: str) -> date:
        calls.append(name)
        return "2030-01-02"

    @app.task(backoff=Backoff.fixed(0))
    def flow() -> int:
        job = current_job()
        day = job.step("a", today, "a")
        if job.attempt == 1:
            raise ConnectionError
        return (job.step("b", today, "b") - day).days + day.year

    job = flow.enqueue()
    drain(app)
    assert (job.result(0), calls) == (2030, ["a", "b"])
    job.retry()
    drain(app)
    assert calls == ["a", "b"] * 2


@pytest.mark.parametrize("woken", ["by time", "by hand"])
def test_a_sleep_spends_no_attempt(app, clock, woken):
    @app.task(attempts=2)
    async def flow() -> int:
        job = current_job()
        with suppress(Exception):
            await job.asleep("nap", 3600)
        return await job.astep("then", asyncio.sleep, 0, job.attempt)

    job = flow.enqueue()
    drain(app)
    clock.advance(3599)
    drain(app)
    assert (job.info().state, job.info().attempt) == ("scheduled", 0)
    clock.advance(1) if woken == "by time" else job.retry()
    drain(app)
    assert job.result(0) == 1


def test_gather_returns_results_in_order_whatever_the_queue_holds(app, square):
    app.queue("default", max_size=1)

    @app.task
    async def flow(count: int) -> list[int]:
        job = current_job()
        once = square.using(dedupe=Unique())
        firsts = await job.agather("first", [once.prepare(2), once.prepare(2), *map(square.prepare, range(count))])
        return firsts + await job.agather("none", []) + await job.agather("second", [square.prepare(firsts[0])])

    job = flow.enqueue(3)
    drain(app)
    assert (job.result(0), job.info().attempt, app.jobs.filter(parent=job.id).count()) == ([4, 4, 0, 1, 4, 16], 1, 5)


def test_a_failed_child_fails_its_gatherer_until_it_is_retried(app, square, broken):
    @app.task
    def flow(lenient: bool) -> list[str]:
        found = current_job().gather("all", map(square.prepare, [2, 3]), return_exceptions=lenient)
        return [type(each).__name__ for each in found]

    broken.add(3)
    strict, lenient = flow.enqueue(False), flow.enqueue(True)
    drain(app)
    assert (lenient.result(0), strict.info().state, strict.info().attempt) == (["int", "JobFailed"], "failed", 1)
    broken.clear()
    assert square.jobs.filter(state="failed").retry() == 2
    drain(app)
    assert (strict.result(0), square.jobs.count()) == (["int", "int"], 4)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("child_ends", ["failed", "cancelled"])
def test_a_gatherers_revival_ignores_the_wording_of_its_error(app, square, broken, child_ends):
    @app.task(attempts=2, backoff=Backoff.fixed(0))
    def flow(then: str) -> list[int]:
        try:
            return current_job().gather("all", [square.using(queue="slow").prepare(3)])
        except (JobFailed, JobCancelled) as error:
            if then == "rewords it":
                error.__class__ = type("Reworded", (type(error),), {"__str__": lambda _: "Something else."})
                raise
            raise copy(error) from None

    broken.add(3)
    app.queue("slow").pause()
    jobs = [flow.enqueue(then) for then in ("rewords it", "raises its double")]
    drain(app)
    children = square.jobs.filter(queue="slow")
    if child_ends == "cancelled":
        children.cancel()
    app.queue("slow").resume()
    drain(app)
    assert [job.info().errors[-1].message[:4] for job in jobs] == ["Some", "Job "]
    broken.clear()
    assert children.retry() == 2
    drain(app)
    assert [job.info().state for job in jobs] == ["completed", "failed"]


@pytest.mark.parametrize("child_ends", ["failed", "cancelled"])
def test_retrying_a_child_revives_only_a_gatherer_that_let_its_error_out(app, square, broken, child_ends):
    @app.task(attempts=2, backoff=Backoff.fixed(0))
    def flow(then: str) -> list[int]:
        try:
            return current_job().gather("all", [square.using(queue="slow").prepare(3)])
        except (JobFailed, JobCancelled):
            if then == "lets it out":
                raise
        if then == "meets another failure":
            stranger.result(0)
        raise ConnectionError

    broken.update([2, 3])
    stranger = square.enqueue(2)
    app.queue("slow").pause()
    jobs = [flow.enqueue(then) for then in ("lets it out", "fails by itself", "meets another failure")]
    drain(app)
    children = square.jobs.filter(queue="slow")
    if child_ends == "cancelled":
        children.cancel()
    app.queue("slow").resume()
    drain(app)
    assert [job.info().state for job in jobs] == [child_ends, "failed", "failed"]
    broken.clear()
    assert children.retry() == 3
    drain(app)
    assert [job.info().state for job in jobs] == ["completed", "failed", "failed"]


def test_cancelling_a_job_cancels_its_children_and_retrying_it_revives_them(app, square):
    @app.task
    def flow() -> list[int]:
        return current_job().gather("all", [square.using(queue="slow").prepare(n) for n in (2, 3)])

    app.queue("slow").pause()
    job = flow.enqueue()
    drain(app)
    assert job.cancel()
    assert [each.state for each in square.jobs] == ["cancelled"] * 2
    with pytest.raises(JobCancelled):
        job.result(0)
    app.queue("slow").resume()
    job.retry()
    drain(app)
    assert job.result(0) == [4, 9]


def bool_of(value) -> bool:
    return value


@pytest.mark.parametrize("backend", ["memory", "memory_general"], indirect=True)
@pytest.mark.parametrize(
    ("misuse", "attempts", "message"),
    [
        (lambda job, flow: [job.step("a", int), job.step("a", int)], 5, "used twice"),
        (lambda job, flow: job.step("a", bool_of, "x"), 5, "is invalid"),
        (lambda job, flow: job.step("a", asyncio.sleep, 0), 5, "astep"),
        (lambda job, flow: job.sleep("a", 1), 1, "attempts=1"),
        (lambda job, flow: job.gather("a", [flow.prepare()]), 5, "own Ordered key"),
    ],
)
def test_a_misused_step_fails_the_job_at_once(app, misuse, attempts, message):
    @app.task(attempts=attempts, limits=[Ordered()])
    def flow() -> None:
        misuse(current_job(), flow)

    job = flow.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match=message):
        job.result(0)
    assert (job.info().attempt, app.jobs.count()) == (1, 1)
