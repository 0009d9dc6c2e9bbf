"""A handler that waits for another job lends its slot."""

import asyncio
import threading

import pytest
from support.waiting import until

from treadle import JobFailed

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
