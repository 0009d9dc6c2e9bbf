"""Declaring tasks, and an app's tasks by name."""

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast, overload

from treadle.context import AppContext
from treadle.enqueue.by_name import unknown_task
from treadle.limits.rules import Concurrency, Ordered, Rate, check_shared
from treadle.model.errors import InvalidOption
from treadle.model.names import check_name
from treadle.schedules.timing import Cron, Every, check_schedules
from treadle.tasks.definition import TaskDefinition, TaskSettings
from treadle.tasks.options import TASK_CHECKS, check_options
from treadle.tasks.settings import layered
from treadle.tasks.task import AsyncTask, JobOptions, SyncTask, Task, bind, definition_of, new_task, registered_in

P = ParamSpec("P")
T = TypeVar("T")


class TaskOptions(JobOptions, total=False):
    """Options for a task: those for its jobs, and its own."""

    name: str  # the function's __name__, so moving a module strands no job
    aliases: Sequence[str]  # earlier names, oldest first, whose stored jobs it runs
    limits: Sequence[Concurrency | Rate | Ordered]
    schedule: str | Cron | Every | Sequence[Cron | Every] | None
    retry_on: tuple[type[Exception], ...]  # (Exception,)
    isolated: bool  # False. True runs each job on the main thread of a process that has no other job
    logs: bool  # False. True keeps the handler's log records with the job, up to 256 KiB


_CHECKS = TASK_CHECKS | {"schedule": check_schedules}


class TaskDecorator:
    """Turns a function into a task. Use it bare, or call it with options first."""

    def __init__(
        self,
        register: Callable[[Task[..., Any]], None] | None = None,
        settings: TaskSettings | None = None,
        *,
        takes_tasks: bool = False,
    ):
        self._register = register
        self._settings = settings or {}
        self._takes_tasks = takes_tasks

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /, **options: Unpack[TaskOptions]) -> SyncTask[P, T]: ...
    @overload
    def __call__(self, /, **options: Unpack[TaskOptions]) -> Self: ...
    def __call__(self, fn: Any = None, /, **options: Any) -> Any:
        settings = layered(self._settings, cast(TaskSettings, check_options(options, _CHECKS, "A task")))
        if fn is None:
            return type(self)(self._register, settings, takes_tasks=self._takes_tasks)
        made = fn if self._takes_tasks and isinstance(fn, Task) and not settings else _declare(fn, settings)
        if self._register:
            self._register(made)
        return made


def _declare(fn: Any, settings: TaskSettings) -> Task[..., Any]:
    if isinstance(fn, Task):
        raise InvalidOption(
            f"{fn.name} is a task already. Pass it to app.register(), or declare its .fn with another name='…'."
        )
    if not callable(fn) or isinstance(fn, type):
        advice = "Declare a function that uses it." if callable(fn) else "Give options by keyword, as name='…'."
        raise InvalidOption(f"A task is made from a function, not {fn!r:.80}. {advice}")
    if not (name := settings.get("name") or getattr(fn, "__name__", "").replace("<lambda>", "")):
        raise InvalidOption(f"{fn!r:.80} has no name of its own. Give the task one with name='…'.")
    return new_task(TaskDefinition(fn, name, settings))


task = TaskDecorator()
"""Declares a task with no app yet. App.register binds it."""


class Registry(Mapping[str, Task[..., Any]]):
    """An app's tasks, by name."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._tasks: dict[str, Task[..., Any]] = {}

    def register(self, source: Task[..., Any] | ModuleType, prefix: str = "") -> None:
        """Adds a task, or all the tasks of a module, under their names with `prefix` in front."""
        if isinstance(source, Task):
            self._add(source, prefix)
        elif not isinstance(source, ModuleType):
            raise InvalidOption(f"register() takes tasks and modules, not {source!r:.80}. Decorate it with @task.")
        elif not (found := [each for each in vars(source).values() if isinstance(each, Task)]):
            raise InvalidOption(f"The module {source.__name__} has no tasks to register.")
        else:
            for each in found:
                # A task that the module only imported keeps the name that it was registered under.
                if registered_in(each) is not self._context or each.__module__ == source.__name__:
                    self._add(each, prefix)

    def _add(self, task: Task[..., Any], prefix: str) -> None:
        context, given = self._context, definition_of(task)
        name = check_name(prefix + (given.declared.get("name") or given.fn.__name__), "A task's name")
        if (definition := context.definitions.get(name)) is None:
            definition = given.for_app(name, context.defaults, context.max_payload)
            if definition.limits:
                check_shared([*context.all_limits(), *definition.limits])
            context.aliases.add(name, definition.aliases, context.definitions)
            context.definitions[name] = definition
        elif definition.declared is not given.declared:
            raise InvalidOption(
                f"Two tasks are named {name!r}: {_origin(definition.fn)} and {_origin(given.fn)}. "
                "Give one of them name='…'."
            )
        self._tasks.setdefault(name, bind(task, definition, context))

    def __getitem__(self, name: str) -> Task[..., Any]:
        if name not in self._tasks:
            raise unknown_task(name, self._tasks)
        definition = self._context.definitions[name]
        if definition_of(self._tasks[name]) is not definition:  # the task has since been registered elsewhere too
            self._tasks[name] = new_task(definition, self._context)
        return self._tasks[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tasks

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)


def _origin(fn: Callable[..., Any]) -> str:
    return f"{fn.__module__}.{getattr(fn, '__qualname__', fn)}"
