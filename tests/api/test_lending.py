"""A handler that waits for another job lends its slot."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import until

from treadle import Concurrency, JobFailed, Ordered

from .handlers import PATIENCE, add


@pytest.mark.parametrize("wait", ["result", "watch", "aresult", "awatch", "agather"])
def test_every_wait_lends_the_only_slot(local, wait):
    child = local.task(add)

    @local.task(attempts=1)
    def blocking() -> int:
        job = child.enqueue(1)
        return job.result() if wait == "result" else [*job.watch()][-1].result

    @local.task(attempts=1)
    async def on_loop() -> int:
        job = await child.aenqueue(1)
        if wait == "agather":
            return min(await asyncio.gather(job.aresult(), *(child.enqueue(n).aresult() for n in (2, 3))))
        return await job.aresult() if wait == "aresult" else [info async for info in job.watch()][-1].result

    parents = [(on_loop if wait.startswith("a") else blocking).enqueue() for _ in range(3)]
    with local.worker(concurrency=1, grace=0):
        assert [job.result(PATIENCE) for job in parents] == [add(1)] * 3


def test_a_handler_goes_on_only_with_a_slot_and_gets_the_next_one(local):
    order, release = [], threading.Event()
    elsewhere = local.task(add, queue="elsewhere")

    @local.task
    def waiter() -> None:
        awaited.result()
        order.append("waiter")

    @local.task
    def holder(name: str) -> None:
        release.wait(PATIENCE)
        order.append(name)

    awaited = elsewhere.enqueue(1)
    jobs = [waiter.enqueue(), holder.enqueue("first"), holder.enqueue("second")]
    with local.worker(queues=["default"], concurrency=1):
        until(lambda: jobs[1].info().state == "running")
        elsewhere.fetch(1)[0].complete(1)
        with pytest.raises(TimeoutError):
            jobs[0].result(0.4)
        release.set()
        jobs[2].result(PATIENCE)
    assert order == ["first", "waiter", "second"]


def test_a_result_that_is_there_keeps_the_slot(local):
    done = local.task(add).enqueue(1)

    @local.task
    def reader() -> int:
        done.result()
        return local.stats().counts["running"]

    jobs = [reader.enqueue(), reader.enqueue()]
    local.worker(concurrency=1).drain(PATIENCE)
    assert [job.result(0) for job in jobs] == [1, 1]


def test_a_timeout_ends_a_wait_though_no_slot_is_free(local):
    release = threading.Event()

    @local.task
    def child() -> None:
        release.wait(PATIENCE)

    @local.task(timeout=0.3, attempts=1)
    async def parent() -> None:
        await child.enqueue().aresult()

    with local.worker(concurrency=1):
        with pytest.raises(JobFailed, match="timeout"):
            parent.enqueue().result(PATIENCE)
        release.set()


@pytest.mark.parametrize("queue", ["default", "elsewhere"])
def test_past_the_cap_only_a_wait_that_needs_this_worker_raises(local, queue):
    child = local.task(add, queue=queue)

    @local.task(attempts=1)
    async def parent() -> int:
        return await awaited.aresult()

    parents = local.enqueue_many(parent.prepare() for _ in range(102))
    awaited = child.enqueue(1)
    with local.worker(queues=["default"], concurrency=1):
        if queue == "elsewhere":
            until(lambda: local.stats().counts["running"] == 101)
            with pytest.raises(TimeoutError):
                parents[100].result(0.3)
            assert parents[101].info().state == "ready"
            child.fetch(1)[0].complete(1)
        until(lambda: all(job.info().state in ("completed", "failed") for job in parents))
    refused = [error.message for job in parents for error in job.info().errors]
    assert ["gather" in message for message in refused] == [True] * (2 if queue == "default" else 0)


def test_a_wait_in_a_thread_that_the_handler_started_lends_its_slot(local):
    child = local.task(add)

    @local.task(attempts=1)
    def parent() -> list[int]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda n: child.enqueue(n).result(3), range(3)))

    with local.worker(concurrency=1):
        assert parent.enqueue().result(PATIENCE) == [add(n) for n in range(3)]


@pytest.mark.parametrize("wait", ["result", "watch"])
def test_a_blocking_wait_ends_when_its_handler_is_asked_to_stop(local, wait):
    awaited = local.task(add).using(delay=3600).enqueue(1)

    @local.task(timeout=0.1, attempts=1)
    def parent() -> None:
        awaited.result() if wait == "result" else [*awaited.watch()]

    with local.worker(grace=0), pytest.raises(JobFailed, match="timeout"):
        parent.enqueue().result(3)


@pytest.mark.parametrize("limit", [Concurrency(1), Concurrency(1, per="key"), Ordered(per="key")])
def test_a_wait_for_a_job_under_the_handlers_own_limit_raises_unless_it_has_a_timeout(local, limit, caplog):
    @local.task(limits=limit, attempts=1)
    def nested(key: str, is_parent: bool, timeout: int | None = None) -> None:
        if is_parent:
            nested.enqueue(key, False).result(timeout)

    said = f"both are under the {type(limit).__name__} limit"
    job = nested.enqueue("acme", True, PATIENCE)
    with local.worker(grace=0):
        until(lambda: said in caplog.text)
        job.cancel()
        with pytest.raises(JobFailed, match=said):
            nested.enqueue("acme", True).result(PATIENCE)
    assert caplog.text.count(f"Job {job.id} waits for") == 1


def test_a_wait_that_outlives_its_handler_and_worker_needs_no_slot(local):
    child, results = local.task(add, queue="elsewhere"), []
    awaited = child.enqueue(1)

    @local.task
    def parent() -> None:
        threading.Thread(target=lambda: results.append(awaited.result()), daemon=True).start()
        other.enqueue(1).result()  # the thread's own wait has begun by the time that this one ends

    other = local.task(add, name="other")
    with local.worker(queues=["default"], concurrency=1):
        parent.enqueue().result(PATIENCE)
    child.fetch(1)[0].complete(1)
    until(lambda: results == [1])
