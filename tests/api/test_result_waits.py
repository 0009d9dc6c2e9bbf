"""How a job's end reaches those who wait for it."""

import asyncio
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.waiting import until

from treadle import App, JobCancelled, JobFailed, JobNotFound
from treadle.jobs import waiters
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner, Outcome
from treadle.stores.urls import open_store

OWNER = LeaseOwner("owner", 60 * SECOND)


@pytest.fixture
def work(app):
    @app.task(name="work")
    def work() -> int:
        return 7

    return work


@pytest.fixture
def asleep(monkeypatch):
    """Stops the reads of marked jobs, so that only a notification can end a wait. Gives the ids of those jobs."""
    ids, pause = set(), waiters._Waiters._pause

    def never_once_marked(self, waiter, now):
        if waiter.id not in self._marked:
            return pause(self, waiter, now)
        ids.add(waiter.id)
        return 1e9

    monkeypatch.setattr(waiters._Waiters, "_pause", never_once_marked)
    return ids


def settle(store, claims, state="completed"):
    store.exchange(OWNER, 2, [Outcome(each.id, each.token, state, "7") for each in claims], [])


def claim(store, limit=1):
    return store.exchange(OWNER, 1, [], [ClaimRequest(["work"], None, limit)]).claims


def own_threads():
    return {each for each in threading.enumerate() if each.name in ("treadle-waiters", "treadle-ends")}


WAITS = {
    "result": lambda job: job.result(20),
    "aresult": lambda job: asyncio.run(job.aresult(20)),
    "watch": lambda job: list(job.watch())[-1].result,
}


@pytest.mark.also_on("memory", "pglite")
def test_each_kind_of_wait_is_notified(app, work, asleep):
    jobs = [work.enqueue() for _ in WAITS]
    claims = claim(app.store, len(jobs))
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(wait, job) for wait, job in zip(WAITS.values(), jobs, strict=True)]
        until(lambda: len(asleep) == len(jobs))
        settle(app.store, claims)
        assert [each.result(10) for each in waits] == [7, 7, 7]


def test_each_kind_of_end_is_notified_from_another_connection(shared_backend, app, work, asleep):
    failed, cancelled, removed = jobs = [work.enqueue() for _ in range(3)]
    claims = claim(app.store)
    with ThreadPoolExecutor() as pool, closing(open_store(shared_backend.url, shared_backend.namespace)) as other:
        waits = {job: pool.submit(job.result, 20) for job in jobs}
        until(lambda: len(asleep) == len(jobs))
        settle(other, claims, "failed")
        assert isinstance(waits[failed].exception(10), JobFailed)
        App(other).job(cancelled.id).cancel()
        assert isinstance(waits[cancelled].exception(10), JobCancelled)
        App(other).job(removed.id).remove()
        assert isinstance(waits[removed].exception(10), JobNotFound)


@pytest.mark.one_backend
@pytest.mark.parametrize("wait", [lambda job: job.result(0.05), lambda job: asyncio.run(job.aresult(0.05))])
def test_a_job_that_ended_unnoticed_before_the_timeout_gives_its_result(app, work, monkeypatch, wait):
    job = work.enqueue()
    claims = claim(app.store)
    monkeypatch.setattr("treadle.jobs.waiting.add_waiter", lambda store, waiter: settle(store, claims))
    assert wait(job) == 7


def test_a_mark_changes_no_job_and_wakes_no_worker(app, work):
    job, store = work.enqueue(), app.store
    before = store.get([job.id])
    with closing(store.listen()) as workers, closing(store.listen_for_ends()) as ends:
        until(lambda: not workers.wait(0.05))
        until(lambda: ends.wait(0.01) is None or ends.is_connected())
        ends.mark([job.id], 60)
        assert not workers.wait(0.05)
        assert store.get([job.id]) == before


def test_only_marked_jobs_are_notified(app, work):
    marked, _ = work.enqueue(), work.enqueue()
    with closing(app.store.listen_for_ends()) as ends:
        until(lambda: ends.wait(0.01) is None or ends.is_connected())
        ends.mark([marked.id], 60)
        settle(app.store, claim(app.store, 2))
        assert list(until(lambda: ends.wait(0.1))) == [marked.id]


def test_waiters_share_one_subscription_and_their_reads(app, work, asleep, monkeypatch):
    store, subscriptions, reads = app.store, [], []
    listen, get = store.listen_for_ends, store.get
    monkeypatch.setattr(store, "listen_for_ends", lambda: subscriptions.append(1) or listen())
    monkeypatch.setattr(store, "get", lambda ids, payloads=True: reads.append(payloads) or get(ids, payloads=payloads))
    jobs = [work.enqueue() for _ in range(100)]
    claims, others = claim(store, 100), own_threads()

    async def wait_for_all():
        results = asyncio.gather(*[job.aresult(20) for job in jobs])
        await asyncio.to_thread(until, lambda: len(asleep) == len(jobs))
        reads.clear()
        settle(store, claims)
        return await results

    assert asyncio.run(wait_for_all()) == [7] * 100
    assert len(subscriptions) == 1
    assert reads.count(False) < 20
    app.close()
    until(lambda: own_threads() <= others)


@pytest.mark.one_backend
def test_a_lost_notification_only_delays_the_result(app, work, monkeypatch):
    marked = threading.Event()
    with closing(app.store.listen_for_ends()) as ends:
        monkeypatch.setattr(type(ends), "mark", lambda *_: marked.set())
    monkeypatch.setattr(waiters, "_LINGER_SECONDS", 0.01)
    job, others = work.enqueue(), own_threads()
    claims = claim(app.store)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(job.result, 20)
        assert marked.wait(10)
        settle(app.store, claims)
        assert waiting.result(10) == 7
    until(lambda: own_threads() <= others)


def test_a_forked_child_waits_apart_from_its_parent(shared_backend, app, work, asleep):
    ours, theirs = work.enqueue(), work.enqueue()
    claims = claim(app.store)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ours.result, 20)
        until(lambda: asleep)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                threading.Thread(target=lambda: until(lambda: theirs.id in asleep) and theirs.cancel()).start()
                theirs.result(20)
            except JobCancelled:
                app.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        settle(app.store, claims)
        assert waiting.result(10) == 7
