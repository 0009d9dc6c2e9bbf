"""What one attempt must not leave to another: context variables, frames and subprocesses."""

import asyncio
import decimal
import gc
import multiprocessing
import subprocess
import sys
import time
import weakref
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

import psutil
import pytest
from support.waiting import until

from treadle import App, current_job
from treadle.testing import isolate

from .handlers import AT_ONCE, PATIENCE, drain, reach, state

MUTABLE, TEXT, OF_LIFESPAN = (ContextVar(name, default=None) for name in ("mutable", "text", "of_lifespan"))


def look() -> list[str]:
    precision = decimal.getcontext().prec
    decimal.getcontext().prec = 3
    return list(map(str, [MUTABLE.get(), TEXT.get(), OF_LIFESPAN.get(), precision]))


async def look_later() -> list[str]:
    return look()


@pytest.mark.parametrize("precision", [6, decimal.DefaultContext.prec])
def test_jobs_inherit_only_the_lifespans_variables_and_values_that_cannot_change(precision):
    @contextmanager
    def lifespan(app):
        OF_LIFESPAN.set(["pool"])
        yield

    def main(app):
        MUTABLE.set(({},))
        TEXT.set("shop")
        decimal.setcontext(decimal.Context(prec=precision))
        tasks = app.task(look), app.task(look_later)
        jobs = [task.enqueue() for task in tasks * 2]
        drain(app)
        assert [job.result(0) for job in jobs] == [["None", "shop", "['pool']", str(precision)]] * 4
        with isolate(app) as sandbox:
            job = tasks[0].enqueue()
            sandbox.drain()
            assert job.result(0)[0] == "({},)"

    with closing(App("memory://", lifespan=lifespan)) as app:
        copy_context().run(main, app)


@dataclass
class Hoard:
    size: int = 0


@pytest.mark.parametrize("extras", ["none", "sync middleware and listeners", "async middleware"])
def test_an_ended_attempt_is_freed_with_no_garbage_collection(local, extras):
    held = []

    def hoard(given):
        held.append(weakref.ref(given))
        held.append(weakref.ref(made := Hoard()))
        return made

    def blocking(given: Hoard) -> None:
        _kept = hoard(given)
        try:
            raise KeyError("inner")
        except KeyError as error:
            _own = outer = ValueError("outer")  # a frame that holds its own exception
            raise outer from error

    async def on_loop(given: Hoard) -> None:
        blocking(given)

    def decorated(given: Hoard) -> None:
        return on_loop(given)

    async def grouped(given: Hoard) -> None:
        _kept = hoard(given)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(on_loop(given))

    async def timed_out(given: Hoard) -> None:
        _kept = hoard(given)
        await asyncio.sleep(PATIENCE)

    def stepped(given: Hoard) -> None:
        current_job().step("one", blocking, given)

    def batch(items: list[Hoard]) -> None:
        blocking(items[0])

    def succeeds(given: Hoard) -> None:
        hoard(given)

    def around(job):
        yield

    async def async_around(job):
        yield

    if extras == "async middleware":
        local.middleware(async_around)
    elif extras != "none":
        local.middleware(around)
        local.on("failed", lambda info: None)
    calls = [
        local.task(attempts=1)(fn).prepare(Hoard()) for fn in (blocking, on_loop, decorated, grouped, stepped, succeeds)
    ]
    calls.append(local.task(attempts=1, timeout=0.2)(timed_out).prepare(Hoard()))
    calls.append(local.batch(size=1, attempts=1)(batch).prepare(Hoard()))
    gc.disable()
    try:
        with local.worker():
            for call in calls:
                [job] = local.enqueue_many([call])
                until(lambda job=job: state(job) in ("failed", "completed"))
                assert held
                with suppress(AssertionError):
                    until(lambda: not any(each() for each in held), 3)
                assert (job.info().task, [each() for each in held if each()]) == (job.info().task, [])
                held.clear()
    finally:
        gc.enable()


def test_a_coroutine_that_handed_its_error_to_a_job_goes_on(local):
    def reader():
        try:
            raise ConnectionError("reset")
        except ConnectionError as error:
            yield error
        yield "still reading"

    shared = reader()

    @local.task(attempts=1)
    def read() -> None:
        raise next(shared)

    read.enqueue()
    drain(local)
    assert next(shared) == "still reading"


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != "zombie"
    return False


def stubborn(path):
    """A shell and its child, which both ignore SIGTERM."""
    return ["sh", "-c", 'trap "" TERM; sleep 20 & echo $$ $! > "$0"; wait', str(path)]


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a POSIX shell.")
def test_a_stopped_attempts_subprocesses_end_before_its_retry_and_no_others_do(local, tmp_path):
    spared = []

    def survivors():
        return [pid for pid in map(int, (tmp_path / current_job().task).read_text().split()) if is_running(pid)]

    def waits() -> list[int]:
        if current_job().attempt == 1:
            subprocess.run(stubborn(tmp_path / "waits"), capture_output=True)
        return survivors()

    def abandons() -> list[int]:
        if current_job().attempt == 1:
            with subprocess.Popen(stubborn(tmp_path / "abandons")) as process:
                current_job().wait_for_stop(PATIENCE)
                process.kill()  # which orphans its child
        return survivors()

    async def awaits() -> list[int]:
        if current_job().attempt == 1:
            await (await asyncio.create_subprocess_exec(*stubborn(tmp_path / "awaits"))).wait()
        return survivors()

    def spawns() -> list[int]:
        if current_job().attempt == 1:
            helper = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[20], daemon=True)
            helper.start()
            (tmp_path / "spawns").write_text(str(helper.pid))
            current_job().wait_for_stop(PATIENCE)
        return survivors()

    @local.task
    def starts_a_server() -> None:
        spared.append(subprocess.Popen(["sleep", "20"]))

    @local.task
    def cleans_up() -> None:
        current_job().wait_for_stop(PATIENCE)
        subprocess.run(["sh", "-c", 'sleep 0.1; touch "$0"', tmp_path / "cleaned"])

    handlers = waits, abandons, awaits, spawns
    tasks = [local.task(name=fn.__name__, timeout=1, attempts=2, backoff=AT_ONCE)(fn) for fn in handlers]
    try:
        with local.worker():
            starts_a_server.enqueue().result(PATIENCE)
            jobs, cancelled = [task.enqueue() for task in tasks], cleans_up.enqueue()
            reach(cancelled, "running")
            cancelled.cancel()
            assert [job.result(8) for job in jobs] == [[], [], [], []]
        assert (spared[0].poll(), (tmp_path / "cleaned").exists()) == (None, True)
    finally:
        for process in spared:
            process.kill()
            process.wait()
