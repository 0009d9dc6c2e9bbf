"""Compensation: the calls that a job stores with `undo`."""

import pytest

from treadle import App, Backoff, Fail, InvalidOption, JobFailed, Ordered, Signal, Unique, current_job
from treadle.app import context_of
from treadle.jobs.maintenance import run_maintenance
from treadle.jobs.running import attempt_of
from treadle.stores.types import Change, Patch
from treadle.testing import isolate, running_job
from treadle.workflows.resolver import run_followups


class Shop:
    """An app whose task `order` stores undo calls for a, b and c, and then calls `then`."""

    def __init__(self, app, **options):
        self.app, self.log, self.broken = app, [], set()
        self.then = self.fail

        @app.task(name="release", attempts=1, dedupe=Unique())
        def release(item: str) -> None:
            self.log.append(f"-{item}")
            if item in self.broken:
                raise OSError(item)

        @app.task(name="order", **options)
        def order() -> None:
            job = current_job()
            for item in "abc":
                job.step(item, self.log.append, item)
                job.undo(f"release {item}", release.prepare(item))
            self.then(job)

        self.release, self.order = release, order

    def fail(self, job):
        raise Fail("no")

    def sleep(self, job):
        job.sleep("nap", 3600)

    @property
    def history(self):
        return " ".join(self.log)


@pytest.fixture
def local():
    return App("memory://")


@pytest.fixture
def box(local):
    with isolate(local) as box:
        yield box


@pytest.fixture
def shop(local, box):
    return Shop(local)


def test_undo_jobs_run_last_first_and_a_retry_waits_for_them_and_starts_afresh(app):
    shop = Shop(app)
    shop.then = shop.sleep
    job = shop.order.enqueue()
    app.worker().drain(60)
    assert job.cancel()
    shop.then = lambda job: None
    assert job.retry()
    assert job.info().state == "waiting"
    assert "of release" in job.info().blocked_by
    app.worker(concurrency=4).drain(60)
    assert (shop.history, job.info().state) == ("a b c -c -b -a a b c", "completed")
    assert app.jobs.filter(parent=job.id).count() == 3


def test_a_failure_and_then_a_cancel_undo_once_and_alert_once(local, box):
    alerts = []
    shop = Shop(local, on_failure=local.task(lambda id: alerts.append(id), name="alert"))
    job = shop.order.enqueue()
    box.drain(raises=False)
    assert job.cancel()
    box.drain()
    assert (shop.history, alerts) == ("a b c -c -b -a", [job.id])


def test_a_completion_a_retrying_job_and_a_removal_undo_nothing(local, box):
    shop = Shop(local, backoff=Backoff.fixed(60))
    shop.then = lambda job: None
    shop.order.enqueue()
    box.drain()
    shop.then = lambda job: 1 / 0
    retrying = shop.order.enqueue()
    box.drain(raises=False)
    assert retrying.remove()
    box.drain()
    assert shop.history == "a b c a b c"


def test_a_completed_runs_calls_are_not_run_for_the_next_run(shop, box):
    shop.then = lambda job: None
    job = shop.order.enqueue()
    box.drain()
    shop.then = shop.fail
    job.retry()
    box.drain(raises=False)
    assert shop.history == "a b c a b c -c -b -a"


def test_the_rest_run_after_an_undo_job_fails_or_is_removed(shop, box):
    shop.then, shop.broken = shop.sleep, {"b"}
    job = shop.order.enqueue()
    box.drain()
    job.cancel()
    [first] = box.enqueued(shop.release)
    shop.app.job(first.id).remove()
    box.drain(raises=False)
    assert shop.history == "a b c -b -a"


def test_a_process_with_no_code_enqueues_once_past_dedupe_and_a_stale_follow_up(app):
    shop = Shop(app)
    shop.then = shop.sleep
    job = shop.order.enqueue()
    app.worker().drain(60)
    shop.release.using(delay=3600).enqueue("c")
    stranger = App(app.store)
    stored = app.store.get([job.id])[job.id]
    app.store.apply(Change([Patch(job.id, stored.version, {"state": "cancelled"})]))
    flagged = app.store.sweep(10).needs_followup
    for _ in range(2):
        run_followups(context_of(stranger), flagged)
    run_maintenance(context_of(stranger), lambda: True)
    assert [each.args for each in shop.release.jobs.filter(parent=job.id)] == [{"item": "c"}]


def test_a_job_is_not_pruned_until_its_undo_ends(local, box):
    shop = Shop(local, keep=0)
    shop.then = shop.sleep
    job = shop.order.enqueue()
    box.drain()
    job.cancel()
    box.advance(600)
    box.drain()
    assert shop.history == "a b c -c -b -a"
    box.advance(600)
    assert shop.order.jobs.count() == 0


def test_a_childs_retry_does_not_revive_an_undone_job(shop, box):
    shop.broken = {"child"}
    shop.then = lambda job: job.gather("all", [shop.release.prepare("child")])
    job = shop.order.enqueue()
    box.drain(raises=False)
    shop.broken = set()
    assert shop.release.jobs.filter(state="failed").retry() == 1
    box.drain()
    assert (shop.history, job.info().state) == ("a b c -child -c -b -a -child", "failed")


@pytest.mark.parametrize("end", [lambda job: job.cancel(), lambda job: job.fail("no")])
def test_undo_waits_for_a_gathered_child_to_stop(shop, box, end):
    @shop.app.task
    def child() -> None:
        end(job)
        assert box.enqueued(shop.release) == []
        shop.log.append("child")

    shop.then = lambda job: job.gather("all", [child.prepare()])
    job = shop.order.enqueue()
    box.drain()
    assert shop.history == "a b c child -c -b -a"
    assert child.jobs.filter(state="cancelled").count() == 1


def test_an_async_child_is_undone_when_its_parent_is_cancelled(shop, box):
    @shop.app.task
    async def child() -> None:
        await current_job().aundo("release", shop.release.prepare("x"))
        await current_job().asleep("nap", 60)

    job = shop.app.task(lambda: current_job().gather("all", [child.prepare()]), name="parent").enqueue()
    box.drain()
    job.cancel()
    box.drain()
    assert shop.history == "-x"


def test_calls_that_could_never_run_are_refused(shop, box):
    shop.app.queue("serial", limits=[Ordered()])
    for call, words in [
        (shop.release, "task.prepare"),
        (shop.release.using(id="x").prepare("x"), "cannot have an id"),
        (shop.release.using(queue="serial").prepare("x"), "own Ordered key"),
    ]:
        shop.then = lambda job, call=call: job.undo("bad", call)
        job = shop.order.using(queue="serial").enqueue()
        box.drain(raises=False)
        with pytest.raises(JobFailed, match=words):
            job.result(0)
        job.remove()


def test_a_fake_job_keeps_the_calls(shop):
    shop.then = lambda job: None
    with running_job() as job:
        shop.order.fn()
    assert list(job.undos) == ["release a", "release b", "release c"]
    assert shop.history == "a b c"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_ends_after_a_timeout_gets_its_undo_and_so_does_its_rerun(local, is_async):
    shop = Shop(local)

    def hold() -> str:
        job = current_job()
        attempt_of(job).ask_to_stop("timeout")  # as the timer does, but never before the step has begun
        return "x" if job.attempt < 3 else "y"

    def blocking() -> None:
        job = current_job()
        job.undo("release", shop.release.prepare(job.step("hold", hold)))
        job.step("next", shop.log.append, "next")

    async def awaiting() -> None:
        job = current_job()
        await job.aundo("release", shop.release.prepare(await job.astep("hold", hold)))
        await job.astep("next", shop.log.append, "next")

    job = local.task(awaiting if is_async else blocking, timeout=60, attempts=3, backoff=Backoff.fixed(0)).enqueue()
    local.worker().drain(60)
    assert (shop.history, job.info().state) == ("-y -x", "failed")


def test_steps_name_the_undo_jobs_and_from_step_cannot_keep_undone_work(shop, box):
    job = shop.order.enqueue()
    box.drain(raises=False)
    ids = [step.result for step in job.info().steps if step.kind == "undo"]
    assert [shop.app.job(id).info().args["item"] for id in ids] == ["a", "b", "c"]
    with pytest.raises(InvalidOption, match="afresh"):
        job.retry(from_step="c")


def test_from_step_of_a_completed_job_keeps_only_the_earlier_calls(shop, box):
    shop.then = lambda job: None
    job = shop.order.enqueue()
    box.drain()
    shop.then = shop.fail
    job.retry(from_step="c")
    box.drain(raises=False)
    assert shop.history == "a b c c -c -b -a"


def test_a_value_sent_to_a_retried_job_does_not_wake_it_before_its_undo_ends(shop, box):
    go = Signal("go", bool)
    shop.then = lambda job: job.wait("approval", go)
    job = shop.order.enqueue()
    box.drain()
    assert job.cancel() and job.retry() and job.send(go, True)
    assert not job.retry()
    box.drain()
    assert (shop.history, job.info().state) == ("a b c -c -b -a a b c", "completed")


def test_undo_waits_for_a_child_that_is_still_stopping_after_its_gather_timed_out(shop, box):
    child = shop.app.task(lambda: None, name="child")
    shop.then = lambda job: job.gather("all", [child.using(delay=1).prepare()], timeout=10)
    job = shop.order.enqueue()
    box.drain()
    box.advance(1)
    assert child.fetch(lease=60)
    box.advance(10)
    box.drain(raises=False)
    assert (shop.history, job.info().state) == ("a b c", "failed")
    box.advance(60)
    box.drain()
    assert shop.history == "a b c -c -b -a"


def test_a_fetched_job_that_is_lost_with_no_attempt_left_is_undone(local, box):
    shop = Shop(local, attempts=1)
    shop.order.enqueue()
    [job] = shop.order.fetch(lease=1)
    job.undo("release", shop.release.prepare("x"))
    box.advance(2)
    box.drain()
    assert shop.history == "-x"


def test_a_slow_follow_up_of_an_undo_cancels_no_child_of_the_retry(local):
    @local.task
    def other() -> None: ...

    @local.task
    def flow() -> None:
        current_job().undo("undo", other.prepare())
        current_job().gather("later", [other.using(delay=3600).prepare()])

    job = flow.enqueue()
    local.worker().run(until_empty=True)
    job.cancel()
    swept = local.store.get([job.id], payloads=False)[job.id]  # by a worker that then stalls
    local.worker().run(until_empty=True)
    job.retry()
    local.worker().run(until_empty=True)
    run_followups(context_of(local), [swept])
    assert [each.state for each in other.jobs] == ["scheduled", "completed", "cancelled"]
