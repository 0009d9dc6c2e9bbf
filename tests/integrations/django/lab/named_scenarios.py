"""Run by `manage.py test lab.named_scenarios`, with the settings of test_named_tasks.py."""

import functools
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

from django.conf import settings
from django.contrib.auth.models import User
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import models, transaction
from django.tasks import default_task_backend, signals, task_backends
from django.test import SimpleTestCase, override_settings
from django.utils.safestring import mark_safe

from treadle import App, Concurrency, Fail, JobCancelled
from treadle.contrib.django import app
from treadle.contrib.django.stored_call import StoredCall
from treadle.testing import isolate

from . import named


class Size(models.TextChoices):
    SMALL = "s"


@app.middleware
def after_the_task_returns(job):
    yield
    if job.args == {"value": {"late": "cancel"}}:
        app.job(job.id).cancel()
    elif job.args == {"value": {"late": "raise"}}:
        raise KeyError("late")


class Listening(SimpleTestCase):
    def setUp(self):
        self.finished = []
        signals.task_finished.connect(self.hear)
        self.addCleanup(signals.task_finished.disconnect, self.hear)

    def hear(self, task_result, **_):
        self.finished.append((task_result.status, [each.exception_class for each in task_result.errors]))


class InTheKit(Listening):
    def setUp(self):
        super().setUp()
        self.sandbox = self.enterContext(isolate(app))

    def ran(self, result):
        self.sandbox.drain(raises=False)
        result.refresh()
        return result

    def test_a_job_has_its_tasks_name_and_named_arguments(self):
        result = named.send.enqueue(7, urgent=True, user="header")
        [info] = self.sandbox.enqueued(named.send)
        assert (info.task, info.attempts) == ("lab.named.send", 3)
        assert app.job(info.id).info().args == {"user": 7, "urgent": True, "headers": {"user": "header"}}
        assert self.ran(result).return_value == [7, "Hello", [], True, {"user": "header"}]

    def test_a_result_has_the_call_as_it_was_written(self):
        for args, kwargs in ([1, "a", 2, 3], {}), ([1], {"subject": "a", "more": 2}), ([1, "a"], {"headers": 2}):
            found = named.send.get_result(named.send.enqueue(*args, **kwargs).id)
            assert (found.args, found.kwargs) == (args, kwargs)
        assert self.ran(named.greet.enqueue("bo", loud=True)).return_value == "ADA greets bo"
        self.assertRaisesMessage(TypeError, "'value'", named.same.enqueue)

    def test_values_that_django_takes_arrive(self):
        odd = {2025: 3, None: [{1.5: math.inf}], "file": "\udcff", "tag": {"django.pairs": []}, "big": 10**30}
        for given, arrives in (odd, odd), ({Size.SMALL: mark_safe("<b>")}, {"s": "<b>"}), (b"\0", "\0"):
            assert self.ran(named.same.enqueue(given)).return_value == arrives
        assert self.finished == [("SUCCESSFUL", [])] * 3

    def test_the_error_is_the_one_that_decided(self):
        assert self.ran(named.fail_in_a_group.enqueue()).errors[0].exception_class is Fail
        assert self.finished == [("FAILED", [Fail])]

    def test_dedupe_and_a_schedule_come_from_the_settings(self):
        first, second, other = (named.report.enqueue(kind) for kind in "aab")
        assert first.id == second.id != other.id
        self.sandbox.drain()
        self.sandbox.advance(3600)
        [tick] = self.sandbox.enqueued(named.report)
        found = self.ran(default_task_backend.get_result(tick.id))
        assert (found.kwargs, found.return_value) == ({"kind": "hourly"}, "hourly")

    def test_a_limit_is_per_an_argument(self):
        for user in 1, 1, 2:
            named.send.enqueue(user)
        assert sorted(job.args["user"] for job in app.tasks["lab.named.send"].fetch(3)) == [1, 2]

    def test_a_job_outlives_a_renaming_of_its_positional_parameters(self):
        def earlier(subject, user, *rest, **others): ...

        now = named.send.func
        object.__setattr__(named.send, "func", functools.update_wrapper(earlier, now, updated=()))
        del earlier.__wrapped__
        values, meta = StoredCall(named.send, [1, 2, 3], {"x": 4}, "default", 0, None, self.sandbox.now).own_arguments()
        object.__setattr__(named.send, "func", now)
        older = App(app.store).task(lambda subject, user, rest, others: None, name="lab.named.send")
        found = self.ran(named.send.get_result(older.using(meta=meta).enqueue(**values).id))
        assert (found.args, found.return_value) == ([1, 2, 3], [1, 2, [3], None, {"x": 4}])

    def test_django_logs_the_error(self):
        with self.assertLogs("django.tasks", "ERROR") as logs:
            self.ran(named.fail_in_a_group.enqueue())
        assert logs.records[0].exc_info[0] is ExceptionGroup

    def test_a_job_under_the_shared_name_runs(self):
        stored = {"args": [[1]], "kwargs": {}, "backend": "default", "priority": 2, "run_after": None}
        job = app.enqueue("django.task", {"path": "lab.named.same", **stored})
        found = self.ran(named.same.get_result(job.id))
        assert (found.return_value, found.task.priority) == ([1], 2)


class InAnEmbeddedWorker(Listening):
    databases = "__all__"

    def test_async_tasks_share_the_loop_and_enqueued_at_stays(self):
        made = [named.count_loops.enqueue() for _ in range(2)]
        app.worker(concurrency=1).run(until_empty=True)
        found = named.count_loops.get_result(made[1].id)
        assert (found.return_value, found.enqueued_at) == ([2, 1], made[1].enqueued_at)
        assert [each.connection for each in named.used] == [None, None]

    def test_a_result_names_the_job_that_absorbed_it_at_the_commit(self):
        first = named.report.enqueue("late")
        with transaction.atomic("other"):
            second = named.report.enqueue("late")
        assert second.id == first.id

    def test_a_return_after_the_timeout_is_no_success(self):
        result = named.outstay.enqueue()
        app.worker().run(until_empty=True)
        result.refresh()
        assert (result.status, self.finished) == ("FAILED", [("FAILED", [TimeoutError])])
        assert "waiting" in [line.message for line in app.job(result.id).logs()]

    def test_task_finished_tells_what_the_store_has(self):
        def read(task_result, **_):
            found = default_task_backend.get_result(task_result.id)
            seen.append((found.status, [each.exception_class for each in found.errors], User.objects.count()))

        seen = []
        signals.task_finished.connect(read)
        self.addCleanup(signals.task_finished.disconnect, read)
        for late in "nothing", "cancel", "raise":
            named.same.enqueue({"late": late})
        app.worker(concurrency=1).run(until_empty=True)
        assert self.finished == [("SUCCESSFUL", []), ("FAILED", [JobCancelled]), ("FAILED", [KeyError])]
        assert seen == [(*each, 0) for each in self.finished]

    def test_a_task_that_no_worker_would_discover_goes_by_its_path(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        Path(folder, "library.py").write_text("from django.tasks import task\n@task\ndef one(): return {1: 1}")
        sys.path.append(folder)
        result = __import__("library").one.enqueue()
        del sys.modules["library"]
        app.worker().run(until_empty=True)
        result.refresh()
        assert (app.job(result.id).info().task, result.return_value) == ("django.task", {1: 1})


class Checks(SimpleTestCase):
    def test_an_old_backport_is_named(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        for name, text in ("django_tasks/__init__.py", ""), ("django_tasks-0.9.0.dist-info/METADATA", "Version: 0.9.0"):
            Path(folder, name).parent.mkdir()
            Path(folder, name).write_text(text)
        self.enterContext(mock.patch.object(sys, "path", [folder, *sys.path]))
        self.enterContext(mock.patch.dict(sys.modules))
        __import__("django_tasks").tasks = backends = type(task_backends)()
        assert default_task_backend.task_class is type(named.same)
        with self.assertRaisesMessage(ImproperlyConfigured, "needs django-tasks 0.12 or later, and 0.9.0 is installed"):
            backends["default"].task_class  # noqa: B018

    def test_wrong_options_are_named(self):
        for options, message in [
            ({"TASKS": {"lab.named.sned": {}}}, "Did you mean 'lab.named.send'"),
            ({"TASKS": {"lab.nmaed.send": {}}}, "Did you mean 'lab.named.send'"),
            ({"TASKS": {"lab.named.send": {"ATTEMPTS": 2}}}, "Did you mean 'attempts'?"),
            ({"TASKS": {"lab.named.send": 2}}, "a mapping of options"),
            ({"TASKS": {"send": {}}}, "takes module paths"),
            ({"TASKS": {"lab.named.same": {"limits": [Concurrency(1, per="valeu")]}}}, "Did you mean 'value'?"),
            ({"ISOLATED": "no"}, "True or False"),
        ]:
            with override_settings(TASKS={"default": settings.TASKS["default"] | {"OPTIONS": options}}):
                [error] = checks.run_checks()
                assert message in error.msg, error
