"""Pausing, resuming and running schedules, and what is known of their last runs."""

from datetime import timedelta

import pytest

from treadle import App, Every, InvalidOption, Unique
from treadle.app import context_of
from treadle.jobs.maintenance import run_maintenance
from treadle.model.constants import TASKS
from treadle.schedules.report import overdue_schedules
from treadle.stores.types import SECOND, Change, ClaimRequest, LeaseOwner, Outcome, Put

from .test_schedule_changes import DAY, Versions, kinds

pytestmark = pytest.mark.one_backend


class Declaring(Versions):
    """Its workers store their tasks' manifests too."""

    def scheduler(self, app):
        manifests = [each.manifest for each in context_of(app).definitions.values()]
        self.store.apply(Change(puts=[Put(TASKS, each.task, each.dump()) for each in manifests]))
        return super().scheduler(app)


@pytest.fixture
def versions(store, clock):
    return Declaring(store, clock)


def finish(app, state):
    """Runs the ready jobs to this end, and does their follow-up."""
    owner = LeaseOwner(f"w{app.store.now()}{state}", 60 * SECOND)
    claims = app.store.exchange(owner, 1, [], [ClaimRequest(["note"], None, 10)]).claims
    app.store.exchange(owner, 2, [Outcome(each.id, each.token, state) for each in claims], [])
    run_maintenance(context_of(app), lambda: True)


def only(app):
    [info] = app.schedules
    return info


@kinds
def test_a_pause_outlives_deploys_and_a_resume_makes_up_for_no_tick(versions, kind):
    app = versions.make({"period": 10, "times": 3}, kind)
    versions.visit(app, 10)
    versions.app.schedules.pause("note")  # with no code, and no worker up
    app = versions.make({"period": 10, "times": 3}, kind)
    versions.visit(app, 10, 10)
    versions.clock.advance(95)  # and then no worker sees the ticks
    assert (only(app).paused, only(app).next_at, only(app).overdue) == (True, None, None)
    assert overdue_schedules(context_of(app), 5) == []
    app.schedules.resume("note")
    assert not only(app).paused
    versions.visit(app, 0, 5, 10, 10)
    assert versions.ticks() == [10, 130, 140]


def test_a_pause_outlives_a_new_timing_and_a_second_schedule_of_its_task(versions):
    versions.make({"period": 10}).schedules.pause("note")
    app = versions.make({"period": 20})
    assert only(app).paused
    app.schedules.pause("note")
    app = versions.make([Every(20), Every(25)])
    versions.visit(app, 20, 5)
    assert versions.ticks() == [25]
    app.schedules.resume("note:every 20 s")
    assert not only(versions.make({"period": 20})).paused


@kinds
def test_resuming_what_is_not_paused_drops_no_tick(versions, kind):
    app = versions.make({"period": 10}, kind)
    versions.clock.advance(12)
    app.schedules.resume("note")
    versions.visit(app, 0)
    assert versions.ticks() == [10]


@kinds
def test_run_now_leaves_the_timing_and_the_count_and_respects_overlap(versions, kind):
    app = versions.make({"period": 10, "times": 1, "overlap": "skip"}, kind)
    versions.clock.advance(3)
    before, job = only(app), versions.app.schedules.run_now("note")
    again = app.schedules.run_now("note")
    assert (job.created, again.created, again.id) == (True, False, job.id)
    after = only(app)
    assert (after.next_at, after.ticks, after.last_job, after.last_state) == (before.next_at, 0, job.id, "ready")
    versions.visit(app, 7)  # skipped, for the job that is unfinished
    finish(app, "completed")
    versions.visit(app, 10)
    assert versions.jobs() == [(3, "a"), (20, "a")]


@kinds
def test_the_last_outcome_follows_a_retry_and_outlives_the_job(versions, kind):
    app = versions.make({"period": 10, "times": 2, "keep": 60}, kind)
    assert (only(app).last_at, only(app).last_job, only(app).last_state) == (None, None, None)
    versions.visit(app, 10)
    finish(app, "failed")
    first = app.job(only(app).last_job)
    assert (only(app).last_at, only(app).last_state) == (first.info().run_at, "failed")
    first.retry()
    assert only(app).last_state == "ready"
    finish(app, "completed")
    versions.clock.advance(DAY)
    run_maintenance(context_of(app), lambda: True)
    assert (versions.jobs(), only(app).last_job, only(app).last_state) == ([], first.id, "completed")
    versions.visit(app, 0)
    older, newer = app.job(only(app).last_job), app.schedules.run_now("note")
    newer.remove()
    older.fail("It is not the last.")
    assert (len(versions.jobs()), only(app).last_job, only(app).last_state) == (1, newer.id, "cancelled")


@pytest.mark.parametrize("by", ["tick", "person"])
def test_a_job_that_absorbs_a_run_gives_its_outcome(versions, by):
    app = versions.make({"period": 10}, dedupe=Unique())
    job = app.tasks["note"].enqueue("a")
    versions.visit(app, 10) if by == "tick" else app.schedules.run_now("note")
    finish(app, "failed")
    job.remove()
    assert (versions.jobs(), only(app).last_job, only(app).last_state) == ([], job.id, "failed")


@kinds
def test_a_schedule_with_no_worker_is_listed_without_its_code_and_falls_overdue(versions, kind):
    app = versions.make({"period": 10}, kind)
    versions.clock.advance(11)
    assert (only(versions.app).overdue, overdue_schedules(context_of(versions.app), 5)) == (None, [])
    versions.clock.advance(59)
    assert only(versions.app).overdue == timedelta(seconds=60)
    assert overdue_schedules(context_of(versions.app), 5) == [only(app)]


def test_a_schedule_that_a_deploy_dropped_is_not_listed_without_the_code(versions):
    versions.make({"period": 10}, others=["other"])
    app = App(versions.store)
    app.task(lambda: None, name="other")
    versions.visit(app, 100)
    assert list(versions.app.schedules) == []


def test_a_removed_schedule_leaves_no_pause_or_outcome(versions):
    app = versions.make({"period": 10}, "added")
    app.schedules.run_now("note")
    finish(app, "completed")
    app.schedules.pause("note")
    scopes = "schedule_pauses", "schedule_outcomes"
    assert all(map(app.store.records, scopes))
    app.schedules.remove("note")
    assert not any(map(app.store.records, scopes))


@pytest.mark.parametrize("action", ["pause", "resume", "run_now"])
def test_a_mistyped_name_is_refused(versions, action):
    with pytest.raises(InvalidOption, match=r"no schedule named 'notte'.*'note'"):
        getattr(versions.make({"period": 10}).schedules, action)("notte")
