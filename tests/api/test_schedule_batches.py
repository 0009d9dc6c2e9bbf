"""Many added schedules that are due together."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle import Every, Unique
from treadle.app import context_of
from treadle.jobs.maintenance import run_maintenance
from treadle.schedules import agenda, scheduler
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner, Outcome

OWNER = LeaseOwner("owner", 60 * SECOND)
COUNT = 24


def note(number: int) -> None: ...


@pytest.fixture
def add(app, clock, monkeypatch):
    monkeypatch.setattr(agenda, "_BATCH", COUNT // 3)

    def add(options=None, **timing):
        task = app.task(note, **options or {})
        for number in range(COUNT):
            app.schedules.add(f"s{number}", task.prepare(number), Every(3600, **timing))
        return Scheduler(context_of(app), [])

    return add


def made(app):
    return Counter(info.args["number"] for info in app.jobs)


def each(times):
    return dict.fromkeys(range(COUNT), times)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "timing", "jobs"), [({}, {}, 2), ({}, {"overlap": "skip"}, 1), ({"dedupe": Unique()}, {}, 1)]
)
def test_schedules_share_their_trips_to_the_store(app, clock, add, monkeypatch, options, timing, jobs):
    ticker, calls = add(options, **timing), []
    monkeypatch.setattr(agenda, "_BATCH", COUNT)
    clock.advance(3600)
    ticker.tick()
    clock.advance(3600)
    with monkeypatch.context() as patch:
        for name in "get", "lookup", "records", "workers", "apply":
            call = getattr(app.store, name)
            patch.setattr(app.store, name, lambda *args, call=call, **more: calls.append(1) or call(*args, **more))
        ticker.tick()
    assert len(calls) < 16
    assert made(app) == each(jobs)


def test_racing_workers_make_each_tick_once(app, clock, add):
    tickers = [add(), Scheduler(context_of(app), []), Scheduler(context_of(app), [], threads=3)]
    clock.advance(3600)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Scheduler.tick, tickers))
    assert made(app) == each(1)
    assert {info.last_job for info in app.schedules} == {info.id for info in app.jobs}


@pytest.mark.one_backend
def test_a_pause_and_a_removal_after_a_batch_was_read_hold(app, clock, add, monkeypatch):
    ticker, apply = add(), app.store.apply
    monkeypatch.setattr(agenda, "_BATCH", COUNT)
    controls = [lambda: app.schedules.pause("s1"), lambda: app.schedules.remove("s0")]

    def interrupted(change):
        if controls and any(job.args == '{"number":1}' for job in change.jobs):
            controls.pop()()
        return apply(change)

    monkeypatch.setattr(app.store, "apply", interrupted)
    clock.advance(3600)
    ticker.tick()
    assert made(app) == dict.fromkeys(range(2, COUNT), 1)


@pytest.mark.one_backend
@pytest.mark.parametrize(("pause", "jobs"), [(50, COUNT), (61, COUNT // 3)])
def test_a_tick_is_not_missed_while_workers_are_busy_ticking(app, clock, add, monkeypatch, pause, jobs):
    ticker, tick_batch = add(missed="skip"), agenda.AgendaTicker._tick_batch
    monkeypatch.setattr(scheduler, "_BUSY_SECONDS", 0)
    monkeypatch.setattr(agenda.AgendaTicker, "tick", lambda self, places, _: tick_batch(self, places[: COUNT // 3]))
    clock.advance(3600)
    for _ in range(3):
        ticker.tick()
        clock.advance(pause)
        ticker = Scheduler(context_of(app), [])  # a worker that has only now begun goes on with the backlog
    assert made(app).total() == jobs


def test_the_last_runs_are_noted_with_no_read_for_each_job(app, clock, add, monkeypatch):
    ticker, scopes, records = add(), [], app.store.records
    clock.advance(3600)
    ticker.tick()
    dependant = app.tasks["note"].using(after=[app.job(next(iter(app.jobs)).id)]).enqueue(COUNT)
    app.worker(queues=["other"]).run_once()  # which links it
    claims = app.store.exchange(OWNER, 1, [], [ClaimRequest(["note"], None, COUNT)]).claims
    app.store.exchange(OWNER, 2, [Outcome(each.id, each.token, "completed") for each in claims], [])
    with monkeypatch.context() as patch:
        patch.setattr(app.store, "records", lambda scope, *more: scopes.append(scope) or records(scope, *more))
        run_maintenance(context_of(app), lambda: False)
    assert len(scopes) < 5
    assert dependant.info().state == "ready"
    clock.advance(2 * 86400)
    run_maintenance(context_of(app), lambda: False)
    assert [info.last_state for info in app.schedules] == ["completed"] * COUNT
