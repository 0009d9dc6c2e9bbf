"""Treadle's threads beside the user's, and event loops that outlast a run."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from treadle import current_job
from treadle.model.call_threads import MOST_SHARED_THREADS
from treadle.testing import isolate

MANY = MOST_SHARED_THREADS + 8


def test_async_calls_do_not_wait_for_the_loops_default_executor(local):
    topic, release = local.topic("news", int), threading.Event()

    @topic.subscribe
    async def work(number: int) -> int:
        return await current_job().astep("same", lambda: number)

    async def use():
        async with local.worker():
            jobs = [*await topic.apublish(1), await local.aenqueue("work", {"number": 2})]
            return [await job.aresult() for job in jobs], len([each async for each in local.jobs])

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            return await asyncio.wait_for(use(), 5)
        finally:
            release.set()

    assert asyncio.run(main()) == ([1, 2], 2)


def test_long_waits_hold_up_no_other_call(local):
    release = threading.Event()
    job = local.task(lambda: release.wait(8), name="held").enqueue()

    async def main():
        async with local.worker() as worker:
            waits = asyncio.gather(*(worker.adrain() for _ in range(MANY)))
            await asyncio.sleep(0)
            try:
                assert (await asyncio.wait_for(job.ainfo(), 5)).state != "completed"
            finally:
                release.set()
                await waits

    asyncio.run(main())


def test_listeners_in_every_shared_thread_can_make_async_calls(local):
    task, heard = local.task(lambda: None, name="idle"), []
    together = threading.Barrier(MOST_SHARED_THREADS)

    @local.on("cancelled")
    async def listen(info):
        together.wait(5)
        heard.append((await asyncio.wait_for(local.job(info.id).ainfo(), 3)).state)

    async def main():
        await asyncio.gather(*(task.enqueue().acancel() for _ in range(MOST_SHARED_THREADS)))

    asyncio.run(main())
    assert heard == ["cancelled"] * MOST_SHARED_THREADS


def test_each_slot_can_be_in_to_thread_at_once(local):
    together = threading.Barrier(MANY)

    @local.task(attempts=1)
    async def meet() -> None:
        await asyncio.to_thread(together.wait, 5)

    local.enqueue_many([meet.prepare() for _ in range(MANY)])
    local.worker(concurrency=MANY).run(until_empty=True)
    assert meet.jobs.filter(state="completed").count() == MANY


def test_runs_that_follow_one_another_share_a_loop_and_those_that_overlap_do_not(local):
    loops = []

    @local.task
    async def note() -> None:
        loops.append(asyncio.get_running_loop())

    for _ in range(2):
        note.enqueue()
        local.worker().run(until_empty=True)
    with local.worker(queues=["default"]), local.worker(queues=["other"]):
        note.enqueue().result(5)
        note.using(queue="other").enqueue().result(5)
    assert [loop is loops[0] for loop in loops] == [True, True, True, False]


def test_drains_share_a_loop_and_a_sandbox_ends_the_tasks_left_on_it(local):
    left = []

    @local.task
    async def spawn() -> None:
        left.append(asyncio.create_task(asyncio.sleep(60)))

    for _ in range(2):
        with isolate(local) as sandbox:
            spawn.enqueue()
            sandbox.drain()
            assert not left[-1].done()
        assert left[-1].cancelled()
    assert left[0].get_loop() is left[1].get_loop()


FORKS_AND_EXITS = """
import asyncio, os, signal, warnings
from treadle import App
from treadle.testing import isolate

warnings.filterwarnings("ignore", ".*multi-threaded")
left = []

async def linger():
    try:
        await asyncio.sleep(60)
    finally:
        print("cleaned up")

async def spawn() -> int:
    left.append(asyncio.create_task(linger()))
    return 1

def use():
    signal.alarm(8)
    app = App("memory://")
    job = app.task(spawn).enqueue()
    app.worker().run(until_empty=True)
    print(asyncio.run(job.ainfo()).result, flush=True)
    with isolate(app) as sandbox:
        sandbox.drain()
    app.close()

use()
if os.fork() == 0:
    use()
else:
    os.wait()
"""


def test_loops_and_threads_work_after_a_fork_and_end_quietly():
    done = subprocess.run(
        [sys.executable, "-Wdefault", "-c", FORKS_AND_EXITS], capture_output=True, text=True, check=True
    )
    assert (done.stdout.splitlines(), done.stderr) == (["1", "1", "cleaned up", "cleaned up"], "")
