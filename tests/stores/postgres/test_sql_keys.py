"""SQL makes the same keys and costs as Python."""

import json
from datetime import datetime
from decimal import Decimal

import psycopg
import pytest
from support.spellings import NUMBERS, TIMES, Line, cases, declare_all

from treadle import App, Concurrency, Fair, InvalidArguments, InvalidOption, Meta, Ordered, Rate, Unique

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.fixture
def call(backend):
    with psycopg.connect(backend.url, autocommit=True) as connection:
        yield lambda text, *values: connection.execute(f"SELECT * FROM {backend.namespace}.{text}", values).fetchone()


def bill(line: Line, days: set[datetime] | None = None, tokens: int = 2, rate: Decimal = Decimal("0.10")) -> None: ...


def with_limits(app, **options):
    app.queue("default", limits=[Fair(per="region"), Ordered(per="region"), Rate(5, cost="region")])
    app.task(lambda region: None, name="other")
    limits = [Rate(9, 60, per=Meta("a.b"), cost="tokens"), Ordered(per=("line", "days")), Concurrency(9, per="rate")]
    app.task(bill, limits=limits, **options)
    declare_all(app)


def keys(app, id):
    job = app.store.get([id])[id]
    return set(job.keys), set(job.ordered_gates)


ARGS = {"line": {"price": 1.50, "parts": [{"price": "1e1"}]}, "days": ["2030-01-02T12:01Z", "2030-01-02T13:00+01:00"]}


def test_each_value_has_pythons_spelling(app, call):
    app.migrate()
    for function, table in ("datetime_key", TIMES), ("decimal_key", NUMBERS):
        assert [(text, *call(f"{function}(%s)", text)) for text, _ in cases(table)] == cases(table)


def test_an_enqueue_makes_pythons_keys_and_refusals(app, call):
    with_limits(app, dedupe=Unique(per=(Meta("a.b"), "line.price")))
    producer, meta = App(app.store), {"a.b": "x"}
    [id] = call("enqueue('bill', %s, %s)", json.dumps(ARGS), json.dumps({"meta": meta}))
    assert app.enqueue("bill", {"line": Line(price=Decimal("1.500"))}, meta=meta).id == id
    assert keys(app, id) == keys(app, producer.enqueue("bill", ARGS, meta=meta, dedupe=None).id)
    for tokens, given in (10, meta), (-1, meta), (1.5, meta), (None, meta), (True, meta), (1, {}):
        with pytest.raises((InvalidArguments, InvalidOption), match=r"never start|meta has no"):
            producer.enqueue("bill", ARGS | {"tokens": tokens}, meta=given)
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=r"never start|meta has no"):
            call("enqueue('bill', %s, %s)", json.dumps(ARGS | {"tokens": tokens}), json.dumps({"meta": given}))


def test_a_claim_adds_pythons_keys_and_fails_a_cost_that_cannot_fit(app, call):
    before = App(app.store).task(bill).using(meta={"a.b": "x"})
    costly, job = before.enqueue(Line(price=Decimal(2)), tokens=10), before.enqueue(Line(price=Decimal("1.0")))
    with_limits(app)
    assert call("claim('bill', 5)")[0] == job.id
    assert keys(app, job.id) == keys(app, app.enqueue("bill", {"line": Line(price=Decimal(1))}, meta={"a.b": "x"}).id)
    assert (costly.info().state, costly.info().errors[-1].type) == ("failed", "CostRefused")
