import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import until

from treadle import Backoff, InvalidOption, TreadleError, UnknownTask, current_job
from treadle.testing import isolate
from treadle.worker.kept_loops import take_loop

from .handlers import PATIENCE, add, drain, explode, linger, linger_later, state

pytestmark = pytest.mark.also_on("memory", "pglite")  # on each, all threads share one session


def test_run_once_takes_one_round(app):
    declared = app.task(add)
    app.enqueue_many(declared.prepare(n) for n in range(5))
    worker = app.worker(concurrency=3)
    assert [worker.run_once() for _ in range(3)] == [3, 2, 0]
    assert app.stats().counts["completed"] == 5


def test_until_empty_waits_for_retries_and_children_and_not_for_the_future(app):
    declared = app.task(add)

    @app.task(backoff=Backoff.fixed(0.1))
    def parent() -> str:
        assert current_job().attempt == 2
        return declared.enqueue(1).id

    job, later = parent.enqueue(), declared.using(delay=600).enqueue(1)
    drain(app)
    assert (app.job(job.result(0)).result(0), state(later)) == (1, "scheduled")


def test_an_idle_worker_is_woken_without_polling(app):
    declared = app.task(add)
    with app.worker(poll=600):
        assert [declared.using(delay=delay).enqueue(1).result(PATIENCE) for delay in (0, 0, 0.1)] == [1, 1, 1]


def test_max_time_ends_a_run(local):
    job = local.task(linger_later).enqueue()
    local.worker(grace=0).run(max_time=0.1)
    assert (state(job), local.workers()) == ("ready", [])


def test_it_fills_its_slots_and_claims_no_more(app):
    together = threading.Barrier(5)
    meet = app.task(name="meet", attempts=1)(lambda: together.wait(PATIENCE))
    app.enqueue_many(meet.prepare() for _ in range(8))
    with app.worker(concurrency=4) as worker:
        for waiting in 4, 0:
            until(lambda: together.n_waiting == 4)
            assert (app.stats().counts["running"], app.stats().counts["ready"]) == (4, waiting)
            together.wait(PATIENCE)
            until(lambda: app.stats().total_completed == 8 - waiting)  # noqa: B023
        worker.drain(PATIENCE)


def test_it_takes_only_its_queues_and_tasks(app):
    mine, other = app.task(add), app.task(explode)
    jobs = [mine.using(queue="a").enqueue(1), mine.using(queue="b").enqueue(1), other.using(queue="a").enqueue()]
    drain(app, queues=["a"], tasks=["add"])
    assert [state(job) for job in jobs] == ["completed", "ready", "ready"]
    with pytest.raises(UnknownTask, match="Did you mean 'add'"):
        drain(app, tasks=["ad"])


def test_no_queue_starves_another(app):
    order = []
    note = app.task(name="note")(lambda: order.append(current_job().queue))
    app.enqueue_many(note.using(queue="busy", priority=-1).prepare() for _ in range(20))
    note.using(queue="quiet").enqueue()
    drain(app, concurrency=1)
    assert order.index("quiet") < 4


def test_a_paused_worker_claims_nothing_until_it_resumes(app):
    declared = app.task(add)
    with app.worker(poll=600) as worker:
        worker.pause()
        job = declared.enqueue(1)
        with pytest.raises(TimeoutError):
            worker.drain(0.2)
        assert state(job) == "ready"
        worker.resume()
        worker.drain(PATIENCE)
        assert state(job) == "completed"


def test_stopping_lets_running_jobs_finish_and_claims_no_more(app):
    @app.task
    def last() -> bool:
        worker.stop()
        return current_job().wait_for_stop(0.2)

    running, queued = last.enqueue(), last.enqueue()
    worker = app.worker(concurrency=1)
    worker.run()
    assert (running.result(0), state(queued)) == (False, "ready")


@pytest.mark.parametrize("fn", [linger, linger_later])
@pytest.mark.parametrize(("attempts", "ending"), [(2, ("ready", 0)), (1, ("failed", 1))])
def test_the_end_of_grace_hands_a_job_back_unless_it_may_start_only_once(app, fn, attempts, ending):
    started = threading.Event()

    @app.middleware
    def note(job):
        started.set()
        yield

    job = app.task(attempts=attempts)(fn).enqueue()
    with app.worker() as worker:
        assert started.wait(PATIENCE)
        worker.stop(grace=0.05)
        assert (state(job), job.info().attempt) == ending


def test_another_thread_stops_a_blocking_run(local):
    job = local.task(add).enqueue(1)
    worker = local.worker()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(worker.run, max_time=PATIENCE * 2)
        assert job.result(PATIENCE) == 1
        worker.stop()
        assert run.result(PATIENCE) is None


def test_many_workers_run_each_job_once(app):
    ran = []

    @app.task
    async def note(n: int) -> None:
        await asyncio.sleep(0)
        ran.append(n)

    with app.worker(), app.worker(), app.worker() as worker:
        app.enqueue_many(note.prepare(n) for n in range(500))
        worker.drain(PATIENCE)
    assert sorted(ran) == list(range(500))


def test_a_stopped_worker_leaves_no_thread_behind_but_the_kept_loop(local):
    take_loop().release()
    before = set(threading.enumerate())
    job = local.task(add).enqueue(1)
    with local.worker():
        assert job.result(PATIENCE) == 1
    local.close()
    until(lambda: set(threading.enumerate()) <= before)


def test_an_embedded_worker_says_that_it_leaves_isolated_jobs(local, caplog):
    heavy = local.task(add, name="heavy", isolated=True)
    with pytest.raises(InvalidOption, match="isolated task 'heavy'"):
        local.worker().run_once()
    light = local.task(add)
    with pytest.raises(InvalidOption, match="isolated task 'heavy'"):
        local.worker(tasks=["add", "heavy"]).run_once()
    local.worker().run(until_empty=True)
    assert "leaves the isolated task 'heavy'" in caplog.text

    left = heavy.enqueue(1)
    jobs = [left, light.using(after=left).enqueue(2), light.enqueue(3)]
    with pytest.raises(TreadleError, match="Jobs of the isolated task 'heavy' are left"):
        local.worker().run(until_empty=True, max_time=PATIENCE)
    with local.worker() as worker, pytest.raises(TreadleError, match="are left"):
        worker.drain(PATIENCE)
    assert [job.info().state for job in jobs] == ["ready", "waiting", "completed"]
    local.worker(queues=["other"]).run(until_empty=True)

    with isolate(local) as sandbox:
        job = heavy.enqueue(4)
        assert (sandbox.drain(), job.result(0)) == (1, 4)


def test_a_hung_handler_keeps_its_slot_and_is_logged(local, caplog):
    release = threading.Event()
    local.task(name="hang", timeout=0.05, attempts=1)(lambda: release.wait(PATIENCE)).enqueue()
    after = local.task(add).enqueue(1)
    with local.worker(concurrency=1):
        until(lambda: "keeps its slot" in caplog.text)
        assert after.info().state == "ready"
        release.set()
        after.result(PATIENCE)
