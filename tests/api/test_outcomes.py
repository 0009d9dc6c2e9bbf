"""An attempt's outcome is recorded, whatever its handler, middleware, listeners and logging raise."""

import asyncio
import logging
import threading
from contextlib import closing

import pytest
from support.waiting import until

from treadle import App, Backoff, Fail, Retry, current_job
from treadle.worker.runner import Runner

from .handlers import AT_ONCE, PATIENCE, add, add_later, drain, explode, explode_later, reach, state


def raising(error):
    def raise_it(*args, **kwargs):
        raise error

    return raise_it


@pytest.fixture
def logged():
    """An app with a logger of its own, and that logger's one handler."""
    logger, handler = logging.Logger("own", logging.DEBUG), logging.Handler()
    logger.addHandler(handler)
    with closing(App("memory://", logger=logger)) as app:
        yield app, handler


def test_a_failure_is_logged_under_a_record_factory_that_sets_job_id(local, caplog):
    make = logging.getLogRecordFactory()

    def factory(*args, **kwargs):
        record = make(*args, **kwargs)
        record.job_id = "-"
        return record

    job = local.task(attempts=1)(explode).enqueue()
    logging.setLogRecordFactory(factory)
    try:
        drain(local)
    finally:
        logging.setLogRecordFactory(make)
    [record] = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert (state(job), record.job_id, record.exc_info[0]) == ("failed", job.id, ValueError)


@pytest.mark.parametrize("part", ["factory", "filter", "handler"])
def test_logging_that_raises_changes_no_job(logged, part, capsys):
    app, handler = logged
    owner, name = {"factory": (app.logger, "makeRecord"), "filter": (handler, "filter"), "handler": (handler, "emit")}[
        part
    ]
    setattr(owner, name, raising(SystemExit(1)))
    jobs = [app.task(attempts=2, backoff=AT_ONCE)(fn).enqueue() for fn in (explode, explode_later)]
    jobs.append(app.task(add).enqueue(1))
    drain(app, concurrency=1)
    assert list(map(state, jobs)) == ["failed", "failed", "completed"]
    assert "failed for good after ValueError: boom" in capsys.readouterr().err


def test_a_blocked_log_handler_holds_up_no_job(logged):
    app, handler = logged
    released, messages = threading.Event(), []
    handler.emit = lambda record: released.wait(PATIENCE) and messages.append(record.getMessage())
    failed = [app.task(attempts=1)(fn).enqueue() for fn in (explode, explode_later)]
    healthy = app.task(add_later).enqueue(1)
    with app.worker(concurrency=1):
        try:
            assert healthy.result(8) == 1
            until(lambda: set(map(state, failed)) == {"failed"}, 8)
            assert messages == []
        finally:
            released.set()
    assert sum("failed for good" in each for each in messages) == 2


def test_a_listener_that_exits_stops_neither_the_loop_nor_later_listeners(local):
    async def leave(info):
        raise SystemExit(1)

    heard = []
    for listener in raising(KeyboardInterrupt()), leave, heard.append:
        local.on("completed", listener)
    task = local.task(add_later)
    with local.worker():
        for n in 1, 2:
            assert task.enqueue(n).result(10) == n
            until(lambda n=n: len(heard) == n, 10)


class Falsy(Exception):
    def __len__(self):
        return 0


class Hostile(Exception):
    __hash__ = None
    __str__ = __repr__ = __bool__ = __eq__ = raising(SystemExit(1))


def cyclic():
    first, second = ValueError("first"), ValueError("second")
    first.__cause__, second.__cause__ = second, first
    return first


def long_chain():
    error = None
    for _ in range(1500):
        error, cause = OSError("again"), error
        error.__cause__ = cause
    return error


@pytest.mark.parametrize("async_middleware", [False, True])
def test_any_exception_fails_its_job_under_its_own_name(local, async_middleware):
    errors = {"Falsy": Falsy, "Hostile": Hostile, "ValueError": cyclic, "OSError": long_chain, "SystemExit": SystemExit}

    def blocking(name: str) -> None:
        raise errors[name]()

    async def on_loop(name: str) -> None:
        blocking(name)

    def decorated(name: str) -> None:
        return on_loop(name)

    def batch(names: list[str]) -> None:
        blocking(names[0])

    async def around(job):
        yield

    if async_middleware:
        local.middleware(around)
    tasks = [local.task(attempts=1)(fn) for fn in (blocking, on_loop, decorated)]
    tasks.append(local.batch(size=1, attempts=1)(batch))
    jobs = [(name, task.enqueue(name)) for task in tasks for name in errors]
    local.worker().run(until_empty=True, max_time=10)
    assert [[each.type for each in job.info().errors] for _, job in jobs] == [[name] for name, _ in jobs]


def group(*errors):
    return BaseExceptionGroup("several", errors)


GROUPS = {
    "Fail": (group(OSError(), group(Retry(), Fail("declined"))), "failed", ["Fail"]),
    "retry_on": (group(group(ConnectionError()), OSError()), "retrying", ["ConnectionError"]),
    "one outside retry_on": (group(OSError(), Retry(), KeyError()), "failed", ["KeyError"]),
    "given back": (group(Retry(1, spend=False), Retry(600, spend=False)), "retrying", []),
    "one spends": (group(Retry(600, spend=False), Retry()), "retrying", ["Retry"]),
    "Retry and an error": (group(Retry(600, spend=False), OSError()), "retrying", ["OSError"]),
}


@pytest.mark.parametrize("way", ["raised", "batch item", "fetched"])
def test_the_gravest_error_in_a_group_decides(local, way):
    def handler(name: str) -> None:
        raise GROUPS[name][0]

    def batch(names: list[str]) -> list[Exception | None]:
        return [GROUPS[name][0] for name in names]

    options = {"retry_on": (OSError,), "backoff": Backoff.fixed(100)}
    task = local.batch(size=6, **options)(batch) if way == "batch item" else local.task(**options)(handler)
    jobs = {name: task.enqueue(name) for name in GROUPS}
    if way == "fetched":
        for running in task.fetch(6):
            running.fail(GROUPS[running.args["name"]][0])
    else:
        local.worker().run_once()
    for name, (error, ending, types) in GROUPS.items():
        info = jobs[name].info()
        assert (name, info.state, [each.type for each in info.errors]) == (name, ending, types)
        assert all("ExceptionGroup: several" in each.traceback for each in info.errors)
        if ending == "retrying":
            assert ((info.run_at - info.enqueued_at).total_seconds() > 500) == ("Retry" in repr(error))


def test_retry_on_may_name_the_group_itself(local):
    @local.task(attempts=2, backoff=AT_ONCE, retry_on=(ExceptionGroup,))
    def several() -> None:
        raise group(KeyError())

    job = several.enqueue()
    drain(local)
    assert len(job.info().errors) == 2


def test_waits_and_a_gathered_failure_work_inside_a_task_group(local):
    child = local.task(attempts=1)(explode)

    @local.task(backoff=AT_ONCE)
    async def parent() -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(current_job().asleep("nap", 0.01))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(current_job().agather("all", [child.prepare()]))

    job = parent.enqueue()
    with local.worker():
        reach(job, "failed")
    assert [each.type for each in job.info().errors] == ["JobFailed"]


def test_progress_outlasts_a_sleep_and_a_gather(app):
    child = app.task(add)

    @app.task
    def parent() -> None:
        job = current_job()
        job.step("report", job.progress, 40, "before the waits")
        job.sleep("nap", 0.05)
        job.gather("all", [child.prepare(1)])

    job = parent.enqueue()
    with app.worker():
        job.result(PATIENCE)
    assert job.info().progress_message == "before the waits"


def test_jobs_that_the_executor_could_not_start_go_back(local, monkeypatch):
    def start(*args):
        monkeypatch.undo()
        raise RuntimeError("cannot start")

    monkeypatch.setattr(Runner, "start", start)
    job = local.task(attempts=1)(add).enqueue(1)
    with local.worker(grace=0):
        assert job.result(10) == 1


def test_jobs_end_when_the_system_allows_no_more_threads(local, monkeypatch):
    local.on("completed", lambda info: None)
    plain, failing = local.task(add), local.task(attempts=1)(explode)
    with local.worker(grace=0), monkeypatch.context() as patch:
        until(lambda: "treadle-maintenance" in [each.name for each in threading.enumerate()])
        patch.setattr(threading.Thread, "start", raising(RuntimeError("can't start new thread")))
        reach(failing.enqueue(), "failed")
        assert [job.result(10) for job in [plain.enqueue(n) for n in range(3)]] == [0, 1, 2]
