import asyncio
from contextlib import suppress
from contextvars import ContextVar

import pytest

from treadle import InvalidOption, QueueFull, current_job

from .handlers import add

pytestmark = pytest.mark.one_backend

REQUEST = ContextVar("request", default="none")


def stamp(jobs):
    for job in jobs:
        job.meta["request"] = REQUEST.get()
    yield


def test_it_surrounds_each_write_and_sees_every_job(app):
    declared, seen = app.task(add), []

    @app.enqueue_middleware
    def watch(jobs):
        before = app.jobs.count()
        yield
        seen.append(([(job.id, job.task, job.queue) for job in jobs], app.jobs.count() - before))

    one = declared.using(queue="other").enqueue(1)
    many = app.enqueue_many([declared.prepare(2), app.prepare("add", {"a": 3})])
    dependant = declared.enqueue(declared.prepare(4).future_result)
    assert app.enqueue_many([]) == []
    assert seen == [
        ([(one.id, "add", "other")], 1),
        ([(job.id, "add", "default") for job in many], 2),
        ([(id, "add", "default") for id in (*dependant.info().needs, dependant.id)], 2),
    ]


def test_each_job_keeps_the_meta_that_it_was_given(app):
    declared = app.task(add).using(meta={"kept": "yes", "dropped": "yes"})

    @app.enqueue_middleware
    def number(jobs):
        for position, job in enumerate(jobs):
            job.meta["half"] = str(position // 2)
            job.trace_id = f"trace-{position // 3}"
            del job.meta["dropped"]
        jobs.clear()  # the list is the middleware's own
        yield

    infos = [job.info() for job in app.enqueue_many(declared.prepare(n) for n in range(4))]
    assert [(info.meta, info.trace_id) for info in infos] == [
        ({"kept": "yes", "half": str(n // 2)}, f"trace-{n // 3}") for n in range(4)
    ]


def test_it_runs_in_the_callers_context_for_every_kind_of_enqueue(local):
    local.enqueue_middleware(stamp)
    declared, topic = local.task(add), local.topic("numbers", int)
    topic.subscribe(declared)

    @local.task
    def parent() -> list[int]:
        REQUEST.set("handler")
        return current_job().gather("children", [declared.prepare(1)])

    async def request(name):
        REQUEST.set(name)
        return [await declared.aenqueue(1), *await topic.apublish(2)]

    async def main():
        return await asyncio.gather(request("a"), request("b"))

    assert [[job.info().meta["request"] for job in jobs] for jobs in asyncio.run(main())] == [["a", "a"], ["b", "b"]]
    job = parent.enqueue()
    local.worker().run(until_empty=True)
    assert job.result() == [1]
    assert [info.meta for info in local.jobs.filter(parent=job.id)] == [{"request": "handler"}]


def test_the_first_is_outermost(local):
    order = []
    for name in "outer", "inner":

        def around(jobs, name=name):
            order.append(f"{name} in")
            yield
            order.append(f"{name} out")

        local.enqueue_middleware(around)
    local.task(add).enqueue(1)
    assert order == ["outer in", "inner in", "inner out", "outer out"]


def test_an_error_before_the_yield_stores_nothing(local):
    @local.enqueue_middleware
    def refuse(jobs):
        raise PermissionError("not now")
        yield

    with pytest.raises(PermissionError):
        local.task(add).enqueue(1)
    assert local.jobs.count() == 0


def test_it_cannot_hide_a_failed_write(local):
    declared, caught = local.task(add), []
    local.queue("default", max_size=1)

    @local.enqueue_middleware
    def swallow(jobs):
        with suppress(QueueFull):
            yield
        caught.append(len(jobs))

    with pytest.raises(QueueFull):
        local.enqueue_many([declared.prepare(1), declared.prepare(2)])
    assert (caught, local.jobs.count()) == ([2], 0)


@pytest.mark.parametrize(
    ("value", "problem"), [(1, "strings to strings"), (["x"], "strings"), ("x" * 20_000, "at most")]
)
def test_bad_meta_is_refused(local, value, problem):
    @local.enqueue_middleware
    def spoil(jobs):
        jobs[0].meta["key"] = value
        yield

    with pytest.raises(InvalidOption, match=f"enqueue middleware.*{problem}"):
        local.task(add).enqueue(1)
    assert local.jobs.count() == 0


def test_only_a_sync_generator_is_taken(local):
    async def asynchronous(jobs):
        yield

    for wrong in asynchronous, print:
        with pytest.raises(InvalidOption, match="sync generator"):
            local.enqueue_middleware(wrong)
