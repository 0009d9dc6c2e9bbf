"""A store's change inside a user's transaction."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from treadle.enqueue.transactions.drivers import TransactionAdapter, adapt
from treadle.stores.types import Change, Patch, Put
from treadle.testing.conformance.driver import Driver, new
from treadle.testing.conformance.subscription import PATIENCE, quiet_subscription
from treadle.testing.store import KitStore
from treadle.testing.watches import start_watch


def change_of(job):
    return Change([Patch(job.id, job.version, {"queue": "moved"})], [Put("scope", "name", "value")], [new("b")])


def written(jobs):
    return [jobs["a"].queue == "moved", jobs.store.lookup([("scope", "name")]) == ["value"], "b" in jobs]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_a_change_lands_and_wakes_at_the_commit(store, backend):
    store.migrate()
    jobs = Driver(store)
    jobs.add("a")
    job = jobs["a"]
    connection = psycopg.connect(backend.url) if backend.url.startswith("postgres") else store.client
    with closing(connection), quiet_subscription(store) as subscription:
        tx = adapt(connection)
        assert store.apply_in(tx, change_of(job)) == [("b", True)]
        connection.rollback()
        assert written(jobs) == [False] * 3

        stale = change_of(job)
        stale.puts.append(Put("scope", "other", "value", "expected"))
        assert store.apply_in(tx, stale) is None
        assert store.apply_in(tx, Change(puts=[Put("scope", "first", "value")])) == []
        assert not subscription.wait(0.02)
        connection.commit()
        assert (subscription.wait(PATIENCE), written(jobs)) == (True, [False] * 3)

        store.apply_in(tx, change_of(job))
        connection.commit()
        assert written(jobs) == [True] * 3


@pytest.mark.parametrize("commits", [True, False])
def test_the_kit_takes_a_change_back_at_a_rollback(commits):
    jobs = Driver(KitStore())
    jobs.add("a")
    with closing(sqlite3.connect(":memory:")) as connection:
        tx = TransactionAdapter("sqlite", lambda sql, params: start_watch(connection, adapt(connection)))
        change = change_of(jobs["a"])
        assert (jobs.store.apply_in(tx, change), jobs.store.apply_in(tx, change)) == ([("b", True)], None)
        connection.commit() if commits else connection.rollback()
        assert written(jobs) == [commits] * 3
