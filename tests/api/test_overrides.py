"""Changing limits at run time: `app.limit`, `Retry(pause=…)` and what they show."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from support.waiting import until

from treadle import App, Backoff, Concurrency, Fail, Fair, InvalidOption, Meta, Ordered, Rate, Retry
from treadle.stores.types import GATE_PAUSES, LIMITS, OVERRIDES, SECOND, Change, LeaseOwner, Put
from treadle.testing import isolate

API = Concurrency(1, per="key", name="api")


def send(key: str, n: int = 0) -> None: ...


def fill(task, keys):
    return [task.enqueue(key, n) for n, key in enumerate(keys)]


def start(task):
    return {job.args["n"]: job for job in task.fetch(100, lease=3600)}


def paused(app):
    return {each.key: each.paused_until for each in app.limits() if each.paused}


def test_a_process_with_only_the_store_sets_and_pauses_keys(app):
    task, limit = app.task(send, limits=[API]), App(app.store).limit("api")
    jobs = fill(task, "aaaabbbcc")
    assert set(start(task)) == {0, 4, 7}
    limit.set(3, key="a")
    limit.set(2)
    limit.pause(key="c")
    assert set(start(task)) == {1, 2, 5}
    shown = {each.key: (each.declared, each.override, each.paused, each.running) for each in app.limits()}
    assert shown == {
        '"a"': (1, 3, False, 3),
        '"b"': (1, 2, False, 2),
        '"c"': (1, 2, True, 1),
        None: (1, 2, False, 0),
    }
    with app.worker(queues=["default"]):
        assert jobs[3].info().blocked_by == "the Concurrency limit named 'api' for key \"a\", which is set to 3"
        assert jobs[8].info().blocked_by.endswith('for key "c", which is paused until it is resumed')
    limit.resume()
    assert not start(task)
    asyncio.run(limit.aresume(key="c"))
    assert set(start(task)) == {8}
    limit.reset()
    assert [each.key for each in app.limits() if each.override] == ['"a"']
    limit.reset(all_keys=True)
    assert not app.store.records(OVERRIDES)


class Tier(Enum):
    GOLD = 7


@dataclass
class Order:
    customer: int


ID = UUID("abcdef00-0000-4000-8000-000000000001")
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("has_code", [True, False])
@pytest.mark.parametrize(
    ("hint", "per", "value", "key"),
    [
        (int, "key", 42, "42"),
        (int | None, "key", None, None),
        (str, "key", "42", 42),
        (str, "key", str(ID), ID),
        (str, "key", "é", "é"),
        (int | str, "key", "42", "42"),
        (UUID, "key", ID, str(ID).upper()),
        (Tier, "key", Tier.GOLD, Tier.GOLD),
        (Tier, "key", Tier.GOLD, "7"),
        (datetime, "key", NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo"))),
        (Decimal, "key", Decimal("1.50"), "1.5"),
        (Order, "key.customer", Order(42), "42"),
        (int, ("key", Meta("tenant")), 42, ("42", 9)),
        (int, Meta("tenant"), 42, "9"),
    ],
)
def test_a_key_reaches_the_gate_of_the_jobs(local, has_code, hint, per, value, key):
    def keyed(key: hint, n: int = 0) -> None: ...

    task = local.task(keyed, limits=[Concurrency(1, per=per, name="api")])
    start(task)
    (local if has_code else App(local.store)).limit("api").set(2, key=key)
    fill(task.using(meta={"tenant": "9"}), [value] * 3)
    assert set(start(task)) == {0, 1}


def test_mistakes_are_refused_and_write_nothing(local):
    def count(key: int, region: str) -> None: ...

    pair = Rate(1, per=("key", "region"), name="pair")
    limits = [Rate(5, per="key", name="llm"), pair, Ordered(name="turn"), Rate(1, name="two"), Rate(9, 60, name="two")]
    start(local.task(count, limits=limits))
    for app in local, App(local.store):
        for name, value, key, message in [
            ("lllm", 1, ..., "Did you mean 'llm'"),
            ("llm", 0, ..., "from 1 to"),
            ("llm", 1, "acme", "'acme' is no value of 'key' in count"),
            ("pair", 1, 5, "tuple of 2"),
            ("turn", 1, ..., "no value to set"),
            ("two", 1, ..., "Several limits"),
        ]:
            with pytest.raises(InvalidOption, match=message):
                app.limit(name).set(value, key=key)
        with pytest.raises(InvalidOption, match="has no per"):
            app.limit("turn").pause(key=1)
    assert not local.store.records(OVERRIDES) | local.store.records(GATE_PAUSES)


def test_a_shorter_pause_leaves_a_longer_one_which_is_deleted_when_it_ends(local):
    task = local.task(send, limits=[API])
    with isolate(local) as box:
        local.limit("api").pause(60, key="a")
        local.limit("api").pause(1, key="a")
        task.enqueue("a")
        box.advance(59)
        assert box.drain() == 0
        box.advance(1)
        assert box.drain() == 1
        assert not local.store.records(GATE_PAUSES)


def test_a_worker_that_runs_until_empty_does_not_wait_for_a_pause_with_no_end(local):
    jobs = fill(local.task(send, limits=[API]), "aab")
    local.limit("api").pause(key="a")
    local.worker().run(until_empty=True)
    assert [job.info().state for job in jobs] == ["ready", "ready", "completed"]


def test_a_new_period_keeps_the_rate_of_each_override_and_the_pauses(local, caplog):
    def deploy(*limits):
        app = App(local.store)
        app.task(send, limits=limits)
        app.worker().run_once()
        return app

    def shown():
        return {each.key: (each.override, each.paused, bool(each.problem)) for each in App(local.store).limits()}

    llm = deploy(Rate(60, 60, per="key", name="llm")).limit("llm")
    llm.set(650, key="a")
    llm.set(120, key="b")
    llm.pause(key="c")
    llm = deploy(Rate(1, 1, per="key", name="llm")).limit("llm")
    assert shown() == {'"a"': (10, False, False), '"b"': (2, False, False), '"c"': (None, True, False)}
    assert "overrides were scaled" in caplog.text
    llm.reset(key="b")
    llm.resume(key="c")
    deploy(Rate(60, 60, per="key", name="llm"))
    assert shown() == {'"a"': (650, False, False)}
    gone = deploy()
    assert all(each.problem for each in gone.limits()) and gone.limits()
    gone.limit("llm").reset(all_keys=True)
    assert shown() == {}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_pauses_its_key_before_the_next_job_of_that_key_can_start(app, is_async):
    ran = []

    def call(key: str, n: int) -> None:
        ran.append(n)
        if key == "a":
            raise Retry(60, spend=False, pause="api")

    async def acall(key: str, n: int) -> None:
        call(key, n)

    jobs = fill(app.task(acall if is_async else call, limits=[API]), "aaabb")
    with app.worker():
        until(lambda: jobs[0].info().state == "retrying" and jobs[4].info().state == "completed")
    assert sorted(ran) == [0, 3, 4]
    assert list(paused(app)) == ['"a"']
    assert (jobs[0].info().attempt, list(jobs[0].info().errors)) == (0, [])


@pytest.mark.parametrize(
    ("error", "state", "seconds"),
    [
        (Retry(pause="api"), "retrying", None),
        (ExceptionGroup("", [Retry(5, pause="api"), Retry(30, pause="api"), Retry(90)]), "retrying", 30),
        (ExceptionGroup("", [Retry(30, pause="api"), Fail()]), "failed", 30),
    ],
)
@pytest.mark.parametrize("limit", [API, Ordered(per="key", name="api", skip_failed=True)])
def test_a_fetched_job_pauses_its_key_whatever_becomes_of_it(local, limit, error, state, seconds):
    task = local.task(send, limits=[limit], backoff=Backoff.fixed(20))
    with isolate(local):
        job, _ = fill(task, "aa")
        start(task)[0].fail(error)
        assert job.info().state == state
        end = job.info().started_at + timedelta(seconds=seconds) if seconds else job.info().run_at
        assert paused(local) == {'"a"': end}
        assert not start(task)


def test_a_batch_pauses_the_key_of_each_job_that_got_the_retry(local):
    @local.batch(3, limits=[Rate(9, per="keys", name="api")])
    def many(keys: list[str]):
        return [None if key == "b" else Retry(30, pause="api") for key in keys]

    with isolate(local) as box:
        for key in "abc":
            many.enqueue(key)
        box.drain()
        assert set(paused(local)) == {'"a"', '"c"'}


def test_a_retry_pauses_a_limit_that_was_added_while_the_job_ran(local):
    task = local.task(send)
    task.enqueue("a")
    [job] = start(task).values()
    with closing(App(local.store)) as newer:
        start(newer.task(send, limits=[API]))
        job.fail(Retry(30, pause="api"))
        assert list(paused(local)) == ['"a"']


def test_a_retry_that_names_no_limit_of_its_job_says_so_and_is_still_retried(local):
    @local.task(limits=[API])
    def call(key: str) -> None:
        raise Retry(30, spend=False, pause="apy")

    with isolate(local) as box:
        job = call.enqueue("a")
        with pytest.raises(InvalidOption, match=r"paused nothing.*Did you mean 'api'"):
            box.drain()
        info = job.info()
        assert (info.state, info.attempt, info.errors[-1].type, paused(local)) == ("retrying", 0, "InvalidOption", {})


def test_each_held_job_says_why(app):
    task = app.task(send, limits=[Rate(1, 3600, per="key", name="api")])
    app.queue("default", limits=[Fair(per="key")])
    jobs = fill(task, "aaa")
    with app.worker() as worker:
        until(lambda: jobs[0].info().state == "completed")
        for job in jobs[1:]:
            until(lambda job=job: "the Rate limit named 'api' for key \"a\"" in job.info().blocked_by)
        worker.pause()
        assert task.enqueue("b").info().blocked_by == "its turn under the Fair limit of queue 'default' for key \"b\""


def test_a_missing_key_and_a_damaged_record_are_named(local):
    job = App(local.store).task(send).enqueue("a")
    local.task(send, limits=[API])
    with local.worker(queues=["other"]):
        [worker] = until(local.store.workers)
    # A worker that never claims, and so computes no key and mends no record.
    local.store.heartbeat(LeaseOwner("idle", 60 * SECOND, worker.about.replace('"other"', '"default"')))
    assert job.info().blocked_by.startswith("its key for the Concurrency limit named 'api'")
    local.store.apply(Change(puts=[Put(LIMITS, "task:send", "{")]))
    assert job.info().blocked_by.startswith("the limits of task 'send': the record is damaged")
    assert "damaged" in local.limits()[0].problem
