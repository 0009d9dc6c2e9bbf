"""A transaction that has a running job locked holds up that job, and nothing else in its worker."""

from contextlib import ExitStack, closing
from queue import SimpleQueue
from threading import Event, Timer

import psycopg
import pytest
from support.waiting import until

from treadle import Backoff, Unique, current_job
from treadle.stores.types import Change, ClaimRequest, LeaseOwner, Put, job_scope

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)

PATIENCE = 8  # less than a call waits for a lock


@pytest.fixture
def tx(backend):
    with closing(psycopg.connect(backend.url)) as connection:
        yield connection


@pytest.fixture
def ping(app):
    return app.task(lambda: "pong", name="ping")


@pytest.fixture
def leak(app, tx):
    """A task whose first attempt leaves its transaction open."""

    @app.task(backoff=Backoff.fixed(0), dedupe=Unique(until="finished"))
    def leak() -> str:
        if current_job().attempt == 1:
            current_job().complete("in the transaction", tx=tx)
        return "retried"

    return leak


@pytest.fixture
def start(app):
    """Starts a worker with one slot. It must report no error."""
    errors = []
    app.on("error", errors.append)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(app.worker(**{"concurrency": 1, "poll": 0.05, **options}))
    assert errors == []


@pytest.mark.parametrize(("end", "result"), [("commit", "in the transaction"), ("rollback", "retried")])
def test_the_job_ends_as_its_transaction_does_and_others_run_meanwhile(app, tx, leak, ping, start, end, result):
    completed = []
    app.on("completed", lambda info: completed.append(info.id))
    job, other = leak.enqueue(), ping.enqueue()
    start()
    assert (other.result(PATIENCE), job.info().state) == ("pong", "running")
    getattr(tx, end)()
    assert job.result(PATIENCE) == result
    until(lambda: completed == [other.id, job.id])


def test_maintenance_goes_on_past_a_dependant_of_the_job(app, tx, leak, ping, start):
    job = leak.enqueue()
    start()
    first = ping.enqueue()
    first.result(PATIENCE)
    dependant, unrelated = ping.using(after=[job]).enqueue(), ping.using(after=[first]).enqueue()
    assert (unrelated.result(PATIENCE), dependant.info().state) == ("pong", "waiting")
    tx.commit()
    assert dependant.result(PATIENCE) == "pong"


def test_maintenance_goes_on_past_the_cancelled_job_that_gathered_it(backend, app, tx, leak, ping, start):
    parent = app.task(lambda: current_job().gather("all", [leak.prepare()]), name="parent").enqueue()
    start()
    until(lambda: tx.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS)
    first = ping.enqueue()
    first.result(PATIENCE)
    with app.store.client.connection() as connection:
        connection.execute(f"SELECT {backend.namespace}.cancel(%s)", [parent.id])
    assert ping.using(after=[first]).enqueue().result(PATIENCE) == "pong"
    tx.commit()
    until(lambda: not app.store.stats().needs_followup)


def test_its_dedupe_key_absorbs_until_the_commit_and_is_then_freed_and_pruned(backend, app, tx, leak):
    job = leak.enqueue()
    [running] = leak.fetch()
    running.complete("done", tx=tx)
    assert leak.enqueue().id == job.id  # as a schedule's tick would, on the maintenance thread
    tx.commit()
    app.store.sweep(1)
    assert tx.execute(f"SELECT key FROM {backend.namespace}.dedupe_keys").fetchall() == []
    tx.commit()

    second = leak.enqueue()
    leak.fetch()[0].complete("done", tx=tx)
    tx.commit()
    third = leak.enqueue()
    app.store.sweep(1)
    assert (len({job.id, second.id, third.id}), leak.enqueue().id) == (3, third.id)


def test_a_worker_stops_without_waiting_for_the_transaction(app, tx, leak, ping, start):
    job, other = leak.enqueue(), ping.enqueue()
    worker = start(grace=3600)
    other.result(PATIENCE)
    worker.stop()
    assert (app.workers(), job.info().state) == ([], "running")
    tx.rollback()
    start()
    assert job.result(PATIENCE) == "retried"


def test_a_result_waits_for_a_lock_and_is_not_lost_when_the_worker_stops(backend, app, tx, ping, start):
    started, locked = SimpleQueue(), Event()
    job = app.task(lambda: started.put(None) or locked.wait(PATIENCE), name="slow").enqueue()
    worker = start(grace=3600)
    started.get(timeout=PATIENCE)
    tx.execute(f"SELECT FROM {backend.namespace}.running FOR UPDATE")
    locked.set()
    assert ping.enqueue().result(PATIENCE) == "pong"
    Timer(1.5, tx.rollback).start()
    worker.stop()
    assert (job.info().result, job.info().attempt) == (True, 1)


def test_a_shared_write_of_steps_does_not_wait_for_a_locked_job(backend, app, tx, ping):
    ping.enqueue()
    [claim] = app.store.exchange(LeaseOwner("owner", 60_000_000), 1, [], [ClaimRequest(["ping"], None, 1)]).claims
    change = Change(puts=[Put(job_scope(claim.id), "name", "value")], held={claim.id: claim.token})
    tx.execute(f"SELECT FROM {backend.namespace}.running FOR UPDATE")
    assert app.store.apply(change) is None
    tx.rollback()
    assert app.store.apply(change) == []
