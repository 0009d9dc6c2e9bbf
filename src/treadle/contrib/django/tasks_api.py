"""Django's API for tasks, which is `django.tasks`, or its backport `django_tasks`. One project may use both."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import django
from django.core.exceptions import ImproperlyConfigured


class TasksApi(NamedTuple):
    """The parts of one of the two packages. Each has its own classes, signals and backends."""

    backends: Any
    base: Any  # the module with Task, TaskResult and their kin
    signals: Any
    base_backend: Any
    invalid_task: type[Exception]
    no_such_result: type[Exception]
    normalize_json: Callable[[Any], Any]


def apis() -> list[TasksApi]:
    """The APIs that this process can use, Django's own first."""
    if django.VERSION < (6,):
        return _backport()
    return [_own(), *(_backport() if "django_tasks" in sys.modules else ())]


def api_of(task: Any) -> TasksApi:
    """The API that declared a task."""
    return next(api for api in apis() if isinstance(task, api.base.Task))


def is_django_task(value: object) -> bool:
    """Whether the value is a task of either API. A lazy object is not evaluated to find out."""
    return any(issubclass(type(value), api.base.Task) for api in apis())


def check_backport() -> None:
    """Refuses a backport that the project has imported and that is too old."""
    if "django_tasks" in sys.modules and not _backport():
        raise ImproperlyConfigured(
            f"Treadle's backend needs django-tasks 0.12 or later, and {version('django-tasks')} is installed. "
            "If Wagtail pins that version, upgrade to Wagtail 7.4 or later."
        )


def is_of_old_backport(backend: object) -> bool:
    """Whether a backport that is too old made the backend. Beside one, Django's own tasks still work."""
    if "django_tasks" not in sys.modules or _backport():
        return False
    names = vars(sys.modules["django_tasks"])
    backends = names.get("task_backends") or names["tasks"]  # its name before 0.9
    return any(each is backend for each in backends.all(True))


@cache
def _own() -> TasksApi:
    return _read("django.tasks", "InvalidTask", "django.utils.json")


@cache
def _backport() -> list[TasksApi]:
    """The backport, unless it is missing or is from before it took Django's names."""
    if not find_spec("django_tasks"):
        return []
    if not hasattr(getattr(import_module("django_tasks"), "TaskResultStatus", None), "SUCCESSFUL"):
        return []
    return [_read("django_tasks", "InvalidTaskError", "django_tasks.utils")]


def _read(package: str, invalid_task: str, json_module: str) -> TasksApi:
    exceptions = import_module(f"{package}.exceptions")
    return TasksApi(
        import_module(package).task_backends,
        import_module(f"{package}.base"),
        import_module(f"{package}.signals"),
        import_module(f"{package}.backends.base").BaseTaskBackend,
        getattr(exceptions, invalid_task),
        exceptions.TaskResultDoesNotExist,
        import_module(json_module).normalize_json,
    )
