"""A step's errors and own attempts, and looking at and forgetting steps."""

import asyncio
import json
import pickle
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import httpx
import psycopg
import pydantic
import pytest
from click.testing import CliRunner

from treadle import App, Backoff, InvalidOption, StepInterrupted, current_job
from treadle.cli.jobs import jobs
from treadle.testing import isolate

NOW = Backoff.fixed(0)
MINUTE = Backoff.fixed(60, jitter=0)


@pytest.fixture
def app():
    return App("memory://")


@pytest.fixture
def box(app):
    with isolate(app) as box:
        yield box


def flaky(calls, name, failures=1):
    calls.append(name)
    if calls.count(name) <= failures:
        raise ConnectionError(name)
    return name


def throw(error):
    raise error


def test_a_caught_error_is_replayed_until_its_step_is_forgotten(app, box):
    calls = []

    @app.task
    def flow() -> str:
        job = current_job()
        job.step("reserve", calls.append, "reserve")
        try:
            ending = job.step("publish", flaky, calls, "publish")
        except ConnectionError:
            ending = job.step("release", flaky, calls, "release", 0)
        job.sleep("rest", 0)
        return ending

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), calls) == ("release", ["reserve", "publish", "release"])
    steps = pickle.loads(pickle.dumps(app.jobs.take(1)[0])).steps
    assert [(each.name, each.state, each.result, each.error and each.error.type) for each in steps] == [
        ("reserve", "completed", None, None),
        ("publish", "failed", None, "ConnectionError"),
        ("release", "completed", "release", None),
        ("rest", "completed", None, None),
    ]
    with pytest.raises(InvalidOption, match=r"no step named 'publsh'.*publish"):
        job.retry(from_step="publsh")
    assert job.retry(from_step="publish", queue="other")
    box.drain(raises=False)
    assert (job.result(0), calls[3:], job.info().queue) == ("publish", ["publish"], "other")


def test_a_pending_error_is_tried_again_by_the_handler_and_by_a_retry(app, box):
    calls = []

    @app.task(backoff=NOW)
    def flow() -> str:
        for _ in range(2):
            with suppress(ConnectionError):
                return current_job().step("a", flaky, calls, "a", 3)
        raise ValueError

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), len(calls)) == ("a", 4)


def test_a_stored_error_that_is_let_out_fails_the_job_at_once(app, box):
    calls = []

    @app.task(backoff=NOW)
    def flow() -> None:
        try:
            current_job().step("a", flaky, calls, "a")
        finally:
            current_job().step("tidy", calls.append, "tidy")

    job = flow.enqueue()
    for errors in 1, 2:
        box.drain(raises=False)
        info = job.info()
        assert (info.state, len(info.errors), calls) == ("failed", errors, ["a", "tidy"])
        assert (info.errors[-1].type, "from_step='a'" in info.errors[-1].traceback) == ("ConnectionError", True)
        job.retry()


@dataclass(frozen=True)
class Declined(Exception):
    code: int


class Priced(ValueError):
    def __init__(self, item, *, price):
        super().__init__(f"{item} costs {price}")
        self.price = price


class Order(pydantic.BaseModel):
    count: pydantic.PositiveInt
    name: str

    @pydantic.field_validator("name")
    def check(cls, name):
        raise ValueError("no")


def refused():
    request = httpx.Request("GET", "http://shop.invalid/", headers={"Authorization": "hunter2"})
    httpx.Response(429, request=request).raise_for_status()


@pytest.mark.parametrize(
    ("fn", "look"),
    [
        (lambda: open("/no/such/file"), lambda e: (e.errno, e.filename, e.args)),  # noqa: SIM115
        (lambda: b"\xff".decode(), lambda e: (e.object, e.start)),
        (lambda: {}[1, "a"], lambda e: e.args),
        (lambda: throw(Declined(3)), lambda e: e.code),
        (lambda: throw(Priced("tea", price=2)), lambda e: (e.args, e.price)),
        (lambda: throw(subprocess.CalledProcessError(2, ["ls"], b"out")), lambda e: (e.returncode, e.stdout)),
        (lambda: throw(ExceptionGroup("both", [KeyError(1), OSError(2, "x")])), lambda e: repr(e.exceptions)),
        (lambda: throw(psycopg.errors.UniqueViolation("twice", info={110: b"pk"})), lambda e: e.diag.constraint_name),
        (lambda: Order(count=0, name=""), lambda e: repr(e.errors())),
        (refused, lambda e: e.response.status_code),
    ],
)
def test_a_replayed_error_is_like_the_first(app, box, fn, look):
    seen = []

    @app.task
    def flow() -> None:
        try:
            current_job().step("a", fn)
        except Exception as error:
            seen.append((type(error), str(error), look(error)))
        current_job().sleep("rest", 1)

    job = flow.enqueue()
    box.drain(raises=False)
    box.advance(1)
    box.drain(raises=False)
    assert (job.result(0), seen) == (None, [seen[0]] * 2)
    assert "hunter2" not in str(app.store.records(f"job:{job.id}"))


@pytest.mark.parametrize("case", ["local", "message", "attribute"])
def test_an_error_that_cannot_be_rebuilt_fails_the_job_though_the_handler_catches_all(app, box, case):
    @app.task
    def flow() -> None:
        class Local(Exception): ...

        fn = {"local": lambda: throw(Local()), "message": lambda: throw(Local(object())), "attribute": refused}[case]
        with suppress(Exception if case != "local" else Local):
            try:
                current_job().step("a", fn)
            except httpx.HTTPStatusError as error:
                _ = error.response.headers
        current_job().sleep("rest", 1)

    job = flow.enqueue()
    box.drain(raises=False)
    box.advance(1)
    box.drain(raises=False)
    errors = [(each.type, "cannot be replayed faithfully" in each.message) for each in job.info().errors]
    assert (job.info().state, errors) == (("completed", []) if case == "local" else ("failed", [("StepError", True)]))


def test_a_step_beside_a_failed_one_does_not_store_its_error(app, box):
    calls = []

    @app.task(backoff=NOW)
    async def flow() -> list[str]:
        job = current_job()
        await job.astep("first", int)
        return await asyncio.gather(job.astep("a", flaky, calls, "a"), job.astep("b", flaky, calls, "b", 0))

    job = flow.enqueue()
    box.drain(raises=False)
    assert job.result(0) == ["a", "b"]


def test_a_step_that_the_handler_timed_out_times_out_again(app, box):
    calls = []

    async def slow():
        calls.append("slow")
        await asyncio.sleep(60 if len(calls) == 1 else 0)

    @app.task
    async def flow() -> str:
        job, ending = current_job(), "done"
        await job.astep("first", int)
        try:
            async with asyncio.timeout(0.02):
                await job.astep("slow", slow)
        except TimeoutError:
            ending = "late"
        await job.asleep("rest", 1)
        return ending

    job = flow.enqueue()
    box.drain(raises=False)
    box.advance(1)
    box.drain(raises=False)
    assert (job.result(0), calls) == ("late", ["slow"])


def test_own_attempts_spend_none_of_the_jobs_and_a_person_renews_them(app, box):
    calls = []

    @app.task(attempts=2)
    def flow() -> None:
        job = current_job().using(attempts=2, backoff=MINUTE)
        for name, failures in ("a", 1), ("b", 1), ("c", 2):
            job.step(name, flaky, calls, name, failures)

    job = flow.enqueue()
    for name in "abc":
        box.drain(raises=False)
        info = job.info()
        assert (info.state, info.attempt, info.steps[-1].name, info.steps[-1].state) == (
            "scheduled",
            0,
            name,
            "waiting",
        )
        box.advance(60)
    box.drain(raises=False)
    assert (job.info().state, "".join(calls), len(job.info().errors)) == ("failed", "aabbcc", 1)
    job.retry()
    box.drain(raises=False)
    assert (job.result(0), "".join(calls)) == (None, "aabbccc")


def test_a_try_that_never_ends_counts(app, box):
    calls = []

    def die():
        calls.append(1)
        raise SystemExit  # as with a crash, nothing is stored of how the try ended

    @app.task(attempts=5, backoff=NOW)
    def flow() -> None:
        with suppress(StepInterrupted):
            current_job().using(attempts=2).step("a", die)

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), len(calls)) == (None, 2)


def test_a_backoff_lets_concurrent_steps_finish(app, box):
    calls = []

    async def slow():
        calls.append("slow")
        await asyncio.sleep(0.05)

    @app.task
    async def flow() -> None:
        job = current_job()
        async with asyncio.TaskGroup() as group:
            group.create_task(job.astep("slow", slow))
            group.create_task(job.using(attempts=2, backoff=NOW).astep("a", flaky, calls, "a"))

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), sorted(calls)) == (None, ["a", "a", "slow"])


@pytest.mark.parametrize("again", ["errors", "sleep", "person"])
def test_the_first_start_outlasts_later_ones(app, box, again):
    @app.task(attempts=12, backoff=MINUTE)
    def flow() -> None:
        if again == "errors":
            raise ValueError
        if again == "sleep":
            current_job().sleep("rest", 60)

    job = flow.enqueue()
    assert job.info().first_started_at is None
    box.drain(raises=False)
    first = job.info().started_at
    for _ in range(11):
        box.advance(60)
        if again == "person":
            job.retry()
        box.drain(raises=False)
    assert job.info().first_started_at == first <= job.info().started_at - timedelta(seconds=60)


def test_from_step_keeps_only_the_earlier_undo_calls(app, box):
    runs, undone = [], []

    @app.task
    def refund(name: str) -> None:
        undone.append(name)

    @app.task(attempts=1)
    def flow() -> None:
        job = current_job()
        job.undo("early", refund.prepare("early"))
        job.step("a", flaky, runs, "a", 0)
        if len(runs) > 1:
            raise ValueError
        job.undo("late", refund.prepare("late"))

    job = flow.enqueue()
    box.drain(raises=False)
    job.retry(from_step="a")
    box.drain(raises=False)
    assert undone == ["early"]
    with pytest.raises(InvalidOption, match="undone"):
        job.retry(from_step="a")


def test_the_command_line_shows_and_forgets_steps(tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    app = App(url)

    @app.task
    def flow() -> None:
        current_job().step("a", str, "one")
        current_job().step("b", str, "two")

    def run(*words):
        return CliRunner().invoke(jobs, [*words, job.id, "--store", url], catch_exceptions=False).output

    job = flow.enqueue()
    app.worker().drain(10)
    assert '"two"' in run("show")
    assert run("retry", "--from-step", "b", "--yes") == "Retried 1 job.\n"
    shown = json.loads(run("show", "--json"))
    assert [(each["name"], each["result"]) for each in shown["steps"]] == [("a", "one")]
    assert shown["first_started_at"] == shown["started_at"]
    app.close()


@pytest.mark.parametrize("in_step", [False, True])
def test_a_nested_task_that_reads_an_error_stores_it(app, box, in_step):
    calls = []

    async def nested():
        await asyncio.gather(current_job().astep("a", flaky, calls, "a"), return_exceptions=True)
        await current_job().astep("b", flaky, calls, "b")

    @app.task(backoff=NOW)
    async def flow() -> None:
        await asyncio.create_task(current_job().astep("outer", nested) if in_step else nested())

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), calls) == (None, ["a", "b", "b"])


def test_siblings_behind_a_semaphore_leave_an_error_to_be_retried(app, box):
    calls = []

    @app.task(backoff=NOW)
    async def flow() -> None:
        turn = asyncio.Semaphore(1)

        async def one(name):
            async with turn:
                await current_job().astep(name, flaky, calls, name, int(name == "a"))

        async with asyncio.TaskGroup() as group:
            for name in "abc":
                group.create_task(one(name))

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), calls) == (None, [*"aabc"])


def test_a_task_that_collects_an_error_late_stores_it(app, box):
    calls = []

    async def nested():
        publish = asyncio.create_task(current_job().astep("publish", flaky, calls, "publish"))
        while not publish.done():
            await asyncio.sleep(0.001)
        if publish.exception():
            await current_job().astep("release", flaky, calls, "release")

    @app.task(backoff=NOW)
    async def flow() -> None:
        await asyncio.create_task(nested())

    job = flow.enqueue()
    box.drain(raises=False)
    assert (job.result(0), calls) == (None, ["publish", "release", "release"])
