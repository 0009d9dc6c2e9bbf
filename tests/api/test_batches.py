"""Handlers that take many jobs at once."""

import array
import asyncio
import threading
from types import GenericAlias

import pytest
from support.waiting import until

from treadle import App, Backoff, Concurrency, Fail, InvalidArguments, InvalidOption, Ordered, Unique, current_job


def states(jobs):
    return [job.info().state for job in jobs]


def fill(app, task, count):
    return app.enqueue_many(task.prepare(n) for n in range(count))


def test_a_batch_takes_one_slot_and_each_item_has_its_outcome(app):
    seen = []

    @app.batch(4, backoff=Backoff.fixed(3600))
    def square(numbers: list[int]) -> list[int | Exception]:
        seen.append(numbers)
        return [{1: Fail("bad"), 2: OSError(), 3: "text"}.get(n, n * n) for n in numbers]

    jobs = fill(app, square, 6)
    assert [app.worker(concurrency=1).run_once() for _ in range(2)] == [4, 2]
    assert seen == [[0, 1, 2, 3], [4, 5]]
    assert states(jobs) == ["completed", "failed", "retrying", "failed", "completed", "completed"]
    assert [job.result(0) for job in jobs[4:]] == [16, 25]


@pytest.mark.parametrize(
    ("concurrency", "limits", "sizes"), [(1, [], [2, 4, 4]), (10, [], [2, 4, 4]), (1, [Concurrency(3)], [1, 3, 3, 3])]
)
def test_batches_are_as_full_as_limits_allow(local, concurrency, limits, sizes):
    seen = []

    @local.batch(4, limits=limits)
    async def save(numbers: list[int]) -> None:
        seen.append(len(numbers))

    jobs = fill(local, save, 10)
    local.worker(concurrency=concurrency).run(until_empty=True)
    assert (sorted(seen), set(states(jobs))) == (sizes, {"completed"})


@pytest.mark.parametrize(("wait", "count"), [(3600, 3), (0.05, 1)])
def test_a_batch_waits_until_it_is_full_or_its_time_is_up(local, wait, count):
    @local.batch(3, wait=wait)
    def size(numbers: list[int]) -> list[int]:
        return [len(numbers)] * len(numbers)

    with local.worker(concurrency=1, poll=3600):
        jobs = []
        for n in range(count):
            jobs.append(size.enqueue(n))
            until(lambda: "ready" not in states(jobs), 5)
        assert [job.result(5) for job in jobs] == [count] * count


def test_stopping_strands_no_job_of_a_forming_batch(local):
    job = local.batch(3, wait=3600, name="save")(lambda items: None).enqueue(1)
    with local.worker():
        until(lambda: job.info().state == "running")
    assert job.info().state == "completed"


@pytest.mark.parametrize(
    ("returned", "message"), [([1], "1 results"), ([1, 2, 3], "3 results"), ("ab", "a value of type str")]
)
def test_a_result_of_the_wrong_length_fails_every_item(local, returned, message):
    jobs = fill(local, local.batch(2, name="save")(lambda items: returned), 2)
    local.worker().run(until_empty=True)
    assert states(jobs) == ["failed"] * 2
    assert all(f"got 2 items and returned {message}" in job.info().errors[0].message for job in jobs)


def test_a_handler_may_return_an_array_and_have_other_parameters_with_defaults(local):
    class Array(array.array):
        __class_getitem__ = classmethod(GenericAlias)

    @local.batch(2)
    def scale(items: list[int], factor: float = 1.5, *, lock=threading.Lock()) -> Array[tuple[int, ...]]:  # noqa: B008
        return Array("d", [item * factor for item in items])

    jobs = [scale.enqueue(2), scale.enqueue(4)]
    local.worker().run(until_empty=True)
    assert [job.result(0) for job in jobs] == [3, 6]
    with pytest.raises(InvalidArguments, match="factor"):
        scale.enqueue(2, factor=3)


def test_an_item_that_makes_the_handler_raise_fails_alone(local):
    @local.batch(3, attempts=2, backoff=Backoff.fixed(0))
    def invert(numbers: list[int]) -> list[float]:
        return [1 / n for n in numbers]

    jobs = fill(local, invert, 3)
    local.worker().run(until_empty=True)
    assert states(jobs) == ["failed", "completed", "completed"]


@pytest.mark.parametrize("items", [["x", 1], [1, "x"], ["x"]])
def test_an_item_of_the_wrong_type_never_reaches_the_handler(local, items):
    @local.batch(3, attempts=1)
    async def echo(numbers: list[int]) -> list[int]:
        return numbers

    with pytest.raises(InvalidArguments):
        echo.enqueue("x")
    local.worker().run_once()
    jobs = [App(local.store).enqueue("echo", {"numbers": item}) for item in items]
    local.worker().run(until_empty=True)
    assert states(jobs) == ["failed" if item == "x" else "completed" for item in items]


@pytest.mark.parametrize("cancelled", [[0], [1], [0, 1]])
def test_a_batch_stops_only_when_all_its_jobs_are_cancelled(local, cancelled):
    running, release = [], threading.Event()

    @local.batch(2)
    def save(numbers: list[int]) -> None:
        running.append(current_job())
        until(lambda: release.is_set() or current_job().stopping)

    jobs = fill(local, save, 2)
    with local.worker(poll=0.01, lease=1) as worker:
        until(lambda: running)
        assert all(jobs[n].cancel() for n in cancelled)
        if len(cancelled) < 2:
            release.set()
        worker.drain(10)
    assert states(jobs) == ["cancelled" if n in cancelled else "completed" for n in range(2)]
    assert running[0].stopping is (len(cancelled) == 2)


def test_a_job_cancelled_while_its_batch_forms_is_left_out(local):
    seen = []
    save = local.batch(2, wait=3600, name="save")(lambda items: seen.append(items))
    first = save.enqueue(9)
    with local.worker(poll=0.01, lease=1) as worker:
        until(lambda: first.info().state == "running")
        first.cancel()
        until(lambda: first.info().state == "cancelled", 10)
        fill(local, save, 2)
        worker.drain(10)
    assert seen == [[0, 1]]


def test_a_timeout_ends_the_whole_batch(local):
    @local.batch(2, timeout=0.02, attempts=1)
    async def hang(numbers: list[int]) -> None:
        await asyncio.Event().wait()

    jobs = fill(local, hang, 2)
    local.worker().run(until_empty=True)
    assert [[error.type for error in job.info().errors] for job in jobs] == [["TimeoutError"]] * 2


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.batch(0), "size"),
        (lambda app: app.batch(2, wait=-1), "wait"),
        (lambda app: app.batch(2, name="a")(lambda items, more: None), "one parameter"),
        (lambda app: app.batch(2, name="a", limits=[Ordered()])(lambda items: None), "cannot be Ordered"),
    ],
)
def test_a_bad_batch_task_is_refused(local, declare, message):
    with pytest.raises(InvalidOption, match=message):
        declare(local)


def test_a_batch_that_hangs_past_its_timeout_never_completes(local):
    running = []

    @local.batch(2, timeout=0.02, attempts=1)
    def hang(numbers: list[int]) -> None:
        running.append(numbers)
        current_job().wait_for_stop()

    jobs = fill(local, hang, 4)
    local.worker(concurrency=1).run(until_empty=True)
    assert (running, states(jobs)) == ([[0, 1], [2, 3]], ["failed"] * 4)


def test_a_shutdown_hands_back_every_job_of_a_batch(local):
    started = threading.Event()

    @local.batch(2)
    async def hang(numbers: list[int]) -> None:
        started.set()
        await asyncio.Event().wait()

    jobs = fill(local, hang, 2)
    with local.worker(grace=0):
        until(started.is_set)
    until(lambda: [(job.info().state, job.info().attempt) for job in jobs] == [("ready", 0)] * 2, 5)


def test_no_job_of_a_batch_absorbs_an_enqueue_that_the_batch_makes(local):
    created = []

    @local.batch(2, dedupe=Unique(until="finished"))
    def poll(numbers: list[int]) -> None:
        created.extend(poll.using(delay=60).enqueue(n).created for n in numbers)

    fill(local, poll, 2)
    local.worker().run_once()
    assert created == [True, True]


def test_a_top_up_starts_no_more_lone_jobs_than_there_are_slots(local):
    running, most = [], []

    @local.batch(size=10, attempts=2, backoff=Backoff.fixed(0))
    async def gathered(items: list[int]) -> None:
        running.append(items)
        most.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(items)

    local.enqueue_many(gathered.prepare(n) for n in range(5))
    for fetched in gathered.fetch(5):
        fetched.fail(ValueError())  # on its last attempt, a job runs alone
    gathered.using(priority=-1).enqueue(5)
    local.worker(concurrency=1).drain(30)
    assert most == [1] * 6
