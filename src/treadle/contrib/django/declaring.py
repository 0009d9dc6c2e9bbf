"""Declares each Django task as a native task, under its module path."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from inspect import iscoroutinefunction
from typing import Any

import treadle
from treadle import InvalidOption, Task, TreadleError
from treadle.contrib.django import execution
from treadle.contrib.django.discovery import discover
from treadle.contrib.django.options import backend_options, job_options
from treadle.contrib.django.parameters import Parameters
from treadle.contrib.django.project import app
from treadle.contrib.django.stored_call import BY_PATH
from treadle.contrib.django.task_options import isolates, options_of_backend, task_options
from treadle.contrib.django.tasks_api import apis, is_django_task
from treadle.extensions import pass_arguments_as_stored, prefer_isolation, suggest

_declared: dict[str, Task[..., Any]] = {}
_lock = threading.Lock()


def declare_all() -> None:
    """Declares every Django task that a worker can find, if the project has Treadle as a backend for them."""
    if backend_options() and apis():
        by_path_task()
        for task in discover():
            native_task(task)


def native_task(task: Any) -> Task[..., Any]:
    """The native task that runs a Django task, given as its module has it. The first call declares it."""
    if (path := task.module_path) in _declared:
        return _declared[path]
    isolate = isolates(options_of_backend(task)) and not iscoroutinefunction(task.func)
    return _declare(path, _handler(task), _options(task), isolate)


def by_path_task() -> Task[..., Any]:
    """The native task that runs the Django task at a stored path, for those that a worker does not discover."""
    return _declare(BY_PATH, _run_by_path, {"attempts": 1}, all(map(isolates, backend_options())))


def stands_for(value: object) -> Task[..., Any] | None:
    """The native task for a value that is a Django task, and None for any other."""
    return native_task(_at(value.module_path) or value) if is_django_task(value) else None  # type: ignore[attr-defined]


def check_task_options() -> None:
    """Refuses a wrong ISOLATED, and an entry of the TASKS option that names no task or does not fit its task."""
    for options in backend_options():
        isolates(options)
    for path in task_options():
        if task := _at(path):
            try:
                treadle.task(_handler(task), name=path, **_options(task))  # which joins no app
            except TreadleError as error:
                raise InvalidOption(f"The option TASKS is wrong for {path!r}. {error}") from error
        else:
            advice = suggest(path, [each.module_path for each in discover()]) if apis() else ""
            raise InvalidOption(f"The option TASKS names {path!r}, which is no Django task's module path.{advice}")


def _handler(task: Any) -> Callable[..., Any]:
    def handle(**values: Any) -> Any:
        return execution.run(values)

    async def ahandle(**values: Any) -> Any:
        return await execution.arun(values)

    handler: Callable[..., Any] = ahandle if iscoroutinefunction(task.func) else handle
    vars(handler)["__signature__"] = Parameters(task).for_handler()
    handler.__doc__ = task.func.__doc__
    return handler


def _options(task: Any) -> dict[str, Any]:
    """The options of a job that a schedule or the command line makes. Django's own enqueue gives them again."""
    options = job_options(options_of_backend(task)) | {"queue": task.queue_name, "priority": -int(task.priority)}
    return {**options, **task_options().get(task.module_path, {})}


def _at(path: str) -> Any:
    module, _, name = path.rpartition(".")
    with suppress(ImportError):
        found = vars(import_module(module)).get(name)
        if is_django_task(found) and found.module_path == path:  # type: ignore[union-attr]
            return found
    return None


def _declare(name: str, handler: Callable[..., Any], options: Mapping[str, Any], isolate: bool) -> Task[..., Any]:
    with _lock:
        if name not in _declared:
            if name in app.tasks:
                raise InvalidOption(f"A native task is named {name!r}, as a Django task is. Rename the native one.")
            _declared[name] = app.task(handler, name=name, **options)
            if name != BY_PATH:  # a job may be from before a parameter was renamed
                pass_arguments_as_stored(_declared[name])
            if isolate and "isolated" not in options:
                prefer_isolation(_declared[name])
        return _declared[name]


def _run_by_path(path: str, args: Any, kwargs: Any, backend: str, priority: int, run_after: str | None) -> Any:
    """Runs the Django task at a path."""
    return execution.run(
        {"path": path, "args": args, "kwargs": kwargs, "backend": backend, "priority": priority, "run_after": run_after}
    )
