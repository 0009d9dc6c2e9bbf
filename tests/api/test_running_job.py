"""current_job(), progress, watch and fetch."""

import math
import threading

import pytest

from treadle import Fail, InvalidArguments, JobNotFound, LeaseLost, current_job

from .handlers import AT_ONCE, PATIENCE, add, drain, state


def test_a_handler_knows_its_job(app):
    seen = []

    @app.task(queue="q", attempts=4)
    def look(ratio: float, label: str = "none") -> None:
        seen.append(current_job())

    info = look.using(trace_id="t").enqueue(1).info()
    drain(app)
    [job] = seen
    assert (job.id, job.task, job.queue, job.attempt, job.attempts) == (info.id, "look", "q", 1, 4)
    assert (job.enqueued_at, job.run_at, job.trace_id, job.resources) == (info.enqueued_at, info.run_at, "t", None)
    assert job.args == {"ratio": 1.0, "label": "none"}
    with pytest.raises(Exception, match="handler"):
        current_job()


def test_watch_follows_progress_to_the_end(app):
    seen = threading.Semaphore(0)

    @app.task
    def climb() -> str:
        for percent in 25, 75:
            current_job().progress(percent, f"at {percent}")
            assert seen.acquire(timeout=PATIENCE)
        return "top"

    changes = iter(climb.enqueue().watch())
    story = [next(changes)]
    with app.worker():
        for info in changes:
            story.append(info)
            if info.state == "running" and info.progress:
                seen.release()
    steps = [(info.state, info.progress_message) for info in story if info.state != "running" or info.progress]
    assert steps[:-1] == [("ready", None), ("running", "at 25"), ("running", "at 75")]
    assert (story[-1].state, story[-1].result) == ("completed", "top")


def test_the_last_progress_of_a_failed_job_is_kept(app):
    @app.task
    def stumble() -> None:
        for percent in range(61):
            current_job().progress(percent, "going")
        raise Fail

    job = stumble.enqueue()
    drain(app)
    assert [(info.state, info.progress) for info in job.watch()] == [("failed", 60)]


@pytest.mark.parametrize("percent", [-1, 101, math.nan, "half"])
def test_progress_is_a_percentage(local, percent):
    declared = local.task(add)
    declared.enqueue(1)
    [running] = declared.fetch()
    with pytest.raises(InvalidArguments, match="100"):
        running.progress(percent)


def test_a_handler_can_complete_its_own_job(app):
    @app.task
    def early() -> int:
        current_job().complete(1)
        return 2

    job = early.enqueue()
    drain(app)
    assert (job.result(0), job.info().attempt) == (1, 1)


def test_fetch_claims_its_own_tasks_jobs_in_order(app):
    declared = app.task(add)
    app.task(name="other")(add).enqueue(9)
    jobs = [declared.enqueue(n) for n in range(3)]
    fetched = declared.fetch(2)
    assert [(each.id, each.args["a"]) for each in fetched] == [(jobs[0].id, 0), (jobs[1].id, 1)]
    assert [state(job) for job in jobs] == ["running", "running", "ready"]
    fetched[0].complete(10)
    assert jobs[0].result(0) == 10
    assert [len(declared.fetch(5)), len(declared.fetch(5)), len(app.workers())] == [1, 0, 0]


def test_a_fetched_job_fails_as_if_its_handler_had_raised(app):
    declared = app.task(backoff=AT_ONCE)(add)
    job = declared.enqueue(1)
    declared.fetch()[0].fail(OSError("down"))
    [again] = declared.fetch()
    again.fail(Fail("hopeless"))
    assert (state(job), [each.message for each in job.info().errors]) == ("failed", ["down", "hopeless"])


def test_a_fetched_job_takes_one_valid_outcome(app):
    declared = app.task(add)
    job = declared.enqueue(1)
    [running] = declared.fetch()
    running.complete(1)
    with pytest.raises(LeaseLost):
        running.complete(2)
    assert job.result(0) == 1


def test_extending_keeps_one_fetched_job_and_the_other_is_lost(app, clock):
    declared = app.task(add)
    jobs = [declared.enqueue(1), declared.enqueue(2)]
    kept, lost = declared.fetch(2, lease=10)
    kept.extend(100)
    clock.advance(50)
    [again] = declared.fetch(2)
    assert (again.id, again.attempt) == (lost.id, 2)
    for late in lambda: lost.complete(0), lambda: lost.extend(10), lambda: lost.fail(OSError()):
        with pytest.raises(LeaseLost):
            late()
    kept.complete(1)
    again.complete(2)
    assert [job.result(0) for job in jobs] == [1, 2]


def test_a_cancelled_fetched_job_does_not_complete(app):
    declared = app.task(add)
    job = declared.enqueue(1)
    [running] = declared.fetch()
    job.cancel()
    with pytest.raises(LeaseLost):
        running.complete(1)
    assert state(job) == "cancelled"


def test_watching_a_missing_job_raises(local):
    with pytest.raises(JobNotFound):
        list(local.job("nobody").watch())


def test_progress_reported_just_before_complete_is_kept(app):
    @app.task
    def finish() -> None:
        current_job().progress(100, "done")
        current_job().complete()

    job = finish.enqueue()
    app.worker().run_once()
    assert (job.info().state, job.info().progress_message) == ("completed", "done")
