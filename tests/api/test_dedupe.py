"""Whether an enqueue makes a job."""

import json
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps

import psycopg
import pytest

from treadle import App, Concurrency, Debounce, Fail, InvalidOption, JobIdTaken, Meta, Throttle, Unique

in_memory = pytest.mark.parametrize("backend", ["memory", "memory_general"], indirect=True)


@dataclass
class Order:
    customer: int
    note: str = ""


def sync(user: int, note: str = "") -> str:
    return note


def ship(order: Order) -> None: ...


@pytest.mark.parametrize(("until", "absorbs_while_running"), [("started", False), ("finished", True)])
def test_unique_holds_its_key_until(app, until, absorbs_while_running):
    task = app.task(sync, dedupe=Unique(per="user", until=until))
    first, second = task.enqueue(1, "first"), task.enqueue(1, "second")
    assert (first.created, second.created, second.id) == (True, False, first.id)
    [running] = task.fetch()
    assert (running.args["note"], task.enqueue(2).created) == ("first", True)
    assert (task.enqueue(1).id == first.id) is absorbs_while_running
    running.complete("")
    assert task.enqueue(1).id != first.id


def test_a_key_ignores_how_the_arguments_were_spelt(local):
    @local.task(dedupe=Unique())
    def index(counts: dict[str, int], tags: frozenset[int], weight: float = 1) -> None: ...

    assert list(frozenset([0, 8])) != list(frozenset([8, 0]))
    same = [
        index.enqueue({"a": 1, "b": 2}, frozenset([0, 8])),
        index.enqueue({"b": 2, "a": 1}, frozenset([8, 0]), 1.0),
        index.enqueue(weight=1, tags=frozenset([8, 0]), counts={"a": 1, "b": 2}),
        local.enqueue("index", {"tags": [8, 0], "counts": {"a": 1, "b": 2}}),
    ]
    assert len({job.id for job in same}) == 1
    assert index.enqueue({"a": 1, "b": 2}, frozenset([0, 8]), 1.5).created


def test_a_key_can_be_a_field_or_a_literal_and_belongs_to_its_task(local):
    by_field = local.task(ship, dedupe=Unique(per="order.customer"))
    assert [by_field.enqueue(Order(*each)).created for each in [(1, "a"), (1, "b"), (2, "a")]] == [True, False, True]
    one, other = (local.task(sync, name=name).using(dedupe=Unique(key="all")) for name in "ab")
    assert [one.enqueue(1).created, one.enqueue(2).created, other.enqueue(1).created] == [True, False, True]
    assert by_field.using(dedupe=None).enqueue(Order(1)).created


@in_memory
def test_a_fresh_call_runs_though_the_keys_holder_has_expired(app, clock):
    task = app.task(sync, dedupe=Unique(per="user"), expires=1)
    stale = task.enqueue(1, "stale")
    clock.advance(2)
    fresh = task.enqueue(1, "fresh")
    app.worker().run(until_empty=True)
    assert (stale.info().state, fresh.result(0)) == ("cancelled", "fresh")


@in_memory
def test_a_debounced_call_reaches_a_wrapper_that_takes_no_keywords(app, clock):
    @wraps(sync)
    def wrapper(*args):
        return sync(*args)

    task = app.task(wrapper, dedupe=Debounce(1, per="user"))
    job = task.enqueue(1)
    task.enqueue(1, "last")
    clock.advance(2)
    app.worker().run(until_empty=True)
    assert job.result(0) == "last"


def test_a_producer_with_no_code_makes_the_same_keys(app):
    task = app.task(sync, dedupe=Unique())
    app.worker().run_once()
    job, stranger = task.enqueue(1), App(app.store)
    assert [stranger.enqueue("sync", args).id for args in ({"user": 1}, {"note": "", "user": 1.0})] == [job.id] * 2
    assert stranger.enqueue("sync", {"user": 2}).created


@in_memory
def test_unique_keeps_the_earlier_time_and_nothing_else_changes(app, clock):
    task = app.task(sync, dedupe=Unique(per="user"))
    job = task.using(delay=50).enqueue(1, "first")
    task.using(delay=20, priority=5).enqueue(1, "second")
    task.using(delay=90).enqueue(1, "third")
    info = job.info()
    assert (info.run_at - info.enqueued_at, info.priority, info.args["note"]) == (timedelta(seconds=20), 0, "first")


def test_throttle_runs_the_first_call_of_each_period(app, clock):
    task = app.task(sync, dedupe=Throttle(100, per="user"), keep=0)
    first = task.enqueue(1, "first")
    app.worker().run_once()
    clock.advance(99)
    app.worker().run_once()  # its pruning must pass over the key's holder
    assert (task.enqueue(1, "second").result(0), task.enqueue(2).created) == ("first", True)
    clock.advance(1)
    assert task.enqueue(1).id != first.id


@pytest.mark.parametrize(("max_wait", "rest"), [(None, 10), (20, 4)])
def test_debounce_runs_the_last_call_after_a_pause(app, clock, max_wait, rest):
    task = app.task(sync, dedupe=Debounce(10, per="user", max_wait=max_wait))
    job = task.enqueue(1, "a")
    for note in "bc":
        clock.advance(8)
        assert task.enqueue(1, note).id == job.id
    clock.advance(rest - 1)
    assert task.fetch() == []
    clock.advance(1)
    assert [running.args["note"] for running in task.fetch()] == ["c"]
    assert task.enqueue(1).created


def test_many_behave_as_if_enqueued_one_by_one(local):
    task = local.task(sync, dedupe=Debounce(10, per="user"))
    jobs = local.enqueue_many(task.prepare(*each) for each in [(1, "a"), (2, "b"), (1, "c")])
    assert [(job.created, job.info().args["note"]) for job in jobs] == [(True, "c"), (True, "b"), (False, "c")]


def test_a_custom_id_is_checked_before_dedupe(local):
    task = local.task(sync, dedupe=Unique())
    task.using(id="mine").enqueue(1)
    task.enqueue(2)
    assert task.using(id="mine").enqueue(2).id == "mine"
    with pytest.raises(JobIdTaken):
        local.task(ship, dedupe=Unique()).using(id="mine").enqueue(Order(1))


@pytest.mark.parametrize("action", ["cancel", "remove"])
@pytest.mark.parametrize("dedupe", [Unique(until="finished"), Throttle(60, key="k"), Debounce(60, key="k")])
def test_cancel_and_remove_free_the_key(local, dedupe, action):
    task = local.task(sync, dedupe=dedupe)
    getattr(task.enqueue(1), action)()
    assert task.enqueue(1).created


def test_a_job_that_fails_and_is_redriven_does_not_take_its_key_back(local):
    task = local.task(sync, dedupe=Unique())
    first = task.enqueue(1)
    [running] = task.fetch()
    second = task.enqueue(1)
    running.fail(Fail())
    assert first.retry()
    assert task.enqueue(1).id == second.id
    local.worker().run(until_empty=True)
    assert task.jobs.filter(state="completed").count() == 2


@pytest.mark.parametrize("dedupe", [Unique(key="k", until="finished"), Throttle(60, key="k")])
def test_a_running_job_does_not_absorb_its_own_enqueue(local, dedupe):
    @local.task(dedupe=dedupe)
    def again(left: int) -> None:
        if left:
            again.enqueue(left - 1)

    again.enqueue(2)
    local.worker().run(until_empty=True)
    assert [info.args["left"] for info in again.jobs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: Throttle(1), "needs per="),
        (lambda app: Debounce(0, key="k"), "period"),
        (lambda app: Unique(per="a", key="b"), "not both"),
        (lambda app: Unique(until="finish"), "finished"),
        (lambda app: app.task(sync, dedupe="user"), "must be Unique"),
        (lambda app: app.task(sync, dedupe=Unique(per="usr")), "Did you mean 'user'"),
        (lambda app: app.task(ship, dedupe=Unique(per="order.custmer")), "Did you mean 'customer'"),
        (lambda app: app.task(sync).using(dedupe=Unique(per="usr")).enqueue(1), "Did you mean 'user'"),
    ],
)
def test_a_bad_policy_is_refused(local, declare, message):
    with pytest.raises(InvalidOption, match=message):
        declare(local)


def test_debounce_keeps_apart_calls_whose_limits_differ_by_meta(app, backend):
    def declared(app):
        return app.task(
            lambda doc: None, name="index", dedupe=Debounce(60, per="doc"), limits=Concurrency(1, per=Meta("region"))
        )

    index, undeclaring = declared(app), declared(App(app.store))
    app.queue("default", limits=[Concurrency(1, per=Meta("tenant"))])
    app.worker().run_once()
    metas = [{"tenant": "a", "region": "eu"}, {"tenant": "b", "region": "eu"}, {"tenant": "a", "region": "us"}]
    ids = [index.using(meta=meta).enqueue(1).id for meta in metas]
    assert len(set(ids)) == 3
    assert [undeclaring.using(meta=meta | {"other": "x"}).enqueue(1).id for meta in metas] == ids
    if backend.name == "postgres":
        with psycopg.connect(backend.url) as connection:
            call = f"""SELECT {backend.namespace}.enqueue('index', '{{"doc": 1}}', %s)"""
            assert [connection.execute(call, [json.dumps({"meta": meta})]).fetchone()[0] for meta in metas] == ids
