"""Depends, and the test kit's stubs."""

import asyncio
import functools
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Annotated
from unittest import mock

import pytest
from pydantic import Field

from treadle import Depends, InvalidArguments, InvalidOption, TreadleError, current_job
from treadle.testing import isolate, running_job

from .handlers import add, add_later, drain

TENANT = ContextVar("tenant", default=None)
either_provider = pytest.mark.parametrize("async_provider", [False, True], ids=["sync_provider", "async_provider"])
either_handler = pytest.mark.parametrize("async_handler", [False, True], ids=["sync_handler", "async_handler"])


def session(log, is_async, *, on_exit=lambda: None):
    """A generator provider that notes how it ends, and swallows errors."""

    @contextmanager
    def scope(place):
        began, token = place(), TENANT.set("acme")
        try:
            yield "db"
        except BaseException as error:
            log.append(type(error).__name__)
        else:
            log.append("commit")
        TENANT.reset(token)
        assert place() is began
        on_exit()

    def blocking():
        with scope(threading.current_thread) as value:
            yield value

    async def awaiting():
        with scope(asyncio.current_task) as value:
            await asyncio.sleep(0)
            yield value

    return awaiting if is_async else blocking


def handler(provider, is_async, body):
    def blocking(*, db: str = Depends(provider)):
        return body(db)

    async def awaiting(*, db: str = Depends(provider)):
        return body(db)

    return awaiting if is_async else blocking


@either_provider
@either_handler
@pytest.mark.parametrize("sandboxed", [False, True], ids=["worker", "sandbox"])
def test_a_generator_surrounds_the_handler(local, async_provider, async_handler, sandboxed):
    def sleeps(db):
        current_job().sleep("nap", 0.01)

    def broken():
        raise OSError

    cases = {
        "returns": (lambda db: f"{db} {TENANT.get()}", lambda: None),
        "raises": (lambda db: 1 / 0, lambda: None),
        "sleeps": (sleeps, lambda: None),
        "exit_fails": (lambda db: None, broken),
        "exit_fails_in_sleep": (lambda db: current_job().sleep("nap", 3600), broken),
    }
    logs, tasks = {name: [] for name in cases}, {}
    for name, (body, on_exit) in cases.items():
        fn = handler(session(logs[name], async_provider, on_exit=on_exit), async_handler, body)
        tasks[name] = local.task(name=name, attempts=2, retry_on=(KeyError,))(fn)

    def check(run):
        jobs = [each.enqueue() for each in tasks.values()]
        run(jobs)
        assert jobs[0].result(0) == "db acme"
        assert [(job.info().state, [error.type for error in job.info().errors]) for job in jobs[1:]] == [
            ("failed", ["ZeroDivisionError"]),
            ("completed", []),
            ("failed", ["OSError"]),
            ("failed", ["OSError"]),
        ]

    def in_worker(jobs):
        drain(local)
        while jobs[2].info().state != "completed":
            drain(local)

    if sandboxed:
        with isolate(local) as sandbox:
            check(lambda jobs: (sandbox.drain(raises=False), sandbox.advance(1), sandbox.drain()))
    else:
        check(in_worker)
    assert list(logs.values()) == [["commit"], ["ZeroDivisionError"], ["commit", "commit"], ["commit"], ["commit"]]


@either_handler
def test_providers_use_others_and_each_runs_once_in_an_attempt(local, async_handler):
    log = []

    @contextmanager
    def pool():
        log.append("pool")
        yield "p"
        log.append("/pool")

    @asynccontextmanager
    async def connection(pool=Depends(pool)):
        log.append("connection")
        yield pool + "c"
        log.append("/connection")

    async def user(pool=Depends(pool)):
        return pool + "u"

    class Service:
        def __init__(self, connection=Depends(connection), user=Depends(user)):
            self.parts = [connection, user, current_job().task]

    declared = local.task(name="t")(handler(Service, async_handler, lambda service: service.parts))
    for _ in range(2):
        job = declared.enqueue()
        drain(local)
        assert (job.result(), job.info().args) == (["pc", "pu", "t"], {})
    assert log == ["pool", "connection", "/connection", "/pool"] * 2


def test_a_sync_provider_runs_on_a_blocking_handlers_thread_and_off_the_loop(local):
    jobs = [
        local.task(handler(lambda: threading.get_ident(), is_async, lambda id: id == threading.get_ident())).enqueue()
        for is_async in (False, True)
    ]
    drain(local)
    assert [job.result() for job in jobs] == [True, False]


def test_a_provider_ends_even_if_the_timeout_came_while_it_began(local):
    log = []

    def slow():
        current_job().wait_for_stop(5)
        threading.Event().wait(0.7)  # past the time that a handler gets to return
        try:
            yield
        except BaseException as error:
            log.append(type(error))

    job = local.task(timeout=0.05, attempts=1)(handler(slow, True, log.append)).enqueue()
    drain(local)
    assert (job.info().state, log) == ("failed", [asyncio.CancelledError])


def test_providers_surround_a_batch_and_a_plain_wrapper_of_an_async_function(local):
    log = []

    @local.batch(5)
    def many(items: list[int], *, db: str = Depends(session(log, True))) -> list[str]:
        return [f"{db}{item}" for item in items]

    inner = handler(session(log, False), True, log.append)
    wrapped = local.task(functools.wraps(inner)(lambda **kwargs: inner(**kwargs)))
    with isolate(local) as sandbox:
        jobs = [many.enqueue(1), many.enqueue(2)]
        sandbox.drain()
        assert ([job.result(0) for job in jobs], log) == (["db1", "db2"], ["commit"])
        wrapped.enqueue()
        sandbox.drain()
    asyncio.run(wrapped.fn())
    assert log[1:] == ["db", "commit"] * 2


@either_provider
@either_handler
def test_a_direct_call_runs_the_providers_that_it_leaves_out(local, async_provider, async_handler):
    log = []
    declared = local.task(handler(session(log, async_provider), async_handler, lambda db: [db, current_job().id]))
    finish = asyncio.run if async_handler else lambda value: value
    with running_job(id="7") as job:
        assert (finish(declared.fn(db="mine")), log) == (["mine", "7"], [])
        assert (finish(declared.fn()), log) == (["db", "7"], ["commit"])
        assert job.gather("children", [declared.using(id="8").prepare()]) == [["db", "8"]]


def test_a_job_cannot_be_given_a_provided_parameter(local):
    @local.task
    def fixed(n: int, *, db: str = Depends(str)): ...

    @local.task
    def open_ended(n: int, *, db: str = Depends(str), **others: str): ...

    for declared in fixed, open_ended:
        with pytest.raises(InvalidArguments, match=r"gets 'db' from Depends\(str\)"):
            declared.enqueue(1, db="x")
        with pytest.raises(InvalidArguments, match=r"gets 'db' from Depends\(str\)"):
            local.enqueue(declared.name, {"n": 1, "db": "x"})


def test_a_provider_that_cannot_be_called_is_refused():
    with pytest.raises(InvalidOption, match="uncalled"):
        Depends(session([], False)())
    with pytest.raises(InvalidOption, match="needs 'request'"):
        Depends(lambda request: None)


@pytest.mark.parametrize("fn", [add, add_later])
def test_a_stub_runs_in_place_of_a_handler_until_isolate_ends(local, fn):
    declared, spy = local.task(fn), mock.AsyncMock(return_value=9)
    with isolate(local) as sandbox:
        for stub, result in [(lambda x, y: x * y, 6), (spy, 9)]:
            sandbox.stub(declared.using(priority=1), stub)
            job = declared.enqueue(2, 3)
            sandbox.drain()
            assert job.result(0) == result
    spy.assert_awaited_once_with(a=2, b=3)
    with pytest.raises(TreadleError, match="ended"):
        sandbox.stub(declared, spy)
    job = declared.enqueue(2, 3)
    drain(local)
    assert job.result() == 5


def test_a_stub_replaces_a_provider_wherever_it_is_used(local):
    def url():
        return "real"

    declared = local.task(handler(lambda url=Depends(url): f"db:{url}", False, str))
    with isolate(local) as sandbox:
        sandbox.stub(url, lambda real=Depends(url): f"not {real}")
        job = declared.enqueue()
        sandbox.drain()
        assert job.result(0) == declared.fn() == "db:not real"
        with pytest.raises(InvalidOption, match="provider that a task"):
            sandbox.stub(declared.fn, url)
    assert declared.fn() == "db:real"


def test_a_stubbed_task_runs_only_the_providers_that_its_stub_names(local):
    log = []
    declared = local.task(handler(session(log, False), False, str))
    with isolate(local) as sandbox:
        for stub, result, ended in [(lambda: "none", "none", []), (lambda db: db * 2, "dbdb", ["commit"])]:
            sandbox.stub(declared, stub)
            job = declared.enqueue()
            sandbox.drain()
            assert (job.result(0), log) == (result, ended)


def test_replacing_fn_is_refused_and_names_stub(local):
    declared = local.task(add)
    with pytest.raises(AttributeError, match="stub"):
        declared.fn = print
    with pytest.raises(AttributeError, match="stub"), mock.patch.object(declared, "fn"):
        pass
    assert declared.fn is add


@either_provider
@either_handler
def test_a_provider_commits_nothing_of_a_stopped_handler_that_returns(local, async_provider, async_handler):
    def outlasts_its_timeout(db):
        assert current_job().wait_for_stop(5)

    def completes_first(db):
        current_job().complete("done")
        current_job().wait_for_stop(0.25)

    partial, whole = [], []
    jobs = [
        local.task(name=body.__name__, timeout=0.2, attempts=1)(
            handler(session(log, async_provider), async_handler, body)
        )
        for body, log in [(outlasts_its_timeout, partial), (completes_first, whole)]
    ]
    stopped = jobs[0].enqueue()
    drain(local)
    assert (partial, stopped.info().errors[-1].type) == (["CancelledError"], "TimeoutError")
    if not async_handler and not async_provider:  # a timeout cancels whatever awaits
        completed = jobs[1].enqueue()
        drain(local)
        assert (whole, completed.result(0)) == (["commit"], "done")


def test_depends_in_a_providers_annotation_is_refused():
    def optional(db: Annotated[str, Depends(str)] = "unset"): ...
    def required(db: Annotated[str, Depends(str)]): ...

    for provider in (optional, required):
        with pytest.raises(InvalidOption, match="in its annotation"):
            Depends(provider)


def test_a_field_as_a_providers_default_is_refused(local):
    def paging(size: int = Field(10)): ...

    with pytest.raises(InvalidOption, match="Write a plain default"):
        local.task(handler(paging, False, print))


def test_a_depends_that_a_decorator_hid_says_so(local):
    def query(*, db=Depends(str)):
        db.execute()

    job = local.task(name="hidden", attempts=1)(lambda: query()).enqueue()
    drain(local)
    assert "functools.wraps" in job.info().errors[-1].message
