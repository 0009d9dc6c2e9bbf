"""`beat_schedule` on an adopted app."""

import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from celery import VERSION, Celery, chain, signals
from celery.beat import BeatLazyFunc, Service
from celery.schedules import crontab, schedule
from support.waiting import until

from treadle import App, InvalidOption
from treadle.contrib.celery import adopt
from treadle.contrib.celery.beat import left_to_beat
from treadle.contrib.celery.beat_timing import timing_of
from treadle.model.times import to_datetime, to_moment
from treadle.schedules.cron import next_firing
from treadle.testing import isolate


class Custom(schedule):
    pass


def project(entries, app=None, isolated=True, **settings):
    """An adopted app whose task `note` lists its requests."""
    celery, app, seen = Celery("shop", set_as_current=False, fixups=[]), app or App("memory://"), []
    adopt(celery, app, isolated=isolated)
    celery.conf.update(beat_schedule=entries, **settings)

    @celery.task(name="note", bind=True, shared=False)
    def note(self, *args, **kwargs):
        seen.append(self.request)

    return celery, app, seen


def after(cron, moment):
    return to_datetime(next_firing(cron.expression, cron.tz, to_moment(moment, "moment")))


def in_zone(zone):
    """As much of a Celery app as a schedule reads."""
    return SimpleNamespace(timezone=zone, conf=SimpleNamespace(enable_utc=True))


def celerys_next(when, moment):
    local = moment.astimezone(when.tz)  # as beat's own clock is
    when.nowfun = lambda: local
    # Before 5.6, the estimate is in hours of the local clock, which may change on the way.
    return (moment if VERSION >= (5, 6) else local) + when.remaining_estimate(local)


def test_a_crontab_ticks_when_celery_says():
    rng, compared = random.Random(19), 0

    def field(least, most):
        first, last = rng.randint(least, most), rng.randint(least, most)
        some = rng.sample(range(least, most + 1), 3)
        return rng.choice(["*", "*", first, some, f"*/{rng.randint(2, 70)}", f"{first}-{last}", f"{first}-{last}/2"])

    for _ in range(250):
        zone = ZoneInfo(rng.choice(["UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Sydney"]))
        try:
            when = crontab(field(0, 59), field(0, 23), field(0, 6), field(1, 31), field(1, 12), app=in_zone(zone))
        except ValueError:  # a day that none of its months has
            continue
        cron, moment = timing_of(when), datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.randrange(10**8))
        for _ in range(4):
            ours, theirs = after(cron, moment), celerys_next(when, moment)
            offsets = {(ours + timedelta(hours=each)).astimezone(zone).utcoffset() for each in (-2, 2)}
            if len(offsets) == 1:  # the next test has the clock changes
                assert ours == theirs, (when, zone, moment)
                compared += 1
            moment = ours
    assert compared > 900


@pytest.mark.parametrize(
    ("fields", "start", "expected"),
    [
        ({"minute": 30, "hour": 2}, "2027-03-27 12:00", ["03-28 01:00", "03-29 00:30"]),
        ({"minute": 30, "hour": 2}, "2027-10-30 12:00", ["10-31 00:30", "11-01 01:30"]),
        ({"minute": 30}, "2027-10-31 00:00", ["10-31 00:30", "10-31 01:30"]),
    ],
)
def test_a_crontab_goes_through_a_clock_change(fields, start, expected):
    cron = timing_of(crontab(**fields, app=in_zone(ZoneInfo("Europe/Berlin"))))
    first = after(cron, datetime.fromisoformat(start + "Z"))

    assert [f"{each:%m-%d %H:%M}" for each in (first, after(cron, first))] == expected


@pytest.mark.parametrize(
    ("settings", "zone"),
    [({}, "UTC"), ({"timezone": "Asia/Tokyo"}, "Asia/Tokyo"), ({"TIME_ZONE": "Europe/Oslo"}, "Europe/Oslo")],
)
def test_a_crontab_is_in_the_apps_zone(settings, zone):
    _, app, _ = project({"x": {"task": "note", "schedule": crontab(0, 9, "mon", "1-7")}}, **settings)
    with isolate(app):
        assert [(each.name, str(each.when)) for each in app.schedules] == [("beat.shop:x", f"0 9 1-7 * +1 {zone}")]


@pytest.mark.parametrize("seconds", [90, 3600, 9000, 86400, 100_000])
def test_a_relative_period_keeps_celerys_gaps_and_rounding(seconds):
    zone = ZoneInfo("Asia/Kolkata")
    when = schedule(seconds, relative=True, app=in_zone(zone))
    _, app, _ = project({"x": {"task": "note", "schedule": seconds, "relative": True}}, timezone=zone.key)
    with isolate(app) as sandbox:
        sandbox.advance(0)
        [first] = app.schedules
        sandbox.advance(first.next_at - sandbox.now)
        [second] = app.schedules

    assert second.next_at == celerys_next(when, first.next_at)


def test_each_tick_sends_its_entry_as_beat_does():
    numbers = iter(range(9))
    entry = {
        "task": "note",
        "schedule": timedelta(minutes=1),
        "args": [BeatLazyFunc(next, numbers)],
        "kwargs": {"on": datetime(2020, 1, 1, tzinfo=UTC)},
        "options": {"queue": "mail", "priority": 3},
    }
    _, app, seen = project({"x": entry, "theirs": {"task": "other.task", "schedule": 100, "options": {"queue": "far"}}})
    with isolate(app) as sandbox:
        for _ in range(2):
            sandbox.advance(60)
            assert "mail" in [each.queue for each in sandbox.enqueued()]
            assert "far" not in [each.queue for each in sandbox.enqueued()]
            sandbox.drain()
        assert [(each.task, each.queue) for each in sandbox.enqueued()] == [("other.task", "far")]

    assert [(list(each.args), each.kwargs) for each in seen] == [([0], entry["kwargs"]), ([1], entry["kwargs"])]
    assert seen[0].id != seen[1].id
    assert seen[0].delivery_info["priority"] == 3
    if VERSION >= (5, 7):  # an older beat adds no header
        assert seen[0].headers["celery_beat_task"] is True


def test_periodic_tasks_that_signals_add_are_declared():
    celery, app = Celery("shop", set_as_current=False, fixups=[]), App("memory://")
    adopt(celery, app)
    call = celery.signature("note", ["line\n" * 99])
    celery.on_after_configure.connect(lambda sender, **_: sender.add_periodic_task(5, call, name="a"), weak=False)
    celery.on_after_finalize.connect(lambda sender, **_: sender.add_periodic_task(7, call), weak=False)
    with isolate(app):
        assert [(each.name[:15], each.when.period.seconds) for each in app.schedules] == [
            ("beat.shop:a", 5),
            ("beat.shop:note(", 7),
        ]


def test_expires_counts_from_the_tick_and_a_cron_deadline_drops_a_late_one():
    _, app, seen = project({"x": {"task": "note", "schedule": 100, "options": {"expires": 10}}})
    with isolate(app) as sandbox:
        sandbox.advance(100)
        sandbox.advance(11)
        assert (sandbox.drain(), seen) == (1, [])
    _, app, seen = project({"x": {"task": "note", "schedule": crontab(0, 0)}}, beat_cron_starting_deadline=60)
    with isolate(app) as sandbox:
        for late, runs in (61, 0), (59, 1):
            sandbox.advance(next(iter(app.schedules)).next_at - sandbox.now + timedelta(seconds=late))
            sandbox.drain()
            assert len(seen) == runs


def test_a_tick_that_runs_again_sends_once_and_one_that_cannot_send_tries_again():
    answers = [1]
    _, app, seen = project({"x": {"task": "note", "schedule": 9000, "args": [BeatLazyFunc(lambda: 1 / answers[0])]}})
    with isolate(app) as sandbox:
        answers[0] = 0
        sandbox.advance(9000)
        [tick] = sandbox.enqueued()
        with pytest.raises(Exception, match="division by zero"):
            sandbox.drain()
        answers[0] = 1
        for _ in range(2):
            assert app.job(tick.id).retry()
            sandbox.drain()

    assert len(seen) == 1


@pytest.mark.parametrize("entries", [{"x": {"task": "note", "schedule": 9000}}, {}])
def test_a_tick_of_an_unknown_entry_waits_out_a_deploy_and_is_then_dropped(entries):
    _, app, seen = project(entries)
    with isolate(app) as sandbox:
        job = app.tasks["beat.shop"].enqueue("other")
        sandbox.drain()
        assert job.info().state == "retrying"
        sandbox.advance(900)
        sandbox.drain()
        assert (job.info().state, seen) == ("completed", [])


def test_beat_is_left_only_what_workers_cannot_tick():
    celery, app, _ = project({"a": {"task": "note", "schedule": 5}, "b": {"task": "note", "schedule": Custom(5)}})
    beat = Service(celery, scheduler_cls="celery.beat:Scheduler")
    signals.beat_init.send(sender=beat)
    with isolate(app):
        assert [each.name for each in app.schedules] == ["beat.shop:a"]

    assert list(beat.scheduler.schedule) == ["b"]
    assert ["beat_schedule['b']" in each for each in left_to_beat(celery)] == [True]
    beat.scheduler_cls = "django_celery_beat.schedulers:DatabaseScheduler"
    with pytest.raises(SystemExit, match="beat_scheduler setting"):
        signals.beat_init.send(sender=beat)


@pytest.mark.parametrize(
    ("backend", "count"), [("celery.backends.base:BaseBackend", 1), ("cache+memory://", 0), ("gone:Backend", 0)]
)
def test_a_result_backend_whose_rows_do_not_expire_is_cleaned_each_night(backend, count):
    _, app, _ = project({}, result_backend=backend)
    with isolate(app):
        found = [(each.name, str(each.when)) for each in app.schedules]

    assert found == [("beat.shop:celery.backend_cleanup", "0 4 * * * UTC")] * count


def test_another_scheduler_keeps_every_entry():
    celery, app, _ = project({"a": {"task": "note", "schedule": 5}}, beat_scheduler="redbeat.RedBeatScheduler")
    with isolate(app):
        assert list(app.schedules) == []
    assert "Keep `celery beat` running" in left_to_beat(celery)[0]


@pytest.mark.parametrize(
    "entry", [{"task": "note"}, {"schedule": 5}, {"task": "note", "schedule": "daily"}, {"tsk": 1}]
)
def test_a_bad_entry_is_named(entry):
    _, app, _ = project({"nightly": entry})
    with pytest.raises(InvalidOption, match=r"beat_schedule\['nightly'\]"), isolate(app):
        pass


def test_an_entrys_outcome_is_that_of_its_tasks_last_try():
    celery, app, _ = project({"x": {"task": "flaky", "schedule": 600}})

    @celery.task(name="flaky", autoretry_for=[ValueError], max_retries=1, default_retry_delay=0, shared=False)
    def flaky():
        raise ValueError("always")

    with isolate(app) as sandbox:
        sandbox.advance(600)
        sandbox.drain(raises=False)
        [failed] = app.jobs.filter(task="flaky", state="failed")
        app.job(failed.id).remove()
        assert [(each.last_job, each.last_state) for each in app.schedules] == [(failed.id, "failed")]


@pytest.mark.parametrize("steps", [["bad"], ["bad", "good"], ["good", "bad", "good"], ["good", "bad"]], ids="-".join)
def test_an_entrys_outcome_follows_the_chain_that_replaces_its_task(steps):
    celery, app, _ = project({"x": {"task": "plan", "schedule": 600}})

    @celery.task(name="good", shared=False)
    def good():
        pass

    @celery.task(name="bad", shared=False)
    def bad():
        raise ValueError("always")

    @celery.task(name="plan", bind=True, shared=False)
    def plan(self):
        self.replace(chain(*(celery.tasks[name].si() for name in steps)))

    with isolate(app) as sandbox:
        sandbox.advance(600)
        sandbox.drain(raises=False)
        [failed] = app.jobs.filter(task="bad")
        assert [(each.last_job, each.last_state) for each in app.schedules] == [(failed.id, "failed")]


def test_an_entrys_outcome_follows_retries_that_outrun_their_senders(app):
    celery, _, _ = project({"x": {"task": "flaky", "schedule": 600}}, app, isolated=False)
    seen = []

    @celery.task(name="flaky", bind=True, shared=False)
    def flaky(self):
        raise self.retry(countdown=0, max_retries=2)

    @app.enqueue_middleware
    def outrun(jobs):
        yield
        if jobs[0].task == "flaky":  # the new job runs to its end before its sender does anything more
            until(lambda: app.job(jobs[0].id).info().finished_at)
            seen.append(next(iter(app.schedules)).last_state)

    with app.worker(concurrency=4):
        app.schedules.run_now("beat.shop:x")
        until(lambda: len(seen) == 3 and not app.jobs.filter(state="running").count())
    [failed] = app.jobs.filter(task="flaky", state="failed")
    assert [(each.last_job, each.last_state) for each in app.schedules] == [(failed.id, "failed")]
    assert seen == ["failed"] * 3
