"""The backend for django.tasks and its backport."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from django.apps import apps
from django.core import checks
from django.db import connections
from django.utils import timezone

from treadle import InvalidOption, Job, JobNotFound
from treadle.contrib.django import results
from treadle.contrib.django.declaring import by_path_task, native_task
from treadle.contrib.django.discovery import is_discovered, note_task
from treadle.contrib.django.lookup import find_task
from treadle.contrib.django.project import app
from treadle.contrib.django.stored_call import BY_PATH, StoredCall
from treadle.contrib.django.task_options import enqueue_options, task_options
from treadle.contrib.django.tasks_api import TasksApi, api_of, apis, check_backport, is_django_task, is_of_old_backport
from treadle.extensions import has_substitute_store, local_now

if not apis():
    check_backport()
    raise ImportError("Treadle's backend needs Django 6, or django-tasks 0.12 or later.")
_BaseTaskBackend: Any = apis()[0].base_backend


class Backend(_BaseTaskBackend):
    """The backend for django.tasks and for django_tasks."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    @property
    def task_class(self) -> Any:
        """The class of the tasks that `@task` makes."""
        if is_of_old_backport(self):
            check_backport()
        return self._api.base.Task

    def validate_task(self, task: Any) -> None:
        """Refuses a task that this backend's settings rule out. Django calls it as each task is made."""
        if not is_django_task(task):
            check_backport()
        api_of(task).base_backend.validate_task(self, task)
        note_task(task)

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Stores a job for a Django task, in the open `atomic()` block if there is one."""
        self.validate_task(task)
        api, declared = api_of(task), find_task(task.module_path, api_of(task))
        if declared.func is not task.func:
            raise api.invalid_task(f"A worker would find another task at {task.module_path}.")
        at = task.run_after
        if at and timezone.is_naive(at):
            at = timezone.make_aware(at)
        arguments = api.normalize_json(args), api.normalize_json(kwargs)
        call = StoredCall(declared, *arguments, self.alias, int(task.priority), at, local_now(app))
        job = self._store(call, task.queue_name)
        result = results.new_result(job.id, task, call)
        if task_options().get(task.module_path, {}).get("dedupe"):
            _follow_dedupe(result, job)
        api.signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """Describes a job as a TaskResult."""
        try:
            info = app.job(str(result_id)).info()
            if info.task != BY_PATH:
                find_task(info.task, self._api)
        except (JobNotFound, InvalidOption, self._api.invalid_task):
            raise self._api.no_such_result(result_id) from None
        return results.describe(info)

    def check(self, **kwargs: Any) -> list[Any]:
        """Checks that Treadle's Django app is installed."""
        if apps.is_installed("treadle.contrib.django"):
            return []
        return [checks.Error("Add 'treadle.contrib.django' to INSTALLED_APPS.", id="treadle.E003")]

    @cached_property
    def _api(self) -> TasksApi:
        """The API that made this backend. Each makes its own from the one TASKS setting."""
        own, *others = apis()
        return next((api for api in others if any(each is self for each in api.backends.all(True))), own)

    def _store(self, call: StoredCall, queue: str) -> Job[Any]:
        if is_discovered(call.task) or has_substitute_store(app):  # a test runs its jobs in its own process
            native, (values, meta) = native_task(call.task), call.own_arguments()
        else:
            native, (values, meta) = by_path_task(), call.path_arguments()
        options = enqueue_options(self.options, call.task)
        if call.run_after:
            options["at"] = call.run_after
        # Django runs the higher priority first, and Treadle the lower.
        return native.using(**options, queue=queue, priority=-call.priority, meta=meta).enqueue(**values)


def _follow_dedupe(result: Any, job: Job[Any]) -> None:
    """Gives the result the id of the job that absorbs this one, which a write after the commit learns only then."""
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            connection.on_commit(lambda: results.amend(result, id=job.id))
