"""Declared limits hold for producers that lack them, while workers disagree, and after the store has lost them."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from support.waiting import until

from treadle import App, Concurrency, Every, Fair, Ordered, QueueFull, Rate, StoreUnavailable
from treadle.app import context_of
from treadle.enqueue import stored_rules
from treadle.model.constants import QUEUES, TASKS
from treadle.schedules.scheduled_call import CURSORS
from treadle.stores import LIMITS, Change, LeaseOwner, Put
from treadle.stores.types import DECLARED, SECOND
from treadle.tasks import declarations
from treadle.tasks.declarations import EDITION
from treadle.tasks.reversals import REVERSALS
from treadle.tasks.subscriptions import topic_scope
from treadle.worker import declarer

in_memory = pytest.mark.parametrize("backend", ["memory"], indirect=True)
on_each_engine = pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(declarer, "_INTERVAL", 0)


def send(tenant: str, n: int = 0) -> None: ...


def version(store, limits=(), name="send", **queue):
    """One version of an app's code."""
    app = App(store)
    app.task(send, name=name, limits=limits)
    if queue:
        app.queue("default", max_size=queue.get("max_size"), limits=queue.get("queue_limits", ()))
    return app


def worker(app):
    return app.worker(poll=0.02)


def sizes(store, owner="task:send"):
    return sorted(rule["max"] for rule in json.loads(store.lookup([(LIMITS, owner)])[0] or "[]"))


def stored(store, scope, name):
    return json.loads(store.lookup([(scope, name)])[0])


def drain(app):
    rounds = []
    while jobs := app.tasks["send"].fetch(50):
        rounds.append([job.args["n"] for job in jobs])
        for job in jobs:
            job.complete()
    return rounds


@on_each_engine
def test_a_producer_that_lacks_the_queue_gets_its_rules(store):
    limits = [Concurrency(1, per="tenant"), Ordered(per="tenant"), Fair(per="tenant")]
    knowing = version(store, max_size=3, queue_limits=limits)
    knowing.tasks["send"].fetch()
    task = version(store).tasks["send"]
    ids = [knowing.tasks["send"].enqueue("a").id, task.enqueue("a").id, asyncio.run(task.aenqueue("a")).id]
    assert len({(frozenset(job.keys), job.ordered_gates) for job in store.get(ids).values()}) == 1
    with pytest.raises(QueueFull):
        task.enqueue("b")


def test_a_producer_reads_the_rules_inside_its_transaction(tmp_path):
    with closing(App(f"sqlite:///{tmp_path}/db").store) as store, closing(sqlite3.connect(tmp_path / "db")) as tx:
        version(store, max_size=1).tasks["send"].fetch()
        task = version(store).tasks["send"].using(tx=tx)
        tx.execute("BEGIN IMMEDIATE")
        task.enqueue("a")
        with pytest.raises(QueueFull):
            task.enqueue("a")


@in_memory
def test_a_producer_reads_the_rules_again_when_they_are_stale(store, monkeypatch):
    monkeypatch.setattr(stored_rules, "FRESH_SECONDS", 3600)
    producer = version(store)
    producer.tasks["send"].enqueue("a")
    version(store, max_size=1).tasks["send"].fetch()
    producer.tasks["send"].enqueue("a")
    monkeypatch.setattr(stored_rules, "FRESH_SECONDS", 0)
    other = version(store, max_size=3).tasks["send"]
    with pytest.raises(QueueFull):
        other.enqueue("a")
    version(store, max_size=9).tasks["send"].fetch()
    other.enqueue("a")


@in_memory
def test_an_outage_costs_an_enqueue_one_call(store):
    task, calls = version(store).tasks["send"], []

    def down():
        calls.append(1)
        raise StoreUnavailable("down")

    store.clock = down
    with pytest.raises(StoreUnavailable):
        task.enqueue("a")
    assert len(calls) == 1


@on_each_engine
@pytest.mark.parametrize("where", ["limits", "queue_limits"])
def test_a_new_order_governs_queued_jobs(store, clock, where):
    old = version(store).tasks["send"]
    old.enqueue("a", 0)
    [running] = old.fetch(lease=3600)
    old.using(delay=5).enqueue("a", 1)
    old.using(priority=-1).enqueue("a", 2)
    old.enqueue("b", 3)
    new = version(store, **{where: [Ordered(per="tenant")]})
    assert drain(new) == [[3]]
    running.complete()
    assert drain(new) == []
    clock.advance(5)
    assert drain(new) == [[1], [2]]


@on_each_engine
def test_the_stricter_of_two_live_workers_governs_until_it_leaves(store):
    strict = version(store, [Concurrency(1), Rate(7)], max_size=10, queue_limits=[Concurrency(2)])
    loose = version(store, [Concurrency(5)])

    def governing():
        by_name = sorted(limit["max"] for limit in stored(store, TASKS, "send")["limits"])
        return sizes(store), by_name, sizes(store, "queue:default"), stored(store, QUEUES, "default")["max_size"]

    loose_worker = worker(loose)
    with worker(strict):
        loose_worker.__enter__()
        assert governing() == ([1, 7], [1, 7], [2], 10)
        loose.tasks["send"].fetch()
        assert governing() == ([1, 7], [1, 7], [2], 10)
    try:
        until(lambda: governing() == ([5], [5], [], None), 5)
    finally:
        loose_worker.stop()
    assert all(len(json.loads(text)["reversed_at"]) <= 1 for text in store.records(REVERSALS).values())


@in_memory
def test_a_named_limit_is_as_strict_as_any_tasks_worker_has_it(store):
    with worker(version(store, [Concurrency(5, name="api")])):
        with worker(version(store, [Concurrency(1, name="api")], name="other")):
            until(lambda: sizes(store) == [1], 5)
        until(lambda: sizes(store) == [5], 5)


def list_as_worker(store, app):
    """Does what a worker does at its start, and no more, as if it were then killed."""
    declared = context_of(app).declarations(app.tasks)
    store.heartbeat(LeaseOwner("killed", 10 * SECOND, json.dumps({"limits": declared.record_name})))
    declarations.write_declarations(store, declared, as_worker=True)


@in_memory
def test_a_killed_workers_limit_lasts_for_its_lease(store, clock):
    list_as_worker(store, version(store, [Concurrency(1)]))
    with worker(version(store, [Concurrency(5)])):
        assert sizes(store) == [1]
        clock.advance(11)
        until(lambda: sizes(store) == [5], 5)


@in_memory
def test_a_declaration_that_another_overtakes_is_decided_again(store, monkeypatch):
    note_changes = declarations.note_changes

    def overtaken(*args):
        monkeypatch.setattr(declarations, "note_changes", note_changes)
        list_as_worker(store, version(store, [Concurrency(1)]))
        return note_changes(*args)

    monkeypatch.setattr(declarations, "note_changes", overtaken)
    version(store, [Concurrency(5)]).tasks["send"].fetch()
    assert sizes(store) == [1]


@on_each_engine
def test_a_worker_logs_a_damaged_record_and_writes_it_again(store, caplog):
    app = version(store, [Concurrency(2)])
    with worker(app):
        store.apply(Change(puts=[Put(LIMITS, "task:send", "[{"), Put(LIMITS, "queue:other", "7")]))
        app.tasks["send"].enqueue("a").result(5)
        assert sizes(store) == [2]
        until(lambda: "The limit record 'queue:other' is damaged" in caplog.text, 5)
    until(lambda: "The limit record 'task:send' was damaged" in caplog.text, 5)


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_worker_declares_again_when_the_store_loses_its_data(backend, store, caplog):
    app = version(store, [Rate(1, 3600)])
    task, producer = app.tasks["send"], App(store)
    app.topic("news", str).subscribe(task)
    app.task(lambda: None, name="tick", schedule=Every(3600))

    def names():
        scopes = TASKS, LIMITS, DECLARED, CURSORS, topic_scope("news")
        return {(scope, name) for scope in scopes for name in store.records(scope)}

    with worker(app):
        until(lambda: store.records(CURSORS), 5)
        before = names()
        store.client.delete(*store.client.keys(f"{{{backend.namespace}}}:*"))
        first, *others = [task.enqueue("a", n) for n in range(5)]
        first.result(5)
        assert {job.info().state for job in others} == {"ready"}
        producer.enqueue("send", {"tenant": "a"})
        until(lambda: names() >= before, 5)
    until(lambda: "has lost this worker's declarations" in caplog.text, 5)


@in_memory
def test_a_worker_notices_a_loss_though_another_process_declared_its_tasks_first(store):
    app = version(store)
    app.topic("news", str).subscribe(app.tasks["send"])
    with worker(app):
        store.apply(Change(puts=[Put(topic_scope("news"), "send", None), Put(DECLARED, EDITION, "after loss")]))
        until(lambda: store.records(topic_scope("news")), 5)


@in_memory
def test_a_damaged_record_does_not_stop_other_jobs_from_getting_keys(store):
    version(store).tasks["send"].using(queue="held").enqueue("a", 0)
    version(store).tasks["send"].enqueue("a", 1)
    store.apply(Change(puts=[Put(LIMITS, "queue:held", '[{"name": "x"}]')]))
    assert drain(version(store, [Concurrency(1, per="tenant")])) == [[1]]
