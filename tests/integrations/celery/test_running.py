"""Sending and running Celery's tasks, in the test's own process."""

import asyncio
import sqlite3
import sys
import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from celery import Celery, chord, group, shared_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded, TaskRevokedError, WorkerLostError
from kombu import Exchange, Queue
from kombu.exceptions import ContentDisallowed, OperationalError

from treadle import App, InvalidOption, StoreUnavailable, TreadleError, current_job
from treadle.contrib.celery import adopt
from treadle.contrib.celery import backend as results
from treadle.extensions import OpenTransaction, adapt_transaction, mark_as_begun, provide_transactions
from treadle.stores import LeaseOwner
from treadle.testing import isolate


def declare(celery, fn, name, **options):
    fn.__name__ = name  # Celery cannot check the arguments of a lambda
    return celery.task(fn, name=name, lazy=False, **options)


@pytest.fixture
def add(celery):
    return declare(celery, lambda a, b: a + b, name="add")


@pytest.fixture
def errors(celery):
    """The errors that the errback named "note" was called with."""
    seen = []
    declare(celery, lambda request, error, traceback: seen.append(error), name="note")
    return seen


def job_of(app, result):
    return app.jobs.filter(correlation_id=result.id, meta={"framework": "celery"}).take(1)[0]


def test_a_message_is_a_job_under_its_tasks_name(celery, memory_app, sandbox):
    @shared_task(bind=True, name="shop.who")
    def who(self, text):
        return [text, self.request.id, self.request.headers["tenant"], self.request.properties["app_id"]]

    result = who.apply_async(["a\0é"], headers={"tenant": "t"}, app_id="shop")
    [job] = sandbox.enqueued()
    assert (job.task, job.queue, job.correlation_id) == ("shop.who", "celery", result.id)
    sandbox.drain()
    assert result.get() == ["a\0é", result.id, "t", "shop"]


def test_a_failed_task_is_a_failed_job_with_its_own_error(celery, add, errors, memory_app, sandbox):
    result = add.apply_async((1, "a"), link_error=celery.signature("note"))
    with pytest.raises(TypeError, match="unsupported operand"):
        sandbox.drain()
    assert sandbox.drain() == 0
    job = job_of(memory_app, result)
    assert (job.state, job.errors[0].type, result.state) == ("failed", "TypeError", "FAILURE")
    assert "a + b" in job.errors[0].traceback
    memory_app.job(job.id).cancel()
    assert (sandbox.drain(), result.state, len(errors)) == (0, "FAILURE", 1)


def test_a_retry_is_a_new_job_with_its_own_arguments(celery, memory_app, sandbox):
    @celery.task(bind=True, autoretry_for=(KeyError,), default_retry_delay=60)
    def count(self, n):
        if self.request.retries == 1:
            raise KeyError
        if n:
            raise self.retry(args=[0], exc=ValueError("busy"), countdown=30)
        return self.request.retries

    result = count.delay(5)
    assert (sandbox.drain(), result.state) == (1, "RETRY")
    assert "Retry in 30s: ValueError('busy')" in memory_app.jobs.filter(state="completed").take(1)[0].result
    for seconds in 30, 60:
        sandbox.advance(seconds - 5)
        assert sandbox.drain() == 0
        sandbox.advance(5)
        assert sandbox.drain() == 1
    assert result.get() == 2
    history = memory_app.tasks[count.name].history()
    assert (history.completed, history.retried) == (1, 2)


def test_retrying_a_job_gives_its_task_a_new_state(celery, memory_app, sandbox):
    values = iter([0, 1, 2])
    divide = declare(celery, lambda: 2 / next(values), name="divide")
    result = divide.delay()
    sandbox.drain(raises=False)
    for expected in 2, 1:
        memory_app.job(job_of(memory_app, result).id).retry()
        sandbox.drain()
        assert celery.AsyncResult(result.id).get() == expected


def test_replace_ignore_and_reject(celery, add, memory_app, sandbox):
    @celery.task(bind=True, acks_late=True)
    def act(self, how):
        if how == "replace":
            return self.replace(add.s(1, 2))
        if self.request.delivery_info["redelivered"]:
            return "again"
        raise Ignore if how == "ignore" else Reject("no", requeue=how == "requeue")

    results = [act.delay(how) for how in ("replace", "requeue", "ignore", "reject")]
    sandbox.drain(raises=False)
    assert [each.get() for each in results[:2]] == [3, "again"]
    assert [job_of(memory_app, each).state for each in results] == [*["completed"] * 3, "failed"]
    assert results[2].state == "PENDING"


def test_serializers_and_accept_content(celery, add, sandbox):
    refused = add.apply_async(({1}, 2), serializer="pickle")
    with pytest.raises(ContentDisallowed):
        sandbox.drain()
    assert refused.state == "FAILURE"
    celery.conf.accept_content = ["json", "pickle"]
    describe = declare(celery, lambda value: repr(value), name="describe")
    results = [describe.apply_async([{1}], serializer="pickle"), describe.apply_async([Decimal(1)], compression="gzip")]
    sandbox.drain()
    assert [each.get() for each in results] == ["{1}", "Decimal('1')"]


def test_an_eta_may_be_naive_and_a_task_expires(celery, add, sandbox):
    celery.conf.timezone = "Asia/Tokyo"
    in_an_hour = datetime.now(UTC) + timedelta(hours=1)
    add.apply_async((1, 1), eta=in_an_hour)
    add.apply_async((1, 1), eta=in_an_hour.replace(tzinfo=None))  # Celery reads a naive time as UTC, in any zone
    assert [round((job.run_at - sandbox.now) / timedelta(minutes=1)) for job in sandbox.enqueued()] == [60, 60]
    late, past = add.apply_async((1, 1), expires=10), add.apply_async((1, 1), expires=-1)
    sandbox.advance(11)
    sandbox.drain()
    assert [(each.state, str(each.result)) for each in (late, past)] == [("REVOKED", "expired")] * 2


def test_routes(memory_app):
    celery, feeds = Celery(fixups=[]), Exchange("feeds", type="topic")
    adopt(celery, memory_app)
    celery.conf.task_queues = [
        Queue("main", routing_key="task.default"),
        Queue("video", Exchange("media"), routing_key="media.video"),
        Queue("any", feeds, routing_key="feed.#"),
        Queue("one", feeds, routing_key="*.rss"),
    ]
    celery.conf.update(task_default_queue="main", task_routes={"mail.*": {"queue": "mail"}})

    def queues(name="x", **options):
        id = celery.send_task(name, **options).id
        return sorted(job.queue for job in memory_app.jobs.filter(correlation_id=id))

    assert [queues(), queues("mail.send"), queues(queue="video")] == [["main"], ["mail"], ["video"]]
    assert queues(exchange="media", routing_key="media.video") == ["video"]
    assert queues(exchange="feeds", routing_key="feed.rss") == ["any", "one"]
    assert queues(exchange="feeds", routing_key="feed.a.rss") == ["any"]
    with pytest.raises(InvalidOption, match="routing key 'other'"):
        queues(exchange="feeds", routing_key="other")


@pytest.mark.parametrize(
    ("broker", "order"), [("amqp://unused.invalid", [9, 3, 0]), ("redis://unused.invalid", [0, 3, 9])]
)
def test_priorities_mean_what_they_did_on_the_broker(celery, sandbox, broker, order):
    celery.conf.broker_url, ran = broker, []
    note = declare(celery, lambda n: ran.append(n), name="note")
    for priority in 3, 0, 9:
        note.apply_async([priority], priority=priority)
    sandbox.drain()
    assert ran == order


def test_a_rate_limit_spaces_starts(celery, sandbox):
    slow = declare(celery, lambda: None, name="slow", rate_limit="2/m")
    slow.delay(), slow.delay()
    assert sandbox.drain() == 1
    sandbox.advance(31)
    assert sandbox.drain() == 1


def test_a_job_waits_for_a_worker_that_has_its_task(celery, memory_app, sandbox):
    result = celery.send_task("new", [2])
    assert (sandbox.drain(), result.state) == (0, "PENDING")
    new = declare(celery, lambda n: n * 2, name="new", time_limit=5)
    new.delay(0)
    sandbox.drain()
    assert result.get() == 4
    assert "time limit" in list(memory_app.jobs.filter(correlation_id=result.id))[-1].result


def test_tasks_are_found_before_they_are_read(tmp_path, monkeypatch, memory_app):
    (tmp_path / "found_shop").mkdir()
    for module in "found_shop/tasks", "found_extra":
        (tmp_path / f"{module}.py").write_text("import celery\n@celery.shared_task\ndef run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    celery = Celery(include=["found_extra"], fixups=[])
    adopt(celery, memory_app)
    celery.autodiscover_tasks(["found_shop"])
    assert "found_extra" not in sys.modules
    with isolate(memory_app):
        assert {"found_shop.tasks.run", "found_extra.run"} <= memory_app.tasks.keys()


def test_a_soft_limit_is_raised_in_the_task(celery, sandbox):
    @celery.task
    def sleep():
        try:
            time.sleep(5)
        except SoftTimeLimitExceeded:
            return "cut short"

    celery.conf.task_soft_time_limit = 0.01
    result = sleep.delay()
    sandbox.drain()
    assert result.get() == "cut short"


def test_a_lost_worker_fails_a_task_unless_it_acks_late_or_had_not_begun(celery, add, errors, memory_app, sandbox):
    late = declare(
        celery, lambda self: self.request.delivery_info["redelivered"], name="late", bind=True, acks_late=True
    )
    early, again = add.apply_async((1, 1), link_error=celery.signature("note")), late.delay()
    body = chord([add.s(1, 1)], add.s([])).delay()
    for name in "add", "late":
        for job in memory_app.tasks[name].fetch(5, lease=1):
            mark_as_begun(job)
    only_claimed = add.delay(2, 2)
    assert memory_app.tasks["add"].fetch(lease=1)
    sandbox.advance(2)
    sandbox.drain()
    assert (again.get(), early.state, body.state) == (True, "FAILURE", "FAILURE")
    assert [type(each) for each in errors] == [WorkerLostError]
    assert only_claimed.get() == 4


def test_a_task_that_has_begun_is_not_run_again_when_its_worker_is_lost(celery, memory_app, sandbox):
    runs = []

    def outlive_the_lease():
        runs.append(True)
        store = memory_app.store
        store.heartbeat(LeaseOwner(store.get([id := current_job().id])[id].holder, 0))
        sandbox.advance(1)
        memory_app.tasks["once"].fetch()  # whose maintenance finds the job lost
        raise Ignore

    result = declare(celery, outlive_the_lease, name="once").delay()
    sandbox.drain()
    assert (runs, result.state, type(result.result)) == ([True], "FAILURE", WorkerLostError)


def test_revoking(celery, add, memory_app, sandbox):
    heard = []

    def hear(request, terminated, **_):
        heard.append((request.id, terminated))

    signals.task_revoked.connect(hear)
    celery.control.revoke("early")
    celery.control.revoke_by_stamped_headers({"batch": ["b"]})
    stamped, other = (add.s(1, 1).set(task_id=id) for id in ("stamped", "other"))
    stamped.stamp(batch="b"), other.stamp(batch="c")
    results = [add.apply_async((1, 1), task_id="early"), stamped.delay(), other.delay()]
    distant = add.apply_async((1, 1), countdown=86400)
    distant.revoke()
    sandbox.drain()
    assert [each.state for each in (*results, distant)] == ["REVOKED", "REVOKED", "SUCCESS", "REVOKED"]
    assert sorted(heard) == [("early", False), ("stamped", False)]
    sandbox.advance(10)
    sandbox.drain()
    assert (job_of(memory_app, distant).state, heard[2:]) == ("cancelled", [(distant.id, False)])

    memory_app.job(job_of(memory_app, results[0]).id).retry()
    sandbox.advance(4 * 3600)
    sandbox.drain()
    assert celery.AsyncResult("early").get() == 2
    assert (job_of(memory_app, distant).state, memory_app.store.records("celery:revoked")) == ("cancelled", {})


def test_purge_and_the_commands_that_are_refused(celery, add, sandbox):
    result = add.delay(1, 1)
    assert celery.control.purge() == 1
    sandbox.drain()
    assert result.state == "REVOKED"
    with pytest.raises(TreadleError, match="pool_grow"):
        celery.control.pool_grow()


def test_an_eager_task_stores_no_job(celery, add, sandbox):
    celery.conf.task_always_eager = True
    assert (add.delay(1, 2).get(), sandbox.enqueued()) == (3, [])


def test_an_outage_is_kombus_operational_error(celery, add, memory_app, monkeypatch):
    def refuse(calls):
        raise StoreUnavailable("It is down.")

    monkeypatch.setattr(memory_app, "enqueue_many", refuse)
    with pytest.raises(OperationalError, match="It is down"):
        add.apply_async((1, 1), retry_policy={"max_retries": 1})


def test_bad_arguments_are_refused(celery, memory_app):
    with pytest.raises(InvalidOption, match="and then a treadle"):
        adopt(App("memory://"), celery)
    with pytest.raises(InvalidOption, match="already"):
        adopt(Celery(fixups=[]), memory_app)


def test_no_end_of_a_job_leaves_a_result_pending(app):
    celery = Celery(fixups=[])
    adopt(celery, app, isolated=False)
    add = declare(celery, lambda a, b: a + b, name="add")
    chains = [(add.s(1, 1).set(queue="mail", countdown=60) | add.s(1)).delay() for _ in range(3)]
    cancelled, removed, failed = (app.job(job_of(app, each.parent).id) for each in chains)
    cancelled.cancel(), removed.remove(), failed.fail("Not today.")
    expired = add.apply_async((1, 1), queue="mail", expires=-1)
    with app.worker(queues=["mail"]):
        for result in expired, chains[0], chains[1], chains[0].parent, chains[1].parent:
            assert isinstance(result.get(timeout=20, propagate=False), TaskRevokedError)
        assert "Not today." in str(chains[2].parent.get(timeout=20, propagate=False))


def test_a_chord_a_purge_and_a_revocation_join_a_transaction_on_the_stores_sqlite_file(tmp_path):
    app, celery = App(f"sqlite:///{tmp_path}/jobs.db"), Celery(fixups=[])
    adopt(celery, app, isolated=False)
    add, total = declare(celery, lambda a, b: a + b, "add"), declare(celery, lambda parts: sum(parts), "total")
    purged = add.delay(0, 0)
    with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as connection:
        opened = [connection]
        provide_transactions(app, SimpleNamespace(current=lambda must_wait: OpenTransaction(*opened)))
        app.store.find_transaction = lambda: adapt_transaction(connection) if opened else None
        connection.execute("BEGIN IMMEDIATE")
        assert (celery.control.purge(), celery.control.purge()) == (1, 0)
        result, revoked = chord([add.s(1, 2), add.s(3, 4)], total.s()).delay(), add.delay(0, 0)
        revoked.revoke()
        assert [job.state for job in app.jobs] == ["ready"]
        opened.pop().execute("COMMIT")
    with app.worker():
        assert (result.get(timeout=20), revoked.state) == (10, "REVOKED")
        assert isinstance(purged.get(timeout=20, propagate=False), TaskRevokedError)
    app.close()


def test_get_hears_of_the_end_of_a_task_that_its_process_sent(app, monkeypatch):
    celery, is_waiting = Celery(fixups=[]), threading.Event()
    adopt(celery, app, isolated=False)
    monkeypatch.setattr(results, "_poll_pause", lambda *_: is_waiting.set() or 600)
    result = declare(celery, lambda: is_waiting.wait(30) and "done", "slow").delay()
    with app.worker():
        began = time.monotonic()
        assert result.get(timeout=30) == "done"
        assert time.monotonic() - began < 30  # the timeout's own last poll would find the result too


@pytest.mark.parametrize(
    ("go_on", "expected"),
    [
        (lambda task, mul: task.retry(countdown=0), "second try"),
        (lambda task, mul: task.replace(mul.s(2, 3)), 6),
        (lambda task, mul: task.replace(mul.s(2, 3) | mul.s(4)), 24),
        (lambda task, mul: task.replace(group(mul.s(2, 3), mul.s(4, 5))), [6, 20]),
    ],
    ids=["retry", "task", "chain", "group"],
)
def test_a_retry_or_replacement_outlives_the_transaction_that_its_exception_rolls_back(tmp_path, go_on, expected):
    app, celery = App(f"sqlite:///{tmp_path}/jobs.db"), Celery(fixups=[])
    adopt(celery, app, isolated=False)
    add, opened = declare(celery, lambda a, b: a + b, "add"), []
    mul = declare(celery, lambda a, b: a * b, "mul")
    provide_transactions(app, SimpleNamespace(current=lambda must_wait: OpenTransaction(*opened)))

    @celery.task(bind=True)
    def flaky(self):
        if self.request.retries:
            return "second try"
        with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            opened.append(connection)
            try:
                add.delay(1, 2)
                raise go_on(self, mul)
            finally:
                opened.pop().execute("ROLLBACK")

    with closing(app):
        result = flaky.delay()
        app.worker(concurrency=1).run(until_empty=True)
        assert (result.state, result.result, app.jobs.filter(task="add").count()) == ("SUCCESS", expected, 0)


def test_a_replacement_in_a_transaction_has_its_parents_id_and_priority(tmp_path):
    app, celery, opened = App(f"sqlite:///{tmp_path}/jobs.db"), Celery(fixups=[]), []
    celery.conf.task_inherit_parent_priority = True
    adopt(celery, app, isolated=False)
    provide_transactions(app, SimpleNamespace(current=lambda must_wait: OpenTransaction(*opened)))

    @celery.task(bind=True)
    def child(self):
        return [self.request.parent_id, self.request.delivery_info["priority"]]

    @celery.task(bind=True)
    def parent(self):
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as connection:
            opened.append(connection)
            try:
                return self.replace(group(child.s(), child.s()))
            finally:
                opened.pop()

    with closing(app):
        result = parent.apply_async(priority=5)
        app.worker(concurrency=1).run(until_empty=True)
        assert result.result == [[result.id, 5]] * 2


def test_an_error_that_the_tracer_does_not_see_still_fails_the_task(celery, add, errors, memory_app, sandbox):
    @celery.task
    def cancelled():
        raise asyncio.CancelledError

    @memory_app.middleware
    def refuse(job):
        if job.task == "add":
            raise KeyError("tenant")
        yield

    results = [each.apply_async(link_error=celery.signature("note")) for each in (cancelled.s(), add.s(1, 1))]
    sandbox.drain(raises=False)
    assert [each.state for each in results] == ["FAILURE"] * 2
    assert sorted(map(str, errors)) == ["CancelledError: ", "KeyError: 'tenant'"]


def test_a_task_past_its_hard_limit_sends_nothing(celery, memory_app, sandbox):
    @celery.task(bind=True, time_limit=0.01, max_retries=1)
    def stubborn(self):
        current_job().wait_for_stop(5)
        raise self.retry(countdown=0)

    result = stubborn.delay()
    sandbox.drain(raises=False)
    assert type(result.result).__name__ == "TimeLimitExceeded"
    assert memory_app.jobs.filter(task=stubborn.name).count() == 1


@pytest.mark.parametrize("divisor", [1, 0])
def test_what_a_task_returns_or_raises_past_its_hard_limit_is_dropped(celery, errors, memory_app, sandbox, divisor):
    @celery.task(time_limit=0.01, shared=False)
    def late():
        current_job().wait_for_stop(5)
        return 1 / divisor

    result = late.apply_async(link_error=celery.signature("note"))
    sandbox.drain(raises=False)
    assert (result.state, job_of(memory_app, result).state) == ("FAILURE", "failed")
    assert [type(each).__name__ for each in (result.result, *errors)] == ["TimeLimitExceeded"] * 2


def test_a_task_waits_out_an_outage_and_sends_once(celery, add, memory_app, sandbox, monkeypatch):
    celery.conf.task_publish_retry = False
    result = (add.s(1, 1) | add.s(1)).delay()
    enqueue_many, lost_replies = memory_app.enqueue_many, [1, 2]

    def lose_the_reply(calls):
        jobs = enqueue_many(calls)
        if lost_replies and lost_replies.pop():
            raise StoreUnavailable("It is down.")
        return jobs

    monkeypatch.setattr(memory_app, "enqueue_many", lose_the_reply)
    monkeypatch.setattr("treadle.contrib.celery.outages._PAUSE", 0)
    sandbox.drain()
    assert (result.get(timeout=1), memory_app.jobs.filter(task="add").count(), lost_replies) == (3, 2, [])
