"""A handler whose result cannot be stored has still done its work."""

import asyncio
import io
from typing import Any

import pytest
from pydantic import BaseModel

from treadle import App, JobFailed, ResultNotStored, current_job

from .handlers import AT_ONCE, drain, state

pytestmark = pytest.mark.one_backend


class Point(BaseModel):
    x: int


class Mean(float):
    """As numpy's float64 is."""


class Unreadable(dict):
    def values(self):
        raise RuntimeError


def closed_file():
    with io.StringIO() as file:
        return file


def returning(app, value, annotation=None):
    def produce():
        return value

    if annotation:
        produce.__annotations__ = {"return": annotation}
    return app.task(produce)


@pytest.mark.parametrize(
    ("value", "annotation", "why"),
    [
        ((3, "rows"), None, r"Annotate it as tuple\[int, str\]"),
        ((3, "rows"), Any, "tuple"),
        ({"pair": (1, 2)}, dict, "'pair' would arrive changed"),
        (Point(x=1), None, "Annotate it as Point"),
        ({404: 2}, None, r"Annotate it as dict\[int, int\]"),
        ({"mean": Mean(1.5)}, None, r"float\(x\)"),
        (object(), None, "no JSON form"),
        (closed_file(), None, "no JSON form"),
        (Unreadable(a=1), None, "RuntimeError"),
        ("\ud800", None, "surrogate"),
        ("x" * 2000, None, "max_payload"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_job_completes_and_result_says_why_there_is_no_value(value, annotation, why):
    app = App("memory://", max_payload=1000)
    job = returning(app, value, annotation).enqueue()
    drain(app)
    assert (state(job), job.info().attempt, job.info().errors) == ("completed", 1, [])
    for handle in job, app.job(job.id):
        with pytest.raises(ResultNotStored, match=why):
            handle.result(0)
    app.close()


def test_a_result_that_its_annotation_rules_out_fails(local):
    job = returning(local, [1], dict).enqueue()
    drain(local)
    assert state(job) == "failed"


def test_a_coroutine_that_was_never_awaited_fails(local):
    work = asyncio.sleep(0)

    @local.task
    async def forgetful():
        return work

    job = forgetful.enqueue()
    drain(local)
    work.close()
    with pytest.raises(JobFailed, match="Await it"):
        job.result(0)


def test_no_value_is_taken_for_the_marker(local):
    job = returning(local, 'unstored "why"').enqueue()
    drain(local)
    assert (job.result(0), job.info().result_error) == ('unstored "why"', None)


def test_only_what_needs_the_value_is_stopped(app):
    pair = returning(app, (1, 2))

    @app.task
    def take(value=None, other=None):
        return value

    @app.task
    def gathering(use: bool):
        first, second = current_job().gather("both", [pair.prepare(), take.prepare(5)])
        return first[0] if use else second

    source = pair.enqueue()
    early = take.enqueue([source.future_result])
    after = take.using(after=[source]).enqueue(take.prepare(7).future_result)
    ignoring, using = gathering.enqueue(False), gathering.enqueue(True)
    drain(app)
    late = take.enqueue(1, source.future_result)
    drain(app)
    assert (after.result(0), ignoring.result(0)) == (7, 5)
    for job in early, late, using:
        with pytest.raises(JobFailed, match=r"ResultNotStored: Job \w+ completed.*tuple\[int, int\]"):
            job.result(0)
        assert len(job.info().errors) == 1


@pytest.mark.parametrize("use", [False, True])
def test_a_step_runs_once_and_never_replays_another_value(local, use):
    calls, seen = [], []

    @local.task(backoff=AT_ONCE)
    def flow():
        value = current_job().step("send", lambda: calls.append(1) or (1, 2))
        if current_job().attempt == 1:
            seen.append(value)
            raise OSError
        return len(value) if use else "done"

    job = flow.enqueue()
    drain(local)
    assert (calls, seen) == ([1], [(1, 2)])
    if use:
        with pytest.raises(JobFailed, match="Step 'send' completed, but its result was not stored"):
            job.result(0)
    else:
        assert job.result(0) == "done"


def test_each_member_of_a_batch_has_its_own_result(local):
    @local.batch(size=2, wait=0)
    def many(items: list[int]):
        return [(item,) if item else item for item in items]

    plain, odd = many.enqueue(0), many.enqueue(1)
    drain(local)
    assert (plain.result(0), state(odd)) == (0, "completed")
    assert "tuple" in odd.info().result_error
    assert "An item in the result of many()" in odd.info().result_error


def test_complete_takes_such_a_result(local):
    @local.task
    def early():
        current_job().complete((1, 2))
        raise OSError

    fetched = early.enqueue()
    [running] = early.fetch()
    running.complete({1})
    handled = early.enqueue()
    drain(local)
    assert "set[int]" in fetched.info().result_error
    assert "tuple[int, int]" in handled.info().result_error
