"""Cron expressions and their time zones."""

import os
import random
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest

from treadle import App, Cron, InvalidOption
from treadle.model.times import to_datetime, to_moment
from treadle.schedules.cron import next_firing
from treadle.testing import isolate

WEEKDAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
DIALS = [(range(60), ()), (range(24), ()), (range(1, 32), ()), (range(1, 13), MONTHS), (range(7), WEEKDAYS)]


def firings(line, after, count):
    cron, moment = Cron(line), to_moment(after, "after")
    return [to_datetime(moment := next_firing(cron.expression, cron.tz, moment)) for _ in range(count)]


def random_field(rng, dial, names):
    """A field's text, and the values that it should match, found by walking round the dial."""
    if rng.random() < 0.35:
        return "*", set(dial)
    if rng.random() < 0.2:
        step = rng.randint(2, len(dial) // 2)
        return f"*/{step}", set(dial[::step])

    def word(index):
        return names[index] if names and rng.random() < 0.5 else str(dial[index])

    terms, values = [], set()
    for _ in range(rng.randint(1, 2)):
        start, length = rng.randrange(len(dial)), rng.randint(2, len(dial))
        walked = [(start + each) % len(dial) for each in range(length)]
        step = rng.choice([1, rng.randrange(1, length)])
        terms.append(f"{word(start)}-{word(walked[-1])}" + (f"/{step}" if step > 1 else ""))
        values |= {dial[index] for index in walked[::step]}
    return ",".join(terms), values


def brute_force(texts, values, after):
    minutes, hours, days, months, weekdays = values
    combine = all if "*" in (texts[2], texts[4]) else any
    day = after.replace(hour=0, minute=0)
    while True:
        if day.month in months and combine([day.day in days, day.isoweekday() % 7 in weekdays]):
            times = (day.replace(hour=hour, minute=minute) for hour in sorted(hours) for minute in sorted(minutes))
            yield from (each for each in times if each > after)
        day += timedelta(days=1)


def test_random_expressions_fire_when_a_brute_force_search_says():
    rng = random.Random(15)
    for _ in range(600):
        fields = [random_field(rng, *dial) for dial in DIALS]
        if rng.random() < 0.5:  # once a day, so that the firings reach other days and months
            fields[:2] = ("0", {0}), ("9", {9})
        texts, values = zip(*fields, strict=True)
        after = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(2_000_000))
        expected = brute_force(texts, values, after)
        assert firings(" ".join(texts), after, 12) == [next(expected) for _ in range(12)], (texts, after)


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 9 * * sat-sun", [5, 6, 12]),
        ("0 9 * * 7-1", [6, 7, 13]),
        ("0 9 * * fri-tue/2", [1, 4, 6]),
        ("0 9 */10 * mon", [1, 7, 11]),
        ("0 9 */1 * mon", [7, 14, 21]),
        ("*/60 */24 * * */7", [6, 13, 20]),
        ("*/45 9 * * *", [1, 1, 2]),
        ("0 9 L * *", [31, 28, 31]),
        ("0 9 31 1-4 *", [31, 31, 31]),
        ("0 9 * * mon#1,5L", [7, 25, 4]),
    ],
)
def test_the_days_that_a_line_fires_on(line, days):
    assert [each.day for each in firings(line, datetime(2030, 1, 1, tzinfo=UTC), 3)] == days


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("*/90 * * * *", "Every(timedelta(minutes=90))"),
        ("30/45 * * * *", "only minute 30"),
        ("0 */36 * * *", "Every(timedelta(hours=36))"),
        ("0 0 */31 * *", "Every(timedelta(days=31))"),
        ("0 0 * * */14", "Every(timedelta(days=14))"),
        ("0 0 1 */18 *", "only month 1"),
        ("0 0 L/2 * *", "also L and LW"),
        ("0 0 15W * *", "also L and LW"),
        ("0 0 31 3,6,9,12 *", "Write L"),
        ("0 0 30 feb mon", "Write L"),
        ("0 24 * * *", "0 to 23"),
        ("0 0 ? * mon", "write '*'"),
        ("0 0 * * monday", "write 'mon'"),
        ("0 0 12 ? * MON", "write '0 12 * * mon'"),
        ("0 9 * * mon, wed", "write '0 9 * * mon,wed'"),
        ("0 12 * * ? *", "write '0 12 * * *'"),
        ("cron(15 10 ? * MON-FRI *)", "write '15 10 * * mon-fri'"),
        ("0 12 1 * * 2027", "write '0 12 1 * *'"),
        ("0 9 * * * /bin/backup", "write '0 9 * * *'"),
        ("CRON_TZ=Asia/Seoul 0 0 * * *", "tz="),
    ],
)
def test_a_line_that_would_mislead_is_refused_with_what_to_write(line, advice):
    with pytest.raises(InvalidOption) as refusal:
        Cron(line)
    assert advice in str(refusal.value)


def test_a_stored_line_that_would_now_be_refused_is_listed_and_ticks():
    stored = Cron("@daily")
    stored.spec = replace(stored.spec, cron="*/90 * * * *")
    with closing(App("memory://")) as app, isolate(app) as sandbox:
        app.schedules.add("old", app.task(lambda: None, name="work").prepare(), stored)
        sandbox.advance(3600)
        assert [(each.when.expression, each.ticks) for each in app.schedules] == [("*/90 * * * *", 1)]


def zone_like(shown="", **attributes):
    return type("Zone", (tzinfo,), {"__repr__": lambda self: shown, **attributes})()


@pytest.mark.parametrize(
    "zone",
    [
        " america / new york ",
        ZoneInfo("America/New_York"),
        zone_like(zone="America/New_York"),  # as pytz has it
        zone_like("tzfile('/usr/share/zoneinfo/America/New_York')"),  # as dateutil 2 has it
    ],
)
def test_a_zone_is_taken_in_any_form_that_names_it(zone):
    assert Cron("@daily", tz=zone).tz == "America/New_York"
    assert Cron("@daily", tz=UTC) == Cron("@daily")


@pytest.mark.parametrize(
    ("zone", "advice"),
    [
        (timezone(timedelta(hours=2)), "has no name"),
        (zone_like("tzfile('/etc/localtime')"), "has no name"),
        ("UTC+2", "Name a place"),
        ("new york", "Did you mean 'America/New_York'"),
        (None, "must be a name"),
    ],
)
def test_a_zone_with_no_name_is_refused(zone, advice):
    with pytest.raises(InvalidOption, match=advice):
        Cron("@daily", tz=zone)


def test_zones_need_no_system_database():
    program = "import treadle; print(treadle.Cron('@daily', tz='europe/rome').tz)"
    shown = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONTZPATH": ""}, text=True)
    assert shown == "Europe/Rome\n"


def test_a_plus_before_the_weekday_needs_both_day_fields_to_match():
    found = firings("0 0 13 * +fri", datetime(2026, 1, 1, tzinfo=UTC), 3)

    assert [str(each.date()) for each in found] == ["2026-02-13", "2026-03-13", "2026-11-13"]
    with pytest.raises(InvalidOption, match="never falls on its weekday"):
        Cron("0 0 1 * +mon#2")
    for line in "0 0 +13 * fri", "0 0 13 * mon,+fri", "0 0 13 * +", "0 0 13 * ++fri":
        with pytest.raises(InvalidOption, match="cannot be"):
            Cron(line)
