"""Run by `manage.py test lab.scenarios`, on the test database."""

import io
import sys
from contextlib import suppress
from datetime import timedelta
from unittest import mock

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.handlers.base import BaseHandler
from django.core.management import CommandError, call_command
from django.db import connection, connections, transaction
from django.tasks import default_task_backend, signals
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import TestCase, TransactionTestCase
from django.utils import timezone

from treadle import InvalidOption
from treadle.contrib.django import app
from treadle.testing import isolate

from . import chores, tasks


class Isolated(TestCase):
    def setUp(self):
        self.sandbox = self.enterContext(isolate(app))
        self.heard = []
        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, task_result, **_):
        self.heard.append((task_result.status, task_result.args))

    def test_a_result(self):
        result = chores.echo.using(priority=3).enqueue((1, 2), path="x")
        self.sandbox.drain()
        found = chores.echo.get_result(result.id)
        assert found.return_value == [[[1, 2]], {"path": "x"}]
        assert (found.attempts, found.errors, found.task) == (1, [], result.task)
        assert found.enqueued_at <= found.started_at == found.last_attempted_at <= found.finished_at
        assert [status for status, _ in self.heard] == ["READY", "RUNNING", "SUCCESSFUL"]

    def test_a_rollback_takes_a_job_back(self):
        with self.captureOnCommitCallbacks() as hooks:
            chores.echo.enqueue("kept")
            with transaction.atomic():
                chores.echo.enqueue("undone")
                transaction.set_rollback(True)
        assert (self.sandbox.drain(), hooks) == (1, [])

    def test_priority_and_run_after(self):
        chores.echo.using(priority=100, run_after=self.sandbox.now + timedelta(hours=1)).enqueue("later")
        for priority in 0, -5, 5:
            chores.echo.using(priority=priority).enqueue(priority)
        assert self.sandbox.drain() == 3
        self.sandbox.advance(3600)
        self.sandbox.drain()
        assert [args[0] for status, args in self.heard if status == "RUNNING"] == [5, 0, -5, "later"]

    def test_a_task_runs_once(self):
        result = chores.spill_once.enqueue()
        self.sandbox.drain(raises=False)
        result.refresh()
        [error] = result.errors
        assert (result.status, error.exception_class) == ("FAILED", chores.Spilt)
        assert error.traceback.endswith("Spilt: the milk\n")
        assert self.heard[-1][0] == "FAILED"

    def test_options_can_allow_more_attempts(self):
        result = chores.spill_once.using(backend="patient").enqueue()
        self.sandbox.drain(raises=False)
        self.sandbox.advance(3600)
        self.sandbox.drain()
        result.refresh()
        assert (result.return_value, result.worker_ids, len(result.errors)) == (result.id, ["fetch-sandbox"] * 2, 1)
        assert result.started_at < result.last_attempted_at
        assert [status for status, _ in self.heard] == ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"]

    def test_async_handlers_see_the_transaction(self):
        User.objects.create(username="ada")
        result = async_to_sync(chores.acount.aenqueue)()
        self.sandbox.drain()
        job = tasks.acount.enqueue()
        async_to_sync(self.sandbox.adrain)()
        async_to_sync(result.arefresh)()
        assert (result.return_value, job.result(0), app.job(result.id).info().queue) == (1, 1, "mail")

    def test_other_ids_have_no_result(self):
        for id in "missing", "", 7, tasks.acount.enqueue().id:
            with self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(id)

    def test_a_path_that_is_no_task_is_neither_imported_nor_called(self):
        stored = {"args": [], "kwargs": {}, "backend": "default", "priority": 0, "run_after": None}
        for path in "colorsys.rgb_to_hls", "os.getcwd", "lab.chores.Spilt", "lab.gone.away", "nothing", "..x":
            job = app.enqueue("django.task", {"path": path, **stored})
            self.sandbox.drain(raises=False)
            assert [error.type for error in job.info().errors] == ["InvalidTask"]
        assert "colorsys" not in sys.modules


class Capturing(TestCase):
    databases = "__all__"

    def test_a_captured_hook_stores_its_job(self):
        with self.captureOnCommitCallbacks(using="other", execute=True):
            job = tasks.acount.using(on_commit=connections["other"]).enqueue()
            assert app.jobs.count() == 0
        assert job.remove()


class Committing(TransactionTestCase):
    databases = "__all__"

    def tearDown(self):
        for info in list(app.jobs):
            app.job(info.id).remove()

    def test_jobs_share_the_fate_of_their_transaction(self):
        def enqueue():
            made = chores.echo.enqueue(), tasks.acount.enqueue(), async_to_sync(tasks.acount.aenqueue)()
            return {each.id for each in made}

        with suppress(chores.Spilt), transaction.atomic():
            enqueue()
            raise chores.Spilt
        with transaction.atomic():
            kept = enqueue()
            with suppress(chores.Spilt), transaction.atomic():
                enqueue()
                raise chores.Spilt
            assert list(app.jobs) == []
            assert len(connection.run_on_commit) == (1 if app.store.description.startswith("redis") else 0)
        assert {info.id for info in app.jobs} == kept

    def test_with_autocommit_off_a_job_joins_the_transaction_or_is_refused(self):
        for task in chores.echo, tasks.acount:
            for end in transaction.rollback, transaction.commit:
                transaction.set_autocommit(False)
                try:
                    if app.store.description.startswith("redis"):
                        self.assertRaisesMessage(InvalidOption, "Autocommit is off", task.enqueue)
                    else:
                        task.enqueue()
                finally:
                    end()
                    transaction.set_autocommit(True)
        assert app.jobs.count() == (0 if app.store.description.startswith("redis") else 2)

    def test_a_job_waits_for_every_open_transaction(self):
        for outer, inner in ("default", "other"), ("other", "default"):
            with suppress(chores.Spilt), transaction.atomic(outer):
                with transaction.atomic(inner):
                    chores.echo.enqueue()
                raise chores.Spilt
            with transaction.atomic(outer), suppress(chores.Spilt), transaction.atomic(inner):
                chores.echo.enqueue()
                raise chores.Spilt
        assert app.jobs.count() == 0
        with transaction.atomic():
            with transaction.atomic("other"):
                first = tasks.acount.enqueue()
            second = tasks.acount.using(after=[first]).enqueue()
        assert {info.id for info in app.jobs} == {first.id, second.id}

    def test_atomic_requests_on_each_database(self):
        def view(fails):
            tasks.acount.enqueue()
            if fails:
                raise chores.Spilt

        for each in connections.all():
            self.enterContext(mock.patch.dict(each.settings_dict, ATOMIC_REQUESTS=True))
        atomic_view = BaseHandler().make_view_atomic(view)
        self.assertRaises(chores.Spilt, atomic_view, fails=True)
        atomic_view(fails=False)
        assert app.jobs.count() == 1

    def test_the_store_follows_the_test_database(self):
        assert "test_" in app.store.description or app.store.description.startswith("redis")

    def test_a_worker_closes_its_connections(self):
        job = tasks.add_user.enqueue("ada")
        app.worker().run(until_empty=True)
        assert job.result(0) == 1
        assert [each.connection for each in tasks.used] == [None]

    def test_call_command(self):
        with mock.patch.dict("os.environ", TREADLE_APP="other:app"), self.assertRaisesRegex(CommandError, "ignored"):
            call_command("treadle", "stats")
        with mock.patch.dict("os.environ", TREADLE_NAMESPACE="staging"), self.assertRaises(SystemExit):
            call_command("treadle", "stats")
        result = chores.echo.using(run_after=timezone.now() + timedelta(days=1)).enqueue()
        call_command("treadle", "jobs", "cancel", result.id, stdout=(said := io.StringIO()))
        result.refresh()
        assert (result.status, result.attempts) == ("FAILED", 0)
        assert said.getvalue()
