"""Schedules through deploys, rollbacks, replacement, dedupe and a second app, on a clock that the test moves."""

import json
from contextlib import contextmanager

import pytest
from support.waiting import until

from treadle import App, Cron, Every, Unique
from treadle.app import context_of
from treadle.jobs.workers import live_workers
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import SECOND, Change, LeaseOwner, Patch, Put

pytestmark = pytest.mark.one_backend

DAY = 86400
kinds = pytest.mark.parametrize("kind", ["declared", "added"])


class Versions:
    """Versions of an app on one store. Their workers only tick, so the jobs stay unfinished."""

    def __init__(self, store, clock):
        clock.now -= clock.now % (DAY * SECOND)
        self.store, self.clock, self.origin, self.app = store, clock, clock.now, App(store)

    def make(self, schedule, kind="declared", word="a", *, others=(), app_name=None, **options):
        """Starts a version whose task `note` has a schedule, which is given as options for `Every`."""
        app = App(self.store, name=app_name)

        def note(word: str = word) -> None: ...

        for name in others:
            app.task(note, name=name)
        if kind == "added":
            app.schedules.add("note", app.task(note, **options).prepare(word), Every(**schedule))
        elif isinstance(schedule, dict):
            app.task(note, schedule=Every(**schedule, args={"word": word}), keep=None, **options)
        else:
            app.task(note, schedule=schedule, **options)
        self.visit(app, 0)
        return app

    def scheduler(self, app):
        context = context_of(app)
        return Scheduler(context, context.declarations(context.definitions).manifests)

    def visit(self, app, *pauses):
        """A worker comes and goes after each pause."""
        for pause in pauses:
            self.clock.advance(pause)
            self.scheduler(app).tick()

    @contextmanager
    def up(self, app):
        """A worker that stays."""
        scheduler = self.scheduler(app)
        about = {"host": "h", "pid": 1, "queues": None, "tasks": list(app.tasks), "since": scheduler.up_since}
        about = json.dumps(about | {"cursors": scheduler.cursor_ids})
        self.store.heartbeat(LeaseOwner(str(id(app)), 100 * DAY * SECOND, about))
        scheduler.tick()
        yield scheduler
        self.store.heartbeat(LeaseOwner(str(id(app)), 0, about))

    def run(self, seconds, *schedulers):
        for _ in range(seconds):
            self.clock.advance(1)
            for each in schedulers:
                each.tick()

    def jobs(self):
        """Each job's tick in seconds, and its word."""
        found = [(round(each.run_at.timestamp() - self.origin / 1e6), each.args.get("word")) for each in self.app.jobs]
        return sorted(found, key=lambda each: (each[0], each[1] or ""))

    def ticks(self):
        return [tick for tick, _ in self.jobs()]


@pytest.fixture
def versions(store, clock):
    return Versions(store, clock)


@kinds
def test_times_belong_to_a_call_and_no_tick_is_owed_since_they_ran_out(versions, kind):
    once = {"period": 10, "times": 1}
    versions.visit(versions.make(once, kind), 10)
    versions.visit(versions.make(once, kind), 10, 25)
    new = versions.make(once, kind, "b")
    assert [(each.ticks, each.next_at.timestamp() - versions.origin / 1e6) for each in new.schedules] == [(0, 50)]
    versions.visit(new, 5, 10, 25)
    versions.visit(versions.make(once | {"times": 2}, kind, "b"), 5, 10)
    assert versions.jobs() == [(10, "a"), (50, "b"), (90, "b")]


@kinds
def test_jobs_made_with_no_end_do_not_count_against_later_times(versions, kind):
    versions.visit(versions.make({"period": 10}, kind), 10, 10)
    versions.visit(versions.make({"period": 10, "times": 1}, kind), 10, 10)
    assert versions.ticks() == [10, 20, 30]


@pytest.mark.parametrize("period", [10, 7])
def test_a_due_tick_keeps_its_arguments_when_its_schedule_is_replaced(versions, period):
    versions.make({"period": 10}, "added")
    versions.clock.advance(12)
    versions.visit(versions.make({"period": period}, "added", "b"), 8)
    assert versions.jobs() == [(10, "a"), (20 if period == 10 else 19, "b")]


def test_in_a_rolling_deploy_each_timing_ticks_with_its_own_arguments_and_both_are_listed(versions):
    with versions.up(versions.make({"period": 1})) as old:
        with versions.up(versions.make({"period": 4, "times": 1}, word="b")) as new:
            versions.run(5, old, new)
            assert sorted((each.args["word"], each.ticks) for each in versions.app.schedules) == [("a", 5), ("b", 1)]
        assert [each.args["word"] for each in versions.app.schedules] == ["a"]
    assert versions.jobs() == [(1, "a"), (2, "a"), (3, "a"), (4, "a"), (4, "b"), (5, "a")]


@pytest.mark.parametrize("after", [Cron("0 9 * * mon-sun"), [Cron("0 9 * * *"), Cron("0 10 * * *")]])
def test_two_versions_make_one_job_for_one_moment(versions, after):
    with versions.up(versions.make(Cron("0 9 * * *"))) as old, versions.up(versions.make(after)) as new:
        versions.clock.advance(9 * 3600 - 1)
        versions.run(2, old, new)
    assert versions.ticks() == [9 * 3600]


def test_two_apps_whose_workers_take_turns_each_get_their_ticks(versions):
    first, second = versions.make("10 * * * *", others=["x"]), versions.make("40 * * * *", others=["y"])
    for _ in range(3):
        versions.visit(first, 1800)
        versions.visit(second, 1800)
    assert [tick // 60 for tick in versions.ticks()] == [10, 40, 70, 100, 130, 160]


def test_an_app_that_only_lacks_the_schedule_does_not_go_on_cancelling_it(versions):
    first, second = versions.make("10 * * * *"), versions.make(None)
    for _ in range(3):
        versions.visit(first, 1800)
        versions.visit(second, 1800)
    assert [tick // 60 for tick in versions.ticks()] == [70, 130]


@pytest.mark.parametrize(
    ("between", "days", "expected"),
    [("outage", 75, [75]), ("stranger", 75, [75]), ("no schedule", 1, []), ("no task", 1, []), ("new timing", 75, [])],
)
def test_a_restored_schedule_starts_afresh_and_an_outage_follows_missed(versions, between, days, expected):
    app = versions.make("@daily", others=["other"])
    if between in ("no task", "stranger"):
        lacking = App(versions.store)
        lacking.task(lambda: None, name="other" if between == "no task" else "unrelated")
        versions.visit(lacking, 0)
    elif between != "outage":
        versions.make("@yearly" if between == "new timing" else None)
    versions.visit(app, days * DAY + 5, DAY)
    assert [tick // DAY for tick in versions.ticks()] == [*expected, days + 1]


def test_a_rollback_of_a_named_app_owes_no_tick(versions):
    app = versions.make({"period": 10}, app_name="shop")
    versions.visit(versions.make({"period": 7}, app_name="shop"), 7)
    versions.visit(app, 8, 10)
    assert versions.ticks() == [7, 25]


def test_a_removal_counts_from_when_the_last_old_worker_left(versions):
    app = versions.make({"period": 10, "times": 2})
    with versions.up(app) as old, versions.up(lacking := versions.make(None)):
        versions.run(10, old)
        versions.visit(app, 10, 10)  # an old worker that restarts keeps the count
    versions.visit(lacking, 0)
    versions.visit(app, 105, 10)
    assert versions.ticks() == [10, 20, 145]


def test_the_records_of_schedules_that_are_gone_are_deleted(versions, store):
    for period in 1, 2, 3:
        versions.visit(versions.make({"period": period}), period)
    app = versions.make(None)
    app.schedules.add("added", app.tasks["note"].prepare(), Every(1))
    versions.visit(app, 1)
    app.schedules.remove("added")
    app.jobs.cancel()
    versions.visit(app, 36 * DAY)
    scopes = "cursors", "rosters", "schedule_jobs", "removed_schedules", "schedules", "agenda"
    assert {scope: found for scope in scopes if (found := store.records(scope))} == {}


@kinds
def test_overlap_holds_through_changes_and_a_retry(versions, kind):
    skip = {"period": 7, "overlap": "skip"}
    with versions.up(versions.make({"period": 10}, kind)) as worker:
        versions.clock.advance(20)
        worker.tick()
    last, first = (versions.app.job(each.id) for each in versions.app.jobs)
    last.cancel()
    if kind == "added":
        versions.app.schedules.remove("note")
    versions.visit(app := versions.make(skip, kind, "b"), 7)
    first.cancel()
    versions.visit(app, 7)
    assert versions.ticks() == [10, 20, 34]
    app.jobs.cancel()
    first.retry()
    versions.visit(app, 7)
    assert app.jobs.count() == 3


@kinds
def test_an_absorbed_tick_spends_nothing_and_its_absorber_counts_for_overlap(versions, kind):
    app = versions.make({"period": 10, "times": 1, "overlap": "skip"}, kind, dedupe=Unique(until="started"))
    job = app.tasks["note"].enqueue("a")
    versions.visit(app, 10)
    assert len(app.tasks["note"].fetch(1, lease=DAY)) == 1
    versions.visit(app, 10)
    assert (versions.ticks(), [each.ticks for each in app.schedules]) == ([0], [0])
    versions.store.apply(Change([Patch(job.id, versions.store.get([job.id])[job.id].version, None)]))
    versions.visit(app, 10, 10)
    assert versions.ticks() == [30]


def test_a_cursor_of_format_1_carries_on(versions, store):
    began = versions.origin - 25 * SECOND
    cursor = {"timing": '[null,"UTC",10000000,null]', "began": began, "passed": began + 10 * SECOND, "ticks": 1}
    store.apply(Change(puts=[Put("cursors", "note", json.dumps(cursor | {"last_job": None}))]))
    versions.visit(versions.make({"period": 10, "times": 3}), 0, 5, 10)
    assert (versions.ticks(), "note" in store.records("cursors")) == ([-5, 5], False)


def test_a_worker_lists_its_cursors(app, clock):
    app.task(lambda: None, name="note", schedule=Every(10))
    with app.worker():
        until(app.workers)
        assert live_workers(app.store)[0].cursors == list(until(lambda: app.store.records("cursors")))
