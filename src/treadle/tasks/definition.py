"""A task's function and settings, under the name that it has in one app."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

from treadle.limits.keys import check_values, read_values
from treadle.limits.rules import LimitSetting
from treadle.model.errors import InvalidOption
from treadle.schedules.spec import ScheduleSpec
from treadle.tasks.aliases import limits_under, prefixed_aliases
from treadle.tasks.functions import is_async
from treadle.tasks.handler import Handler
from treadle.tasks.manifest import DeclaredSchedule, QueueRules, TaskManifest, paths_of
from treadle.tasks.settings import Settings, layered, storable
from treadle.tasks.signature import BatchSignature, Signature


class Batching(NamedTuple):
    """How many jobs one call of a batch handler takes, and how many seconds it waits for more."""

    size: int
    wait: float


class ScheduleSetting(NamedTuple):
    """One Cron or Every in a task's `schedule` option."""

    spec: ScheduleSpec
    args: Mapping[str, Any]
    key: str | None  # tells it apart from the task's other schedules


class TaskSettings(Settings, total=False):
    """The options that were given for a task: those for its jobs, and its own."""

    name: str
    aliases: list[str]
    limits: list[LimitSetting]
    schedule: list[ScheduleSetting]
    retry_on: tuple[type[Exception], ...]
    batching: Batching
    isolated: bool


class TaskDefinition:
    """All that Treadle needs to enqueue and run one task. Users hold a Task, which is a handle on this."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        declared: TaskSettings,
        defaults: Settings | None = None,
        max_payload: int = 0,
        signature: Signature | None = None,
    ) -> None:
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise InvalidOption(f"{name}() is a generator, so calling it would run nothing. Return a list instead.")
        self.fn = fn
        self.name = name
        self.declared = declared
        self.is_async = is_async(fn)
        self.batching = declared.get("batching")
        self.isolated = declared.get("isolated", False)
        self.needs_isolation = self.isolated  # False where an embedded worker may run an isolated task in a thread
        self.validates_at_start = True  # False where the handler takes the arguments as they were stored
        self.signature = signature or (BatchSignature if self.batching else Signature)(fn, name)
        self.handler = Handler(fn, self.signature)  # the test kit may replace it
        own_name = declared.get("name") or str(getattr(fn, "__name__", name))
        self.aliases = prefixed_aliases(name, own_name, declared.get("aliases", ()))
        self.limits = limits_under([name, *self.aliases], declared.get("limits", ()))
        self.schedules = _by_name(name, declared.get("schedule", ()))
        self._settings = layered(defaults or {}, declared)
        self.keeps_logs = self._settings.get("logs", False)
        self._max_payload = max_payload
        if self.batching and any(limit["kind"] == "Ordered" for limit in self.limits):
            raise InvalidOption(f"{name}() takes batches, so it cannot be Ordered, which runs one job at a time.")
        self._check(final=False)

    def for_app(self, name: str, defaults: Settings, max_payload: int) -> "TaskDefinition":
        """The same task under an app's name for it, with that app's defaults."""
        bound = TaskDefinition(self.fn, name, self.declared, defaults, max_payload, self.signature)
        for schedule in bound.schedules.values():
            if schedule.args and bound.signature.is_resolved():
                bound._arguments_of(schedule)  # so that bad arguments fail at their declaration
        return bound

    def set_defaults(self, defaults: Settings, max_payload: int) -> None:
        """Takes on the name, the defaults and the limit that its app got after it was registered."""
        self._settings, self._max_payload = layered(defaults, self.declared), max_payload
        self.keeps_logs = self._settings.get("logs", False)
        for cached in "manifest", "handler_manifest":
            vars(self).pop(cached, None)

    def retries(self, error: BaseException) -> bool:
        """Whether `retry_on` allows another attempt after this error."""
        retry_on = self.declared.get("retry_on", (Exception,))
        return Exception in retry_on or isinstance(error, retry_on)  # the default also covers a stray SystemExit

    @cached_property
    def manifest(self) -> TaskManifest:
        """The task as the store keeps it."""
        schedules = {
            name: DeclaredSchedule(timetable=asdict(storable_spec(schedule.spec)), args=self._arguments_of(schedule))
            for name, schedule in self.schedules.items()
        }
        return replace(self.handler_manifest, settings=storable(self._settings), schedules=schedules)

    @cached_property
    def handler_manifest(self) -> TaskManifest:
        """The manifest with no schedules and no on_failure, which is how the task serves as an on_failure itself."""
        signature = self.signature
        _ = signature.arguments, signature.result  # an unusable annotation is refused before any job is stored
        self._check(final=True)
        return TaskManifest(
            task=self.name,
            settings=storable(layered(self._settings, Settings(on_failure=None))),
            parameters=signature.names,
            required=signature.required,
            defaults=signature.defaults_on(paths_of(self._settings.get("dedupe"), self.limits)),
            max_payload=self._max_payload,
            limits=self.limits,
            aliases=self.aliases,
            factory_defaults=signature.factory_defaults,
            key_types=signature.arguments.key_types(),
            has_apps_priority="priority" in self._settings and "priority" not in self.declared,
        )

    def manifest_under(self, queues: Collection[QueueRules]) -> TaskManifest:
        """The manifest, with the defaults of the fields that these queues' limits name, and the types of keys."""
        defaults = self.signature.defaults_on([path for each in queues for path in paths_of(None, each.limits)])
        limits = [*self.limits, *(limit for each in queues for limit in each.limits)]
        per_types = self.signature.types_at([path for limit in limits for path in limit["per"]])
        return replace(self.manifest, defaults={**self.manifest.defaults, **defaults}, per_types=per_types)

    def check_dedupe(self, settings: Settings, *, final: bool = False) -> None:
        """Refuses a dedupe setting whose `per` names something that this task's arguments lack."""
        if dedupe := settings.get("dedupe"):
            self.signature.check_paths(dedupe["per"] or (), final=final)

    def _arguments_of(self, schedule: ScheduleSetting) -> str:
        args = self.signature.arguments.encode(schedule.args, self._max_payload)
        dedupe = layered(self._settings, schedule.spec.settings).get("dedupe")
        if paths := paths_of(dedupe, self.limits):
            values = read_values(args, self.signature.plain_defaults)
            check_values(self.name, paths, values, self.signature.factory_defaults)
        return args

    def _check(self, *, final: bool) -> None:
        """Checks the settings against the signature. Types defined further down the module wait for `final`."""
        self.check_dedupe(self._settings, final=final)
        for limit in self.limits:
            self.signature.check_paths(limit["per"], final=final)
            if "cost" in limit:
                self.signature.check_cost(limit["cost"], final=final)
        for schedule in self.schedules.values():
            self.signature.check_names(schedule.args)
            self.check_dedupe(schedule.spec.settings, final=final)


def storable_spec(spec: ScheduleSpec) -> ScheduleSpec:
    """A schedule's spec with its job settings as JSON values."""
    return replace(spec, settings=storable(spec.settings))


def _by_name(task: str, schedules: Sequence[ScheduleSetting]) -> dict[str, ScheduleSetting]:
    named = {}
    for schedule in schedules:
        if (name := f"{task}:{schedule.key}"[:300] if schedule.key else task) in named:
            raise InvalidOption(f"Two schedules of {task}() are both {name!r}. Give each its own key='…'.")
        named[name] = schedule
    return named
