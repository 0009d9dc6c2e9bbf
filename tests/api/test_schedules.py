"""Schedules, on a clock that the test moves."""

from datetime import UTC, datetime, timedelta

import pytest
from support.waiting import until

from treadle import App, Concurrency, Cron, Every, InvalidArguments, InvalidOption, current_job

pytestmark = pytest.mark.one_backend

in_memory = pytest.mark.parametrize("backend", ["memory", "memory_general"], indirect=True)


def report(kind: str = "plain") -> datetime:
    return current_job().run_at


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks(app, origin):
    """In seconds."""
    return sorted(round(info.run_at.timestamp() - origin / 1e6) for info in app.jobs)


def visit(app, clock, *pauses):
    """A worker comes and goes after each pause."""
    for pause in pauses:
        clock.advance(pause)
        app.worker().run_once()


@in_memory
@pytest.mark.parametrize(
    ("expression", "tz", "now", "expected"),
    [
        ("0 0 * * 0", "UTC", "2030-01-01", ["01-06 00:00", "01-13 00:00"]),
        ("0 0 * * 7", "UTC", "2030-01-01", ["01-06 00:00", "01-13 00:00"]),
        ("0 0 * * 6-7", "UTC", "2030-01-01", ["01-05 00:00", "01-06 00:00", "01-12 00:00"]),
        ("0 0 9 * fri", "UTC", "2030-01-01", ["01-04 00:00", "01-09 00:00", "01-11 00:00"]),
        ("0 0 */2 * mon", "UTC", "2030-01-12", ["01-13 00:00", "01-14 00:00", "01-15 00:00"]),
        ("0 9 * JAN mon-fri", "UTC", "2030-01-04", ["01-04 09:00", "01-07 09:00"]),
        ("@daily", "Asia/Kolkata", "2030-01-01", ["01-01 18:30", "01-02 18:30"]),
        ("0 0 29 2 *", "UTC", "2030-01-01", ["02-29 00:00"]),
        # New York skips 02:00 to 03:00 on 10 March, and repeats 01:00 to 02:00 on 3 November.
        ("30 2 * * *", "America/New_York", "2030-03-09", ["03-09 07:30", "03-10 07:00", "03-11 06:30"]),
        ("0,30 2,3 * * *", "America/New_York", "2030-03-10", ["03-10 07:00", "03-10 07:30", "03-11 06:00"]),
        ("30 1 * * *", "America/New_York", "2030-11-03", ["11-03 05:30", "11-04 06:30"]),
        ("30 1 * * *", "America/New_York", "2030-11-03 06:10", ["11-04 06:30"]),
        ("30 * * * *", "America/New_York", "2030-11-03 05:00", ["11-03 05:30", "11-03 06:30", "11-03 07:30"]),
        ("30 * * * *", "America/New_York", "2030-11-03 06:10", ["11-03 06:30", "11-03 07:30"]),
        ("30 * * * *", "America/New_York", "2030-03-10 06:00", ["03-10 06:30", "03-10 07:30"]),
        ("0 12 * * *", "Pacific/Apia", "2011-12-30", ["12-30 10:00", "12-30 22:00"]),  # it skipped a whole day
    ],
)
def test_when_cron_fires(app, clock, expression, tz, now, expected):
    clock.now = int(utc(now).timestamp()) * 10**6
    task = app.task(report, schedule=Cron(expression, tz=tz), keep=None)
    visit(app, clock, 0)
    for _ in expected:
        [info] = app.schedules
        visit(app, clock, info.next_at.timestamp() - clock.now / 1e6)
    assert [f"{info.result.astimezone(UTC):%m-%d %H:%M}" for info in task.jobs][::-1] == expected


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: Cron("0 0 * * 8"), "not valid"),
        (lambda app: Cron("0 0 30 2 *"), "not valid|never comes"),
        (lambda app: Cron("*/0 * * * *"), "not valid"),
        (lambda app: Cron("* * * * * *"), "five fields"),
        (lambda app: Cron("@dayly"), "Did you mean '@daily'"),
        (lambda app: Cron("@daily", tz="Europe/Pariss"), "Did you mean 'Europe/Paris'"),
        (lambda app: Every(0), "period"),
        (lambda app: Every(1, times=0), "times"),
        (lambda app: Every(1, start=datetime(2030, 1, 1)), "start"),
        (lambda app: Every(1, missed="all"), "missed"),
        (lambda app: app.task(report, schedule=60), "Every"),
        (lambda app: app.task(report, schedule=[Every(1), Every(1)]), "own key"),
        (lambda app: app.task(report, schedule=Every(1, args={"knd": "a"})), "Did you mean 'kind'"),
        (lambda app: app.task(report, schedule=Every(1, args={"kind": 1})), "kind"),
        (lambda app: app.schedules.add("a", app.task(report), "@daily"), "prepare"),
        (lambda app: app.schedules.add("report", app.task(report, schedule="@daily").prepare(), "@daily"), "declared"),
    ],
)
def test_a_bad_schedule_fails_at_declaration(local, declare, message):
    with pytest.raises((InvalidOption, InvalidArguments), match=message):
        declare(local)


@in_memory
@pytest.mark.parametrize(
    ("options", "pauses", "expected"),
    [
        ({}, [9, 1, 0, 10], [10, 20]),
        ({"times": 2}, [10, 10, 10], [10, 20]),
        ({"start": 25}, [10, 15, 10], [25, 35]),
        ({"start": -3}, [7], [7]),
        ({}, [45, 5], [40, 50]),
        ({"missed": "skip"}, [45, 5], [50]),
        ({"times": 2}, [45, 5, 10], [40, 50]),
    ],
)
def test_when_an_interval_fires(app, clock, options, pauses, expected):
    origin = clock.now
    if "start" in options:
        options = {"start": datetime.fromtimestamp(origin // 10**6 + options["start"], UTC)}
    app.task(report, schedule=Every(10, **options))
    visit(app, clock, 0, *pauses)
    assert ticks(app, origin) == expected


@in_memory
def test_a_year_with_no_worker_makes_one_job(app, clock):
    clock.now = origin = int(utc("2030-01-01").timestamp()) * 10**6
    app.task(report, schedule="* * * * *")
    visit(app, clock, 0, 365 * 86400 + 30)
    assert ticks(app, origin) == [365 * 86400]


@in_memory
def test_a_worker_that_is_late_misses_nothing(app, clock):
    origin = clock.now
    app.task(report, schedule=Every(1, missed="skip"))
    visit(app, clock, 0)
    with app.worker(poll=0.01):
        until(app.workers)
        clock.advance(3)
        until(lambda: ticks(app, origin) == [1, 2, 3])


@in_memory
@pytest.mark.parametrize(("overlap", "expected"), [("allow", [10, 20, 30]), ("skip", [10, 30])])
def test_overlap(app, clock, overlap, expected):
    origin = clock.now
    app.task(report, schedule=Every(10, overlap=overlap))
    app.queue("default").pause()
    visit(app, clock, 0, 10, 10)
    app.queue("default").resume()
    visit(app, clock, 0, 10)
    assert ticks(app, origin) == expected


@in_memory
def test_each_schedule_has_its_arguments_and_options_and_fits_a_full_queue(app, clock):
    app.queue("default", max_size=1).pause()
    task = app.task(
        report, schedule=[Every(10, key=kind, args={"kind": kind}, priority=len(kind)) for kind in ("a", "bb")]
    )
    visit(app, clock, 0, 10)
    assert {(info.args["kind"], info.priority) for info in task.jobs} == {("a", 1), ("bb", 2)}
    assert [(info.name, info.args, info.ticks) for info in app.schedules] == [
        ("report:a", {"kind": "a"}, 1),
        ("report:bb", {"kind": "bb"}, 1),
    ]


@pytest.mark.parametrize(("schedule", "expected"), [(None, [10]), (Every(10), [10, 20, 30]), (Every(7), [10, 27])])
def test_a_declared_schedule_follows_a_deploy(app, clock, schedule, expected):
    origin, new = clock.now, App(app.store)
    app.task(report, schedule=Every(10))
    new.task(report, schedule=schedule)
    visit(app, clock, 0, 10)
    visit(new, clock, 10, 10)
    assert (ticks(app, origin), len(list(new.schedules))) == (expected, int(bool(schedule)))


def test_any_worker_ticks_an_added_schedule_until_it_is_removed(app, clock):
    origin, task, stranger = clock.now, app.task(report), App(app.store)
    stranger.task(lambda: None, name="unrelated")
    app.schedules.add("mine", task.prepare("old"), Every(10))
    visit(stranger, clock, 10)
    clock.advance(5)
    app.schedules.add("mine", task.using(priority=4).prepare("new"), Every(10))
    visit(stranger, clock, 5)
    [info] = stranger.schedules
    assert (info.name, info.task, info.when.period, info.ticks) == ("mine", "report", timedelta(seconds=10), 2)
    assert [stranger.schedules.remove("mine"), app.schedules.remove("mine")] == [True, False]
    visit(app, clock, 10)
    assert (ticks(app, origin), list(app.schedules)) == ([10, 20], [])
    assert [(info.args["kind"], info.priority) for info in task.jobs] == [("new", 4), ("old", 0)]


@in_memory
def test_an_added_schedule_obeys_limits_that_are_deployed_later(app, clock):
    app.schedules.add("mine", app.task(report).prepare(), Every(10))
    new = App(app.store)
    task = new.task(report, limits=[Concurrency(1, per="kind")])
    new.queue("default").pause()
    visit(new, clock, 10, 10)
    new.queue("default").resume()
    assert (task.jobs.count(), len(task.fetch(2))) == (2, 1)
