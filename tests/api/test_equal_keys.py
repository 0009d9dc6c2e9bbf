"""Equal datetimes, and equal Decimals, make equal keys."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from support.spellings import NUMBERS, TIMES, Line, cases, declare_all

from treadle import App, Concurrency, Ordered, Throttle, Unique
from treadle.app import context_of
from treadle.limits.equal_values import datetime_key, decimal_key
from treadle.stores.types import NewJob
from treadle.tasks.manifest import QueueRules

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
PARIS = ZoneInfo("Europe/Paris")


def book(
    at: datetime | None = NOON, lines: dict[str, Line] | None = None, days: set[datetime] | None = None
) -> None: ...


def test_each_value_has_one_spelling():
    assert [(text, datetime_key(text)) for text, _ in cases(TIMES)] == cases(TIMES)
    assert [(text, decimal_key(text)) for text, _ in cases(NUMBERS)] == cases(NUMBERS)


def test_zones_and_folds(local):
    task = local.task(book, dedupe=Unique(per="at"))
    same = (
        NOON,
        NOON.replace(tzinfo=ZoneInfo("UTC")),
        NOON.astimezone(PARIS),
        NOON.astimezone(timezone(timedelta(hours=3))),
    )
    assert {task.enqueue(each).id for each in same} == {task.enqueue().id}
    twice = datetime(2030, 10, 27, 2, 30, tzinfo=PARIS)
    others = twice, twice.replace(fold=1), NOON.replace(tzinfo=None)
    assert all(task.enqueue(each).created for each in others)
    assert not task.enqueue(twice.replace(fold=1).astimezone(UTC)).created


def test_values_inside_models_and_containers_with_or_without_the_code(local):
    task = local.task(book, dedupe=Unique())
    line = Line(price=Decimal("1.50"), parts=[Line(price=Decimal("1E+1"))])
    job = task.enqueue(lines={"a": line}, days={NOON, NOON + timedelta(minutes=1)})
    declare_all(local)
    line = {"price": 1.5, "parts": [{"price": "10.0", "parts": []}]}
    days = ["2030-01-02T12:01Z", "2030-01-02T13:00+01:00"]
    assert App(local.store).enqueue("book", {"lines": {"a": line}, "days": days}).id == job.id


@pytest.mark.parametrize("hint", [str, str | Decimal, object])
def test_text_that_only_looks_like_a_number_stays_text(local, hint):
    def label(text: hint, price: Decimal = Decimal(1)) -> None: ...

    task = local.task(label, dedupe=Unique())
    assert [task.enqueue(text).created for text in ("1.0", "1.00")] == [True, True]


@pytest.mark.parametrize("policy", [Unique(per="at"), Throttle(60, per="at")])
def test_jobs_that_were_stored_with_other_spellings_get_new_keys(app, policy):
    task = app.task(book, dedupe=policy, limits=[Concurrency(1, per="at"), Ordered(per="at")])
    make = replace(context_of(app).definitions["book"].manifest, key_types=[]).template_maker(QueueRules())
    spellings = [json.dumps({"at": text}) for text in TIMES["2030-01-02T12:00:00Z"][:2]]
    app.store.enqueue([NewJob(f"old{at}", args, make(args)) for at, args in enumerate(spellings)])
    declare_all(app)
    absorber, fresh = task.enqueue(NOON), task.using(dedupe=None).enqueue(NOON)
    assert absorber.id in ("old0", "old1")
    jobs = app.store.get(["old0", "old1", fresh.id]).values()
    assert len({(job.keys, job.ordered_gates) for job in jobs}) == 1
    assert [job.id for job in task.fetch(9)] == ["old0"]
