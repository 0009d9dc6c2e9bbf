"""A gather's replay, chunks and timeout, and cancelling upstream."""

from itertools import count

import pytest

from treadle import App, Backoff, JobFailed, PayloadTooLarge, Unique, current_job, testing
from treadle.app import context_of
from treadle.jobs.maintenance import run_maintenance
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import Change, ClaimRequest, Outcome, Put, job_scope
from treadle.testing.drain import run_due_jobs
from treadle.testing.kept_loop import run_on_kept_loop
from treadle.testing.store import OWNER
from treadle.workflows import links


@pytest.fixture
def kit():
    app = App("memory://")
    with testing.isolate(app) as sandbox:
        yield app, sandbox


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(links, "PAGE", 2)


def echo_task(app, ran, **options):
    @app.task(**options)
    def echo(n: int) -> int:
        ran.append(n)
        return n

    return echo


def after_write(monkeypatch, store, number, action):
    """Calls `action` once, after the store's given write among those that have a gather's records."""
    apply, numbers = store.apply, count(1)

    def counted(change):
        made = apply(change)
        if any(put.name.startswith("gather:") for put in change.puts) and next(numbers) == number:
            action()
        return made

    monkeypatch.setattr(store, "apply", counted)


def crash():
    raise ConnectionError


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["count", "task", "alias"])
def test_a_replay_must_have_the_same_tasks(kit, change, finished):
    app, sandbox = kit
    echo = echo_task(app, [], name="echo", aliases=["old"])
    other = echo_task(app, [], name="other")
    calls = [app.prepare("old", {"n": 1}) if change == "alias" else echo.prepare(1)]

    @app.task
    def flow() -> list[int]:
        results = current_job().gather("all", calls)
        current_job().sleep("rest", 10)
        return results

    if not finished:
        calls = [echo.using(delay=5).prepare(1)]
    job = flow.enqueue()
    sandbox.drain()
    calls = {"count": [echo.prepare(1), echo.prepare(2)], "task": [other.prepare(1)], "alias": [echo.prepare(1)]}[
        change
    ]
    for _ in range(2):
        sandbox.advance(10)
        sandbox.drain(raises=False)
    if change == "alias":
        assert job.result(0) == [1]
    else:
        assert (job.info().state, [error.type for error in job.info().errors]) == ("failed", ["StepError"])


@pytest.mark.parametrize("write", range(1, 9))
def test_chunks_resume_after_a_crash_though_children_are_pruned(kit, small_chunks, monkeypatch, write):
    app, sandbox = kit
    ran = []
    echo = echo_task(app, ran, name="echo", keep=0)
    once = echo_task(app, ran, name="once", keep=0, dedupe=Unique())

    @app.task(backoff=Backoff.fixed(600))
    def flow() -> list[int]:
        base = 10 * current_job().attempt  # so the second attempt's calls differ
        first, named = echo.prepare(base), echo.using(id=f"named{base}")
        calls = [first, once.prepare(base + 1), named.prepare(base + 2), once.prepare(7), once.prepare(base + 1)]
        return current_job().gather("all", [*calls, named.prepare(0), echo.prepare(first.future_result)])

    once.using(delay=5000).enqueue(7)
    job = flow.enqueue()
    after_write(monkeypatch, context_of(app).store, write, crash)
    for _ in range(8):
        sandbox.drain(raises=False)
        sandbox.advance(200)
        run_maintenance(context_of(app), lambda: True)
    base = 20 if write <= 2 else 10  # the first two writes only record chunks
    assert [error.type for error in job.info().errors] == ["ConnectionError"]
    assert job.result(0) == [base, base + 1, base + 2, 7, base + 1, base + 2, base]
    assert sorted(set(ran) - {7}) == [base, base + 1, base + 2]
    assert len([n for n in ran if n != 7]) == 4
    assert [each.id for each in app.jobs] == [job.id]  # the dependency has its own retention again


@pytest.mark.parametrize("action", ["cancel", "remove"])
def test_a_stop_between_chunks_stores_no_more_and_cancels_the_rest(kit, small_chunks, monkeypatch, action):
    app, sandbox = kit
    ran = []
    echo = echo_task(app, ran)

    @app.task
    def flow() -> list[int]:
        return current_job().gather("all", [echo.using(delay=5).prepare(n) for n in range(4)])

    job = flow.enqueue()
    after_write(monkeypatch, context_of(app).store, 2, getattr(job, action))
    sandbox.drain(raises=False)
    assert [each.state for each in app.jobs.filter(parent=job.id)] == ["cancelled"] * 2
    if job.retry():
        sandbox.drain()
        sandbox.advance(5)
        sandbox.drain()
        assert job.result(0) == sorted(ran) == [0, 1, 2, 3]
    assert bool(ran) == (action == "cancel")


@pytest.mark.parametrize("handling", ["uncaught", "caught", "returned"])
def test_a_timeout_cancels_only_its_own_children_and_is_replayed(kit, handling):
    app, sandbox = kit
    echo, seen = echo_task(app, []), []
    slow = echo.using(delay=100)
    older = slow.using(id="older").enqueue(3)

    @app.task
    def flow() -> None:
        calls = [echo.prepare(1), slow.using(id="own").prepare(2), slow.using(id="older").prepare(3)]
        try:
            results = current_job().gather("all", calls, timeout=10, return_exceptions=handling == "returned")
            seen.append([(isinstance(each, TimeoutError) and "late") or each for each in results])
        except TimeoutError:
            seen.append("late")
            if handling == "uncaught":
                raise
        current_job().sleep("rest", 200)

    job = flow.enqueue()
    sandbox.drain()
    sandbox.advance(9)
    assert sandbox.drain() == 0
    for seconds in 1, 100, 100:
        sandbox.advance(seconds)
        sandbox.drain(raises=False)
    assert (app.job("own").info().state, older.result(0)) == ("cancelled", 3)
    assert seen == {"uncaught": ["late"], "caught": ["late"] * 2, "returned": [[1, "late", "late"]] * 2}[handling]
    assert job.info().state == ("failed" if handling == "uncaught" else "completed")


@pytest.mark.parametrize(("finish", "look", "state"), [(1, 0, "completed"), (1, 99, "completed"), (11, 0, "failed")])
def test_when_the_children_finished_decides_a_timeout(app, clock, finish, look, state):
    echo = echo_task(app, [])

    @app.task
    def flow() -> list[int]:
        return current_job().gather("all", [echo.using(delay=1).prepare(1)], timeout=10)

    job, context = flow.enqueue(), context_of(app)
    drain(context)
    clock.advance(finish)
    owner = OWNER._replace(id="other")
    [child] = context.store.exchange(owner, 1, [], [ClaimRequest([echo.name], None, 1)]).claims
    context.store.exchange(owner, 2, [Outcome(child.id, child.token, "completed", "1")], [])  # with no follow-up
    clock.advance(look)
    drain(context)
    assert job.info().state == state


def drain(context):
    run_on_kept_loop(run_due_jobs(context, Scheduler(context, []), lambda outcome, error: None))


def test_every_store_takes_chunks_with_absorbed_and_dependent_children(app, small_chunks):
    echo, once = echo_task(app, [], name="echo"), echo_task(app, [], name="once", dedupe=Unique())
    older = once.using(delay=1000).enqueue(7)

    @app.task
    def flow() -> list[int]:
        first, absorbed = echo.prepare(1), once.prepare(7)
        later = [echo.prepare(each.future_result) for each in (first, absorbed)]
        return current_job().gather("all", [first, absorbed, *later])

    job = flow.enqueue()
    drain(context_of(app))
    assert (job.result(0), older.result(0), app.jobs.count()) == ([1, 7, 1, 7], 7, 5)


def test_a_stand_in_times_out(kit):
    echo = echo_task(kit[0], [])
    calls = [echo.using(delay=5).prepare(1), echo.using(delay=50).prepare(2)]
    with testing.running_job() as job:
        first, second = job.gather("some", calls, timeout=10, return_exceptions=True)
        assert (first, isinstance(second, TimeoutError)) == (1, True)
        with pytest.raises(TimeoutError, match="1 of its 1 calls"):
            job.gather("all", [echo.using(delay=50).prepare(2)], timeout=10)


@pytest.mark.parametrize("linked", [False, True])
def test_cancelling_upstream_spares_what_another_job_needs(app, linked):
    echo = echo_task(app, [])

    def after(*jobs):
        return echo.using(after=jobs).enqueue(0) if jobs else echo.enqueue(0)

    top, above_shared = after(), after()
    shared, middle = after(above_shared), after(top)
    last, other = after(top, middle, shared), after(shared)
    if linked:
        run_maintenance(context_of(app), lambda: True)
    assert last.cancel(upstream=True)
    assert {job.info().state for job in (top, middle, last)} == {"cancelled"}
    assert [job.info().state for job in (above_shared, shared, other)] == ["ready", "waiting", "waiting"]
    assert not last.cancel(upstream=True)
    assert other.cancel()
    assert other.cancel(upstream=True)
    assert above_shared.info().state == "cancelled"


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_redis_refuses_a_write_that_would_hold_it_up(app):
    call = echo_task(app, []).using(delay=5).prepare(1)
    with pytest.raises(PayloadTooLarge, match="fewer at a time"):
        app.enqueue_many([call] * 50_001)
    assert app.jobs.count() == 0


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("action", ["retry", "remove"])
def test_a_childs_failure_is_replayed_once_another_step_has_begun(kit, returned, action):
    app, sandbox = kit
    seen, answers = [], [0, 1]

    @app.task(attempts=1)
    def child() -> float:
        return 1 / answers.pop(0)

    @app.task
    def flow() -> None:
        try:
            [answer] = current_job().gather("all", [child.using(id="child").prepare()], return_exceptions=returned)
        except JobFailed as error:
            answer = error
        seen.append((type(answer), answer.info.state, str(answer)))
        current_job().sleep("rest", 10)

    job = flow.enqueue()
    sandbox.drain(raises=False)
    assert getattr(app.job("child"), action)()
    sandbox.drain()
    sandbox.advance(10)
    sandbox.drain()
    assert (job.result(0), seen[0][:2], seen[1:]) == (None, (JobFailed, "failed"), seen[:1])


def test_a_gatherer_with_a_timeout_says_what_it_waits_for(kit):
    app, sandbox = kit
    echo = echo_task(app, [], name="echo")

    @app.task
    def flow() -> None:
        current_job().gather("all", [echo.using(id="slow", delay=99).prepare(1)], timeout=10)

    job = flow.enqueue()
    sandbox.drain()
    assert job.info().blocked_by.startswith("job slow of echo, which is scheduled, until ")
    assert [step.state for step in job.info().steps] == ["waiting"]


def test_a_child_does_not_revive_a_job_that_acted_on_its_failure(kit):
    app, sandbox = kit
    answers = [0, 1, 1]

    @app.task(attempts=1)
    def child() -> float:
        return 1 / answers.pop(0)

    @app.task
    def flow() -> list[float]:
        try:
            return current_job().gather("all", [child.prepare()])
        finally:
            current_job().step("tidy", print)

    job = flow.enqueue()
    sandbox.drain(raises=False)
    assert app.jobs.filter(parent=job.id).retry() == 1
    assert (sandbox.drain(), job.info().state) == (1, "failed")
    assert "from_step='all'" in job.info().errors[-1].traceback
    assert job.retry(from_step="all")
    sandbox.drain()
    assert job.result(0) == [1]


def test_only_an_upstream_cancel_spares_a_child_that_another_job_needs(app):
    slow = echo_task(app, []).using(queue="paused")
    app.queue("paused").pause()

    @app.task
    def flow() -> None:
        top, spare = slow.using(id="top").prepare(1), slow.using(id="spare").prepare(2)
        below = [slow.using(id=id).prepare(each.future_result) for id, each in (("shared", top), ("own", spare))]
        current_job().gather("all", [top, spare, *below])

    def cancelled():
        return {each.id for each in app.jobs.filter(state="cancelled")}

    job = flow.enqueue()
    drain(context_of(app))
    other = slow.using(after=[app.job("shared")]).enqueue(3)
    assert job.cancel(upstream=True)
    assert cancelled() == {job.id, "spare", "own"}
    assert job.retry()
    drain(context_of(app))
    assert job.cancel()
    assert cancelled() >= {"top", "shared", other.id}


def test_a_gather_of_format_1_reads_as_waiting_while_it_waits(kit):
    app, sandbox = kit
    job = echo_task(app, []).enqueue(1)
    sandbox.drain()
    link, store = links.Link("child", job.id, "gather"), context_of(app).store
    store.apply(Change(puts=[Put(job_scope(job.id), "step:0:all", 'gather [["child"],["echo"]]'), *link.create()]))
    assert [step.state for step in job.info().steps] == ["waiting"]
    store.apply(Change(puts=link.meet(None)))
    assert [step.state for step in job.info().steps] == ["completed"]
