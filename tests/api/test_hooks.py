"""Events, middleware, lifespan and logging."""

import asyncio
import logging
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from contextvars import ContextVar

import pytest
from support.waiting import until

from treadle import App, Fail, InvalidOption, current_job

from .handlers import AT_ONCE, add, add_later, drain, explode, explode_later, linger_later, state

pytestmark = pytest.mark.one_backend

KINDS = ["enqueued", "started", "progress", "completed", "retrying", "failed", "cancelled", "stalled", "timeout"]


def listen(app):
    heard = []
    for kind in KINDS:
        app.on(kind, lambda info, kind=kind: heard.append((kind, info)))
    return heard


def report() -> int:
    current_job().progress(50, "half")
    return 7


@pytest.mark.parametrize(
    ("fn", "options", "kinds"),
    [
        (report, {}, "enqueued started progress completed"),
        (explode, {"attempts": 2, "backoff": AT_ONCE}, "enqueued started retrying started failed"),
        (linger_later, {"attempts": 1, "timeout": 0.05}, "enqueued started timeout failed"),
    ],
)
def test_events_tell_a_jobs_story(app, fn, options, kinds):
    heard = listen(app)
    job = app.task(**options)(fn).enqueue()
    drain(app)
    assert [kind for kind, _ in heard] == kinds.split()
    assert {info.id for _, info in heard} == {job.id}
    states = {"started": "running", "retrying": "retrying", "completed": "completed", "failed": "failed"}
    assert all(info.state == states[kind] for kind, info in heard if kind in states)
    assert all((info.progress, info.progress_message) == (50, "half") for kind, info in heard if kind == "progress")
    assert heard[-1][1].result == job.info().result


def test_controls_and_recovery_have_events_and_an_absorbed_enqueue_has_none(app, clock):
    declared = app.task(add).using(id="one")
    heard = listen(app)
    job = declared.enqueue(1)
    declared.enqueue(1)
    declared.fetch(lease=5)
    clock.advance(6)
    app.worker(queues=["other"]).run_once()
    job.cancel()
    assert [kind for kind, _ in heard if kind != "started"] == ["enqueued", "stalled", "cancelled"]


def test_listeners_come_and_go(local):
    declared = local.task(add)
    always, first = [], []

    @local.on("enqueued")
    def note(info):
        always.append(info.args["a"])

    local.once("enqueued", lambda info: first.append(info.args["a"]))
    local.enqueue_many([declared.prepare(1), declared.prepare(2)])
    local.off("enqueued", note)
    declared.enqueue(3)
    assert (always, first) == ([1, 2], [1])
    with pytest.raises(InvalidOption, match="Did you mean 'completed'"):
        local.on("complete", note)


@pytest.mark.parametrize("kind", ["enqueued", "started", "completed"])
def test_a_broken_listener_is_logged_and_harms_nothing(local, kind, caplog):
    heard = []
    local.on(kind, lambda info: explode("bad listener"))
    local.on(kind, heard.append)
    job = local.task(add).enqueue(1)
    drain(local)
    assert (job.result(0), job.info().attempt, len(heard)) == (1, 1, 1)
    assert "bad listener" in caplog.text


def test_a_listener_may_use_the_app(local):
    first, second = local.task(add), local.task(add_later)
    local.once("completed", lambda info: second.using(id="next").enqueue(info.result + 1))
    with local.worker():
        first.enqueue(1)
        until(lambda: second.jobs.count())
        assert second.job("next").result(30) == 2


def test_an_async_listener_is_awaited(local):
    heard = []

    @local.on("completed")
    async def note(info):
        await asyncio.sleep(0)
        heard.append(info.result)

    local.task(add).enqueue(1)
    drain(local)
    assert heard == [1]


@pytest.mark.parametrize("fn", [explode, explode_later])
def test_middleware_wraps_each_attempt_and_sees_its_error(local, fn):
    trail = []

    @local.middleware
    async def outer(job):
        trail.append(f"outer {job.attempt}")
        try:
            yield
        finally:
            trail.append("outer done")

    @local.middleware
    def inner(job):
        try:
            yield
        except ValueError as error:
            trail.append(f"inner saw {error}")
            raise

    job = local.task(attempts=2, backoff=AT_ONCE)(fn).enqueue()
    drain(local)
    assert trail == ["outer 1", "inner saw boom", "outer done", "outer 2", "inner saw boom", "outer done"]
    assert state(job) == "failed"


@pytest.mark.parametrize("is_async", [False, True])
def test_sync_middleware_runs_in_the_handlers_own_thread_and_context(local, is_async):
    thread = ContextVar("thread")

    @local.middleware
    def mark(job):
        token = thread.set(threading.get_ident())
        yield
        thread.reset(token)

    def check() -> bool:
        return thread.get() == threading.get_ident()

    async def async_check() -> bool:
        return check()

    job = local.task(attempts=1)(async_check if is_async else check).enqueue()
    drain(local)
    assert job.result(0) is True


def test_middleware_can_refuse_a_job(local):
    ran = []

    @local.middleware
    def guard(job):
        if job.meta.get("tenant") != "acme":
            raise Fail("unknown tenant")
        yield

    job = local.task(name="note")(lambda: ran.append(1)).enqueue()
    drain(local)
    assert (ran, [each.message for each in job.info().errors]) == ([], ["unknown tenant"])


def test_middleware_must_be_a_generator(local):
    with pytest.raises(InvalidOption, match="yield"):
        local.middleware(lambda job: None)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_lifespan_runs_once_around_the_jobs_on_their_loop(is_async):
    trail = []

    @contextmanager
    def lifespan(app):
        trail.append(app)
        yield threading.get_ident()
        trail.append("closed")

    @asynccontextmanager
    async def async_lifespan(app):
        with lifespan(app) as thread:
            yield thread

    with closing(App("memory://", lifespan=async_lifespan if is_async else lifespan)) as app:

        @app.task
        async def use() -> None:
            trail.append(current_job().resources == threading.get_ident())

        app.enqueue_many([use.prepare(), use.prepare()])
        drain(app)
        assert trail == [app, True, True, "closed"]


def test_a_lifespan_that_fails_stops_the_worker_before_it_claims():
    @contextmanager
    def lifespan(app):
        yield explode("no database")

    with closing(App("memory://", lifespan=lifespan)) as app:
        job = app.task(add).enqueue(1)
        with pytest.raises(ValueError, match="no database"):
            drain(app)
        with pytest.raises(ValueError, match="no database"), app.worker():
            pass
        assert (state(job), job.info().attempt) == ("ready", 0)


@pytest.mark.parametrize("logger", [None, logging.getLogger("shop.jobs")])
def test_a_failure_is_logged_with_its_job_and_never_its_arguments(logger, caplog):
    caplog.set_level(logging.DEBUG)
    with closing(App("memory://", logger=logger)) as app:

        @app.task(attempts=1)
        def log_in(password: str) -> None:
            explode()

        job = log_in.enqueue("hunter2")
        drain(app)
    [record] = [each for each in caplog.records if each.levelno >= logging.ERROR]
    assert record.name.startswith(logger.name if logger else "treadle")
    assert (record.job_id, record.task) == (job.id, "log_in")
    assert "ValueError: boom" in caplog.text
    assert "hunter2" not in caplog.text
