"""Limits, dedupe, schedules and batches, across real worker processes."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import combinations, pairwise

import pytest
from support.waiting import until

from .harness import PATIENCE, Fleet, errors, reach
from .test_leases import freeze

PRODUCERS, EACH = 3, 8
FULL = {"pool": 3, "key 0": 2, "key 1": 2, "line 0": 1, "line 1": 1, "line 2": 1}
ROUNDING = 0.001  # seconds


@pytest.fixture
def fleet(shared_backend, tmp_path) -> Iterator[Fleet]:
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace, "limited_workload.py")) as fleet:
        yield fleet


def logged(fleet, event: str) -> list:
    return [value for kind, value, _ in fleet.log() if kind == event]


def occupancy(fleet) -> tuple[Counter, Counter]:
    """How many handlers are inside each limit now, and the most that ever were."""
    inside, most = Counter(), Counter()
    for event, limit, _ in fleet.log():
        if event in ("enter", "leave"):
            inside[limit] += 1 if event == "enter" else -1
            most |= inside
    return inside, most


def await_tick(fleet) -> None:
    now = time.time() * 1e6
    until(lambda: max(logged(fleet, "tick"), default=0) > now, PATIENCE)


def restart(fleet, workers: list) -> list:
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [worker.wait() for worker in workers] == [0] * len(workers)
    return start(fleet, len(workers))


def start(fleet, count: int) -> list:
    workers = [fleet.worker(lease=60) for _ in range(count)]
    until(lambda: {each.pid for each in workers} <= {each.pid for each in fleet.app.workers()}, PATIENCE)
    await_tick(fleet)
    return workers


def check_rate(fleet, task: str, began: float, at_once: int, least_span) -> None:
    """`least_span(n)` is the least time that the limit allows from one start to the nth after it."""
    claimed = {info.id: info.started_at.timestamp() for info in fleet.app.tasks[task].jobs}
    lines = logged(fleet, task)
    assert sorted(id for id, _ in lines) == sorted(claimed)
    # A limit counts claims, and a handler's first line comes later, by as much as the machine's load makes it.
    # So the handlers' times get a slack of this run's longest such lag. The claims' own times get none.
    lags = [moment - claimed[id] for id, moment in lines]
    assert min(lags) > -ROUNDING
    heard, claims = sorted(moment for _, moment in lines), sorted(claimed.values())
    for moments, slack in (heard, max(lags)), (claims, 0):
        for (i, first), (j, last) in combinations(enumerate(moments), 2):
            assert last - first + slack + ROUNDING >= least_span(j - i), (task, i, j)
    # This needs neither a slack nor the store's word.
    assert [n for n, moment in enumerate(heard) if moment - began < least_span(n)] == []
    assert min(last - first for first, last in zip(claims, claims[at_once - 1 :], strict=False)) < 0.1


def test_four_workers_and_three_producers_reach_every_limit_and_exceed_none(fleet):
    app, began = fleet.app, time.time()
    app.queue("deduped").pause()  # a start would free the key
    # A backlog for the first claim, so that reaching the rates does not depend on the producers' speed.
    app.enqueue_many(app.tasks[task].prepare() for task in ("window", "bucket") for _ in range(5))
    producers = [fleet.run(sys.executable, "workload.py", number) for number in range(PRODUCERS)]
    workers = start(fleet, 4)
    until(lambda: len(fleet.pids("producer")) == PRODUCERS, PATIENCE)
    fleet.release("producers")
    assert [producer.wait() for producer in producers] == [0] * PRODUCERS
    until(lambda: occupancy(fleet)[0] >= Counter(FULL), PATIENCE)
    app.queue("deduped").resume()
    fleet.release("full")
    restart(fleet, workers[:3])
    last = restart(fleet, workers[3:])
    tasks = [task for name, task in app.tasks.items() if name != "tick"]
    until(lambda: all(info.state == "completed" for task in tasks for info in task.jobs), PATIENCE)

    assert occupancy(fleet)[1] == FULL
    assert Counter(logged(fleet, "enter"))["pool"] == PRODUCERS * EACH
    assert len(set(fleet.pids("enter"))) > 1
    for line in range(PRODUCERS):
        assert logged(fleet, f"line {line}") == [0, 0, 1, 2, 3, 3, 4, 5, 6, 6, 7]
    check_rate(fleet, "window", began, 4, lambda n: n // 4 * 0.4)
    check_rate(fleet, "bucket", began, 4, lambda n: (n - 3) * 0.1)
    for task in "unique", "debounced", "throttled":
        assert sorted(logged(fleet, task)) == sorted(logged(fleet, f"created {task}")) == list(range(EACH))
    # Ticks may run out of order, so the latest can have gaps before them that are yet to be filled.
    newest = max(logged(fleet, "tick"))
    ticked = app.tasks["tick"].jobs
    until(lambda: all(each.state == "completed" for each in ticked if each.run_at.timestamp() * 1e6 <= newest + 1))
    ticks = sorted(tick for tick in logged(fleet, "tick") if tick <= newest)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {250_000}
    assert last[0].is_running


def test_a_killed_workers_permit_is_freed(fleet):
    lost, behind = fleet.enqueue("alone", "lost", attempts=1), fleet.enqueue("alone", "behind")
    first = fleet.worker()
    fleet.started("lost")
    first.kill()
    assert fleet.pids("start", "behind") == []
    fleet.release("behind")
    fleet.worker()
    assert behind.result(PATIENCE) == fleet.started("behind")
    assert (lost.info().state, errors(lost)) == ("failed", ["WorkerLost"])


def test_a_frozen_workers_permit_is_freed_once(fleet):
    job = fleet.enqueue("alone", "a")
    frozen = fleet.worker()
    first = fleet.started("a")
    freeze(fleet, frozen)
    fleet.worker(lease=60)
    second = fleet.started("a", 2)
    fleet.release(first)
    frozen.signal(signal.SIGCONT, group=True)
    frozen.signal(signal.SIGTERM)
    assert frozen.wait() == 0
    behind = fleet.enqueue("alone", "behind")
    fleet.enqueue("note", "later").result(PATIENCE)  # so a claim has passed over the one before it
    assert behind.info().state == "ready"
    assert "Concurrency" in behind.info().blocked_by
    fleet.release(second)
    assert job.result(PATIENCE) == behind.result(PATIENCE) == second


def test_a_running_jobs_unique_key_makes_a_new_job_and_both_go_on(fleet):
    first = fleet.enqueue("fails_once", "same")
    fleet.worker(lease=60)
    fleet.started(first.id)
    second = fleet.enqueue("fails_once", "same", delay=3600)
    fleet.release(first.id, second.id)
    first.result(PATIENCE)
    assert (second.created, errors(first)) == (True, ["ValueError"])
    assert fleet.enqueue("fails_once", "same").id == second.id
    second.result(PATIENCE)
    assert fleet.enqueue("fails_once", "same").created


def test_a_rate_limited_backlog_is_shared_and_delays_no_free_job(fleet):
    hourly = fleet.app.tasks["hourly"]
    fleet.app.enqueue_many([hourly.prepare()] * 3000)  # more than one claim may park
    for _ in range(3):
        fleet.worker("--concurrency", 1, lease=60)
    until(lambda: len(fleet.app.workers()) == 3, PATIENCE)
    fleet.enqueue("note", "free").result(PATIENCE)
    until(lambda: hourly.jobs.filter(state="completed").count() >= 2, PATIENCE)
    assert (len(fleet.pids("start", "hourly")), hourly.jobs.filter(state="ready").count()) == (2, 2998)


@pytest.mark.parametrize(("poison", "error"), [("crash", "WorkerLost"), ("hang", "Timeout")])
@pytest.mark.one_backend
def test_every_item_of_a_broken_batch_gets_an_outcome(fleet, poison, error):
    options = {"attempts": 2, "timeout": 2 if poison == "hang" else None}
    a, broken, bad, b = (fleet.enqueue("shout", word, **options) for word in ("a", poison, "bad", "b"))
    # One slot, so that the second attempts do not share the fate of the poison's process.
    fleet.worker("--concurrency", 1, lease=60)
    assert (a.result(PATIENCE), b.result(PATIENCE)) == ("A", "B")
    reach(broken, "failed")
    reach(bad, "failed")
    assert logged(fleet, "batch")[0] == ["a", poison, "bad", "b"]
    assert [error in errors(job)[0] for job in (a, broken, bad, b)] == [True] * 4
    assert (error in errors(broken)[1], errors(bad)[1]) == (True, "ValueError")
