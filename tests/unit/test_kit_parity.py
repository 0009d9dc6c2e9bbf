"""Each scenario must end the same way under a real worker, under `Sandbox.drain` and under `running_job`.

A scenario declares its tasks, and returns the call to make. What its handlers note, and how the call ends, is compared.
"""

import asyncio
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date

import pytest

from treadle import (
    App,
    Backoff,
    Concurrency,
    Depends,
    Every,
    Fail,
    JobFailed,
    Retry,
    Unique,
    current_job,
)
from treadle.testing import isolate, running_job

SCENARIOS = {}
TENANT = ContextVar("tenant", default="nobody")


def scenario(expected, *, alone=True):
    """`alone` is false for a scenario that needs more than one call of its handler, or other jobs to run."""

    def add(declare):
        SCENARIOS[declare.__name__] = declare, expected, alone

    return add


def gathering(app, *calls):
    """A task that gathers the calls, and names the errors among the results."""

    def parent():
        return [named(each) for each in current_job().gather("all", calls, return_exceptions=True)]

    return app.task(parent)


def named(value):
    if isinstance(value, JobFailed):
        return f"JobFailed: {[error.type for error in value.info.errors]}"
    return type(value).__name__ if isinstance(value, Exception) else value


def tried(action):
    try:
        return action()
    except Exception as error:
        return named(error)


@scenario(["StepError"] * 3)
def repeated_names(app):
    @app.task
    def flow():
        job = current_job()
        job.step("a", int)
        return [
            tried(each) for each in (lambda: job.step("a", int), lambda: job.sleep("a", 0), lambda: job.gather("a", []))
        ]

    return flow


@scenario(["3", "datetime.date(2030, 1, 2)", "StepError"])
def steps_pass_through_the_codec(app):
    def number() -> int:
        return "3"

    def day() -> date:
        return "2030-01-02"

    @app.task
    def flow():
        job = current_job()
        return [
            repr(job.step("a", number)),
            repr(job.step("b", day)),
            tried(lambda: job.step("c", asyncio.sleep, 0)),
        ]

    return flow


@scenario("StepError")
def async_steps_and_sleeps(app):
    @app.task
    async def flow():
        job = current_job()
        await job.astep("a", asyncio.sleep, 0)
        await job.asleep("nap", 0.01)
        try:
            await job.astep("nap", int)
        except Exception as error:
            return named(error)

    return flow


@scenario("InvalidOption")
def a_bad_sleep(app):
    return app.task(lambda: tried(lambda: current_job().sleep("nap", "soon")), name="flow")


@scenario("LeaseLost")
def completing_twice(app):
    seen = []

    @app.task
    def twice():
        current_job().complete()
        seen.append(tried(current_job().complete))

    return app.task(lambda: current_job().gather("all", [twice.prepare()]) and seen[0], name="flow")


@scenario("JobFailed: ['KeyError', 'KeyError', 'KeyError']")
def gather_raises_for_a_child(app):
    child = app.task(lambda: {}["key"], name="child")
    return app.task(lambda: tried(lambda: current_job().gather("all", [child.prepare()])), name="flow")


@scenario([2, "JobFailed: ['Fail']", "JobFailed: ['KeyError']", "JobFailed: ['TimeoutError']", "JobCancelled"])
def the_ends_of_children(app):
    @app.task(retry_on=[OSError])
    def child(how: str) -> int:
        if how == "retry" and current_job().attempt == 2:
            return 2
        raise {"retry": Retry(0), "fail": Fail(), "error": KeyError()}[how]

    @app.task(timeout=0.01, attempts=1)
    async def slow():
        await asyncio.sleep(5)

    cancels = app.task(lambda: app.job(current_job().id).cancel() and None, name="cancels")
    return gathering(app, *map(child.prepare, ["retry", "fail", "error"]), slow.prepare(), cancels.prepare())


@scenario([[1], "JobFailed: ['ValueError']"])
def a_batch_gets_a_list(app):
    @app.batch(5, attempts=1)
    def each(items: list[int]) -> list[list[int] | Exception]:
        return [[item] if item else ValueError() for item in items]

    return gathering(app, each.prepare(1), each.prepare(0))


@scenario(["3", "ResultNotStored"])
def results_pass_through_the_codec(app):
    lock = app.task(lambda: threading.Lock(), name="lock")

    @app.task
    def number() -> int:
        return "3"

    @app.task
    def flow():
        first, second = current_job().gather("all", [number.prepare(), lock.prepare()])
        return [repr(first), tried(lambda: second.locked())]

    return flow


@scenario([1, 1, 3])
def dedupe_limits_and_placeholders(app):
    runs = []
    child = app.task(lambda: runs.append(1) or len(runs), name="child", dedupe=Unique(), limits=[Concurrency(1)])
    one, add = app.task(lambda: 1, name="one"), app.task(lambda n: n + 2, name="add")
    return gathering(app, child.prepare(), child.prepare(), add.prepare(one.prepare().future_result))


@scenario([[2, 4], [6]])
def nested_gathers_of_async_children(app):
    @app.task(dedupe=Unique())
    async def double(n: int) -> int:
        await current_job().asleep("nap", 0.01)
        return 2 * n

    @app.task
    async def doubles(numbers: list[int]) -> list[int]:
        return await current_job().agather("all", map(double.prepare, numbers))

    @app.task
    async def flow():
        return await current_job().agather("all", [doubles.prepare([1, 2]), doubles.prepare([3])])

    return flow


@scenario([True, "QueueFull", False])
def max_size_and_dedupe_of_an_enqueue(app):
    app.queue("small", max_size=1)
    child = app.task(lambda n: n, name="child", queue="small", dedupe=Unique()).using(delay=3600)
    return app.task(lambda: [tried(lambda n=n: child.enqueue(n).created) for n in (1, 2, 1)], name="flow")


@scenario([["db", "resource", "set"], ["db", "resource", "set"]])
def middleware_providers_and_resources(app):
    @app.middleware
    def around(job):
        if job.task == "child":
            assert TENANT.get() == "nobody"  # what one job set, the next does not see
            TENANT.set("set")
        yield

    @app.task(attempts=1)
    def child(*, db: str = Depends(lambda: "db")):
        return [db, current_job().resources, TENANT.get()]

    return gathering(app, child.prepare(), child.prepare())


@scenario([1, 2], alone=False)
def a_handler_starts_again_and_a_step_does_not(app):
    steps, starts = [], []

    @app.task
    def flow():
        starts.append(current_job().step("once", lambda: steps.append(1)))
        if len(starts) == 1:
            current_job().sleep("nap", 0.2)
        return [len(steps), len(starts)]

    return flow


@scenario(["cancelled", "ready"], alone=False)
def expiry_and_pauses(app):
    app.queue("paused").pause()
    child = app.task(lambda: None, name="child", queue="paused")
    jobs = [child.using(expires=0.001).enqueue(), child.enqueue()]
    return polling(app, lambda: (states := [job.info().state for job in jobs])[0] != "ready" and states)


@scenario(["heard", "mourned", "ticked"], alone=False)
def topics_on_failure_and_schedules(app):
    seen = set()
    topic = app.topic("news", str)
    topic.subscribe(app.task(lambda text: seen.add(text), name="hear"))
    mourn = app.task(lambda: seen.add("mourned"), name="mourn")
    app.task(lambda: seen.add("ticked"), name="tick", schedule=Every(1, times=1))
    app.task(lambda: topic.publish("heard") and 1 / 0, name="fails", attempts=1, on_failure=mourn.prepare()).enqueue()
    return polling(app, lambda: len(seen) == 3 and sorted(seen))


def polling(app, look):
    @app.task
    def poll():
        if found := look():
            return found
        raise Retry(0.05, spend=False)

    return poll


def under_a_worker(app, declare):
    job = declare(app).enqueue()
    with app.worker(poll=0.02):
        return job.result(10)


def under_drain(app, declare):
    with isolate(app) as sandbox:
        job = declare(app).enqueue()
        for _ in range(10):
            sandbox.drain(raises=False)
            sandbox.advance(1)
        return job.result(0)


def under_running_job(app, declare):
    task = declare(app)
    with running_job(resources="resource"):
        value = task.fn()
        return asyncio.run(value) if asyncio.iscoroutine(value) else value


@pytest.mark.parametrize(
    ("name", "run"),
    [
        (name, run)
        for name, (_, _, alone) in SCENARIOS.items()
        for run in [under_a_worker, under_drain, under_running_job][: 2 + alone]
    ],
)
def test_a_scenario_ends_the_same_way(name, run):
    @contextmanager
    def lifespan(app):
        yield "resource"

    declare, expected, _ = SCENARIOS[name]
    app = App("memory://", lifespan=lifespan, defaults={"attempts": 3, "backoff": Backoff.fixed(0.01, jitter=0)})
    assert run(app, declare) == expected
