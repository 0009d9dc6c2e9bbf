"""How many calls of the store steps, gathers and chains take, and what their shortcuts must still keep."""

import asyncio
import threading
from collections import Counter
from itertools import pairwise

import pytest
from support.waiting import until

from treadle import App, Backoff, Concurrency, JobFailed, LeaseLost, current_job, testing
from treadle.app import context_of
from treadle.enqueue import stored_rules
from treadle.jobs.attempt import CURRENT
from treadle.jobs.maintenance import run_maintenance
from treadle.stores.types import Change, ClaimRequest, LeaseOwner, Outcome, Patch, Put, job_scope
from treadle.worker.dispatcher import Dispatcher
from treadle.workflows import gather_in_place

OWNER = LeaseOwner("owner", 60_000_000)


@pytest.fixture
def local():
    app = App("memory://")
    yield app
    app.close()


@pytest.fixture
def flow(app):
    return app.task(lambda: None, name="flow")


@pytest.fixture
def patient(monkeypatch):
    """Keeps a slow machine from ending a wait in place."""
    monkeypatch.setattr(gather_in_place, "LONGEST_WAIT", 30)
    monkeypatch.setattr(gather_in_place, "LONGEST_LOOP", 30)


def count_calls(monkeypatch, store, *, only_in_handlers=False):
    calls = Counter()

    def counted(name, method):
        def call(*args, **kwargs):
            if CURRENT.get() or not only_in_handlers:
                calls[name] += 1
            return method(*args, **kwargs)

        return call

    for name in "get", "apply", "records", "lookup":
        monkeypatch.setattr(store, name, counted(name, getattr(store, name)))
    return calls


def echo_task(app):
    @app.task(attempts=1)
    def echo(n: int) -> int:
        return n if n >= 0 else 1 // 0

    return echo


def test_a_step_is_one_write_and_a_first_claim_reads_no_steps(app, flow, monkeypatch):
    flow.enqueue()
    job = flow.fetch()[0]
    calls = count_calls(monkeypatch, context_of(app).store)
    for n in range(10):
        job.step(f"step {n}", int, n)
    assert calls == {"get": 1, "apply": 10}


def test_a_step_does_not_land_once_the_job_is_lost(app, flow):
    id = flow.enqueue().id
    job, store = flow.fetch()[0], context_of(app).store
    job.step("first", int, 1)
    assert store.apply(Change([Patch(id, store.get([id])[id].version, {"state": "ready"})])) is not None
    again = flow.fetch()[0]
    with pytest.raises(LeaseLost):
        job.step("second", int, 2)
    assert [again.step("first", int, 8), again.step("second", int, 9)] == [1, 9]


def test_steps_that_0_1_0_stored_are_read_after_a_hand_back(app, flow):
    id = flow.enqueue().id
    store = context_of(app).store
    [claim] = store.exchange(OWNER, 1, [], [ClaimRequest(["flow"], None, 1)]).claims
    store.apply(Change(puts=[Put(job_scope(id), "step:0:first", "step 1")]))
    store.exchange(OWNER, 2, [Outcome(id, claim.token, "ready", refund=True)], [])
    assert flow.fetch()[0].step("first", int, 2) == 1


@pytest.mark.parametrize("lost", [False, True])
def test_concurrent_steps_share_a_write_and_a_lost_job_fails_alone(app, flow, monkeypatch, lost):
    app.enqueue_many([flow.prepare() for _ in range(10)])
    jobs, store = flow.fetch(10), context_of(app).store
    for job in jobs:
        job.step("first", int)
    if lost:
        store.apply(
            Change([Patch(each.id, each.version, {"state": "ready"}) for each in store.get([jobs[9].id]).values()])
        )
    apply, sizes, reached, all_queued = store.apply, [], [], threading.Event()

    def held_up(change):
        all_queued.wait(30)
        sizes.append(len(change.puts))
        return apply(change)

    def reach():
        reached.append(1)
        if len(reached) == len(jobs):
            asyncio.get_running_loop().call_soon(all_queued.set)

    async def main():
        return await asyncio.gather(*(job.astep("second", reach) for job in jobs), return_exceptions=True)

    monkeypatch.setattr(store, "apply", held_up)
    assert [isinstance(each, LeaseLost) for each in asyncio.run(main())] == [False] * 9 + [lost]
    assert [len(app.job(job.id).info().steps) for job in jobs] == [2] * 9 + [2 - lost]
    assert lost or len(sizes) <= 2


def test_a_link_of_a_chain_takes_one_write(app, monkeypatch):
    echo, context = echo_task(app), context_of(app)
    last = echo.enqueue(echo.prepare(7).future_result)
    run_maintenance(context, lambda: True, prune=False)
    [claim] = context.store.exchange(OWNER, 1, [], [ClaimRequest([echo.name], None, 1)]).claims
    context.store.exchange(OWNER, 2, [Outcome(claim.id, claim.token, "completed", "7")], [])
    calls = count_calls(monkeypatch, context.store)
    run_maintenance(context, lambda: True, prune=False)
    assert calls == {"records": 2, "get": 1, "apply": 1}
    assert (last.info().state, last.info().args) == ("ready", {"n": 7})


@pytest.mark.parametrize("first_job", ["claimed meanwhile", "completed"])
def test_a_new_chain_is_linked_in_a_few_writes_though_its_first_job_moves_on(app, monkeypatch, first_job):
    echo, context = echo_task(app), context_of(app)
    store, call = context.store, echo.prepare(7)
    for _ in range(20):
        call = echo.prepare(call.future_result)
    last, apply, writes = app.enqueue_many([call])[0], store.apply, []

    def run_first_job():
        [claim] = store.exchange(OWNER, 1, [], [ClaimRequest([echo.name], None, 1)]).claims
        store.exchange(OWNER, 2, [Outcome(claim.id, claim.token, "completed", "7")], [])

    if first_job == "completed":
        run_first_job()

    def racing(change):
        writes.append(change)
        if first_job != "completed" and len(writes) == 1:
            run_first_job()
        return apply(change)

    with monkeypatch.context() as patched:
        patched.setattr(store, "apply", racing)
        run_maintenance(context, lambda: True, prune=False)
    assert len(writes) < 16
    assert not [job for job in store.sweep(100, recover=False, prune=False).needs_followup if job.state == "waiting"]
    app.worker().run(until_empty=True)
    assert last.result(0) == 7


def test_replaying_completed_gathers_reads_nothing_for_each(local, monkeypatch):
    echo, reads = echo_task(local), []

    @local.task
    def flow() -> list[int]:
        before, results = calls.total(), []
        for n in range(8):
            results += current_job().gather(f"child {n}", [echo.prepare(n)])
            if n == 6:
                reads.append(calls.total() - before)
        return results

    with testing.isolate(local) as sandbox:
        calls = count_calls(monkeypatch, context_of(local).store)
        job = flow.enqueue()
        sandbox.drain()
        assert (job.result(0), reads[-1]) == (list(range(8)), 1)


def looping_task(app, numbers, starts, *, is_async=False, **options):
    echo = echo_task(app)

    def flow() -> list[int]:
        starts.append(current_job().attempt)
        return [current_job().gather(f"child {n}", [echo.prepare(n)])[0] for n in numbers]

    async def aflow() -> list[int]:
        starts.append(current_job().attempt)
        return [(await current_job().agather(f"child {n}", [echo.prepare(n)]))[0] for n in numbers]

    return app.task(aflow if is_async else flow, **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_loop_of_quick_gathers_starts_twice_on_a_full_worker(app, patient, is_async):
    starts = []
    job = looping_task(app, range(5), starts, is_async=is_async).enqueue()
    app.worker(concurrency=1).run(until_empty=True)
    assert (job.result(0), starts) == (list(range(5)), [1, 1])
    assert [step.state for step in job.info().steps] == ["completed"] * 5


@pytest.fixture
def asked(monkeypatch):
    """A semaphore that is released for each request for notices, so that a child can end after its gatherer asked."""
    ask, asked = Dispatcher.ask_for_notices, threading.Semaphore(1)  # the first gather suspends, and does not ask

    def noting(*args):
        ask(*args)
        asked.release()

    monkeypatch.setattr(Dispatcher, "ask_for_notices", noting)
    monkeypatch.setattr(gather_in_place, "NOTICE_WAIT", 30)
    return asked


@pytest.mark.parametrize("is_async", [False, True])
def test_a_gather_whose_child_runs_in_the_same_worker_is_one_write_and_no_read(
    app, patient, asked, monkeypatch, is_async
):
    echo, seen = app.task(lambda n: asked.acquire(timeout=30) and n, name="echo"), []
    calls = count_calls(monkeypatch, context_of(app).store, only_in_handlers=True)

    def flow() -> None:
        for n in range(7):
            seen.append((current_job().gather(str(n), [echo.prepare(n)]), calls.copy()))

    async def aflow() -> None:
        for n in range(7):
            seen.append((await current_job().agather(str(n), [echo.prepare(n)]), calls.copy()))

    monkeypatch.setattr(stored_rules, "FRESH_SECONDS", 300)
    job = app.task(aflow if is_async else flow).enqueue()
    app.worker().run(until_empty=True)
    assert [result for result, _ in seen] == [[n] for n in range(7)]
    # A gather that races with a follow-up or with an exchange takes more calls.
    assert {"apply": 1} in [after - before for (_, before), (_, after) in pairwise(seen)]
    assert [(step.state, bool(step.finished_at)) for step in job.info().steps] == [("completed", True)] * 7


@pytest.mark.parametrize("ending", ["complete", "cancel"])
def test_a_notice_has_no_result_but_the_stored_one(app, patient, asked, ending):
    @app.task
    def child(n: int) -> str:
        asked.acquire(timeout=30)
        if n and ending == "complete":
            current_job().complete("stored")
        elif n:
            app.job(current_job().id).cancel()
        return "returned"

    @app.task
    def flow() -> list[str]:
        found = [current_job().gather(str(n), [child.prepare(n)], return_exceptions=True)[0] for n in range(2)]
        return [each if isinstance(each, str) else type(each).__name__ for each in found]

    job = flow.enqueue()
    app.worker().run(until_empty=True)
    assert job.result(0) == ["returned", "stored" if ending == "complete" else "JobCancelled"]


def test_a_gathered_call_that_a_dependant_stored_gets_no_notice(local, patient, asked):
    echo = echo_task(local)
    older = echo.prepare(7)
    echo.enqueue(older.future_result)

    @local.task
    def flow() -> list[int]:
        return current_job().gather("new", [echo.prepare(1)]) + current_job().gather("older", [older])

    job = flow.enqueue()
    asked.acquire()
    local.worker().run(until_empty=True)
    assert (job.result(0), asked.acquire(blocking=False)) == ([1, 7], False)


def test_a_child_that_another_depends_on_gets_no_notice(local, patient, asked):
    echo = echo_task(local)

    @local.task
    def flow() -> list[int]:
        calls = [first := echo.prepare(7), echo.prepare(first.future_result)]
        return current_job().gather("plain", [echo.prepare(1)]) + current_job().gather("chain", calls)

    job = flow.enqueue()
    asked.acquire()
    local.worker().run(until_empty=True)
    assert (job.result(0), asked.acquire(blocking=False)) == ([1, 7, 7], False)


def test_no_follow_up_is_put_off_once_the_gatherer_has_suspended(local, monkeypatch):
    monkeypatch.setattr(gather_in_place, "LONGEST_WAIT", 0)
    are_noticed, put_off = Dispatcher.are_noticed, []

    def noting(dispatcher, jobs):
        if answer := are_noticed(dispatcher, jobs):
            put_off.extend(jobs)
        return answer

    @local.task
    def child() -> None:
        until(lambda: job.info().state == "waiting")

    @local.task
    def flow() -> None:
        for name in "ab":
            current_job().gather(name, [child.prepare()])

    monkeypatch.setattr(Dispatcher, "are_noticed", noting)
    job = flow.enqueue()
    local.worker().run(until_empty=True)
    assert (job.info().state, put_off) == ("completed", [])


@pytest.mark.parametrize("action", ["retry", "remove"])
def test_a_gather_whose_end_was_never_written_replays_the_same_results(app, patient, action):
    ran, seen = [], []

    @app.task
    def child() -> int:
        ran.append(current_job().id)
        return len(ran)

    @app.task(backoff=Backoff.fixed(0))
    def flow() -> None:
        seen.append([current_job().gather(str(n), [child.prepare()])[0] for n in range(2)])
        if len(seen) == 1:
            assert [step.state for step in app.job(current_job().id).info().steps] == ["completed"] * 2
            assert getattr(app.job(ran[1]), action)()
            raise ConnectionError

    job = flow.enqueue()
    app.worker().run(until_empty=True)
    assert [error.type for error in job.info().errors] == ["ConnectionError"]
    assert (seen, len(ran)) == ([[1, 2]] * 2, 2 + (action == "retry"))


@pytest.mark.parametrize("reason", ["limit", "timeout", "middleware", "long loop"])
def test_some_jobs_are_suspended_at_every_gather(local, patient, monkeypatch, reason):
    if reason == "middleware":
        local.middleware(lambda job: (yield))
    if reason == "long loop":
        monkeypatch.setattr(gather_in_place, "LONGEST_LOOP", 0)
    options = {"limit": {"limits": [Concurrency(1)]}, "timeout": {"timeout": 60}}
    job = looping_task(local, range(3), starts := [], **options.get(reason, {})).enqueue()
    local.worker().run(until_empty=True)
    assert (job.result(0), starts) == ([0, 1, 2], [1] * 4)


def test_a_job_on_its_last_attempt_is_suspended_at_every_gather(local, patient):
    flow = looping_task(local, range(3), starts := [], attempts=5, backoff=Backoff.fixed(0))
    job = flow.using(attempts=2).enqueue()
    flow.fetch()[0].fail(OSError())
    local.worker().run(until_empty=True)
    assert (job.result(0), starts) == ([0, 1, 2], [2] * 4)


def test_a_child_that_fails_during_a_wait_in_place_fails_the_job(local, patient):
    job = looping_task(local, [0, -1], []).enqueue()
    local.worker().run(until_empty=True)
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        job.result(0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ending", ["slow child", "shutdown", "cancel"])
def test_a_wait_in_place_gives_way_to_a_suspension(local, patient, monkeypatch, is_async, ending):
    echo, reached = echo_task(local), threading.Event()
    calls = [[echo.prepare(0)], [echo.using(queue="paused", id="slow").prepare(1)]]
    local.queue("paused").pause()
    if ending == "slow child":
        monkeypatch.setattr(gather_in_place, "LONGEST_WAIT", 0.01)

    def flow() -> list[int]:
        return [current_job().gather(str(n), each)[0] for n, each in enumerate(calls)]

    async def aflow() -> list[int]:
        return [(await current_job().agather(str(n), each))[0] for n, each in enumerate(calls)]

    begin = gather_in_place.InPlaceWait.begin

    def noting(*args, **kwargs):
        if is_in_place := begin(*args, **kwargs):
            reached.set()
        return is_in_place

    monkeypatch.setattr(gather_in_place.InPlaceWait, "begin", noting)
    job, worker = local.task(aflow if is_async else flow).enqueue(), local.worker(grace=0)
    thread = threading.Thread(target=worker.run, kwargs={"until_empty": True})
    thread.start()
    assert reached.wait(30)
    if ending == "cancel":
        job.cancel()
    elif ending == "shutdown":
        worker.stop()
    thread.join(30)
    if ending == "cancel":
        run_maintenance(context_of(local), lambda: True)
        assert [job.info().state, local.job("slow").info().state] == ["cancelled"] * 2
        return
    assert (job.info().state, job.info().attempt) == ("waiting", 0)
    local.queue("paused").resume()
    local.worker().run(until_empty=True)
    assert (job.result(0), local.jobs.count()) == ([0, 1], 3)
