"""Run by `manage.py test lab.writes`: what a worker and a sender do on the test database."""

from contextlib import suppress
from functools import partial

from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

from treadle import Signal, TreadleError, current_job
from treadle.contrib.django import app
from treadle.testing import isolate

from . import chores

APPROVAL = Signal("approval", str)


@app.task
def await_approval() -> str:
    return current_job().wait("approval", APPROVAL)


@app.task
def complete_twice() -> str:
    for result in "undone", "kept":
        with transaction.atomic():
            current_job().complete(result)
            transaction.set_rollback(result == "undone")
    return "ignored"


@app.task
def idle() -> None:
    pass


async def output_of(job):
    return [each async for each in job.output()]


def send_and_take_back(job):
    for send in job.send, async_to_sync(job.asend):
        with transaction.atomic():
            assert send(APPROVAL, "undone")
            transaction.set_rollback(True)


class Joining(TransactionTestCase):
    def test_a_signal_shares_the_fate_of_its_transaction(self):
        old = await_approval.enqueue()
        send_and_take_back(old)
        with transaction.atomic():
            new = await_approval.enqueue()
            assert new.send(APPROVAL, "new")
            assert old.send(APPROVAL, "old", id="once")
        with transaction.atomic():
            assert not old.send(APPROVAL, "again", id="once")
        app.worker().run(until_empty=True)
        assert (old.result(0), new.result(0)) == ("old", "new")

    def test_any_change_of_a_job_can_be_made_in_a_transaction(self):
        first, second = app.enqueue_many(idle.using(queue="changed").prepare() for _ in range(2))
        jobs = app.jobs.filter(queue="changed")
        with transaction.atomic():
            User.objects.create(username="ada")
            if app.store.description.startswith("sqlite"):
                timed = partial(first.result, 30), partial(async_to_sync(first.aresult), 30)
                for wait in first.result, *timed, partial(list, first.output()):
                    self.assertRaisesMessage(TreadleError, "Wait after the commit", wait)
            assert first.cancel()
            assert first.retry()
            assert jobs.cancel() == 2
            assert second.remove()
            app.queue("default").pause()
            app.queue("default").resume()
        assert [(job.id, job.state) for job in jobs] == [(first.id, "cancelled")]
        with transaction.atomic():
            assert list(first.output()) == async_to_sync(output_of)(first) == []

    def test_a_result_shares_the_fate_of_its_transaction(self):
        job = complete_twice.enqueue()
        app.worker().run(until_empty=True)
        assert job.result(0) == "kept"


class JoiningInTheKit(TestCase):
    def test_a_signal_and_a_result(self):
        with isolate(app) as sandbox:
            job, other = await_approval.enqueue(), complete_twice.enqueue()
            send_and_take_back(job)
            job.send(APPROVAL, "kept")
            sandbox.drain()
            assert job.result(0) == other.result(0) == "kept"


class Stubbing(TestCase):
    def test_a_stub_is_called_as_a_django_tasks_function_is(self):
        async def attempt(context):
            return context.attempt

        with isolate(app) as sandbox:
            sandbox.stub(chores.echo, lambda first, *, second: [second, first])
            sandbox.stub(chores.acount, lambda: 7)
            sandbox.stub(chores.spill_once.using(priority=1), attempt)
            made = chores.echo.enqueue(1, second=2), chores.acount.enqueue(), chores.spill_once.enqueue()
            assert [info.id for info in sandbox.enqueued(chores.acount)] == [made[1].id]
            sandbox.drain()
            assert [each.task.get_result(each.id).return_value for each in made] == [[2, 1], 7, 1]
        with isolate(app) as sandbox:
            result = chores.acount.enqueue()
            sandbox.drain()
            assert chores.acount.get_result(result.id).return_value == 0


class Reconnecting(TransactionTestCase):
    def test_listeners_outlive_their_connections(self):
        counts = []

        def count_and_lose_the_connection(_):
            counts.append(User.objects.count())
            if connection.vendor == "postgresql":
                with suppress(Exception), connection.cursor() as cursor:
                    cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")

        async def in_the_shared_thread(job):
            await sync_to_async(count_and_lose_the_connection)(job)

        for listener in count_and_lose_the_connection, in_the_shared_thread:
            app.on("completed", listener)
            self.addCleanup(partial(app.off, "completed", listener))
        app.enqueue_many([idle.prepare() for _ in range(3)])
        app.worker().run(until_empty=True)
        assert counts == [0] * 6
