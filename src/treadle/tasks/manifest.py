"""Tasks and queues as the store keeps them. Workers write these, for processes that lack the code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self, TypedDict

from treadle.jobs.spec import read_spec, write_spec
from treadle.limits.costs import largest_max, why_unfit
from treadle.limits.dedupe import DedupeSetting, apart_by_meta, dedupe_of, first_wait
from treadle.limits.equal_values import KeyTypes, respelt
from treadle.limits.keys import (
    argument_paths,
    check_roots,
    check_values,
    dead_end,
    has_cost,
    is_meta,
    job_keys,
    read_values,
    with_meta,
)
from treadle.limits.rules import LimitSetting, rule_of
from treadle.model.constants import DEFAULT_QUEUE
from treadle.model.errors import InvalidArguments, InvalidOption, suggest
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.types import JobTemplate, LimitRule
from treadle.tasks.settings import Settings, layered

TemplateMaker = Callable[[str], JobTemplate]

_RULES = {"max_size": int | None, "limits": list, "declared_with": list}
_MANIFEST = {
    **dict.fromkeys(("settings", "defaults", "schedules", "per_types"), dict),
    **dict.fromkeys(("parameters", "required", "limits", "aliases", "factory_defaults", "key_types"), list),
    "has_apps_priority": bool,
    "task": str,
    "max_payload": int,
}
_OMITTED_IF_EMPTY = "per_types", "aliases", "factory_defaults", "key_types", "has_apps_priority"


@dataclass(frozen=True)
class QueueRules:
    """What is declared for one queue."""

    max_size: int | None = None
    limits: Sequence[LimitSetting] = ()
    declared_with: Sequence[str] = ()  # the tasks of the app that stored these rules

    def dump(self) -> str:
        """The text of the queue's record."""
        return to_text(asdict(self))

    @classmethod
    def load(cls, text: str | None) -> Self:
        """Reads a queue's record. A corrupt one counts as none, until a worker that declares the queue rewrites it."""
        return parsed(text, lambda fields: cls(**shaped(fields, _RULES))) or cls()


class DeclaredSchedule(TypedDict):
    """A schedule in a task's manifest."""

    timetable: dict[str, Any]  # the fields of its ScheduleSpec
    args: str


@dataclass(frozen=True)
class TaskManifest:
    """All that is needed to make jobs of one task, with none of its code."""

    task: str
    settings: Settings  # storable ones
    parameters: list[str]
    required: list[str]
    defaults: Mapping[str, str]  # as JSON text, of parameters and of the fields on `per` paths, by path
    max_payload: int
    limits: Sequence[LimitSetting] = ()
    schedules: Mapping[str, DeclaredSchedule] = field(default_factory=dict)  # by name
    aliases: Sequence[str] = field(default_factory=list)  # oldest first
    factory_defaults: Sequence[str] = field(default_factory=list)  # parameters whose default is made for each run
    key_types: KeyTypes = field(default_factory=list)
    per_types: Mapping[str, str] = field(default_factory=dict)  # such as "int", by path, for a key that a person gives
    has_apps_priority: bool = False  # the priority in its settings is only its app's default

    @property
    def queue(self) -> str:
        """The queue that its jobs go to."""
        return self.settings.get("queue", DEFAULT_QUEUE)

    @property
    def oldest_name(self) -> str:
        """The name that its dedupe keys and its subscriptions are stored under."""
        return self.aliases[0] if self.aliases else self.task

    @property
    def takes_one_argument(self) -> bool:
        """Whether a call with the first parameter alone is valid."""
        return bool(self.parameters) and self.required in ([], self.parameters[:1])

    @property
    def has_own_priority(self) -> bool:
        """Whether its task or its call was given a priority."""
        return "priority" in self.settings and not self.has_apps_priority

    def using(self, settings: Settings) -> Self:
        """The same task with these storable settings on top of its own."""
        if dedupe := settings.get("dedupe"):
            check_roots(self.task, dedupe["per"] or (), self.parameters)
        if not settings:
            return self
        has_apps_priority = self.has_apps_priority and "priority" not in settings
        return replace(self, settings=layered(self.settings, settings), has_apps_priority=has_apps_priority)

    def with_meta(self, meta: Mapping[str, str]) -> Self:
        """The same task with this meta in place of its own."""
        return replace(self, settings=self.settings | {"meta": dict(meta)})

    def read_arguments(self, args: str) -> dict[str, Any]:
        """A job's arguments as keys are made from them: with their defaults, and equal values spelt alike."""
        values: dict[str, Any] = respelt(read_values(args, self.defaults), self.key_types)
        return values

    def with_limits_of(self, newer: "TaskManifest") -> Self:
        """The same settings, with the limits of a newer version of the task and what their keys are made from."""
        return replace(
            self,
            limits=newer.limits,
            parameters=newer.parameters,
            defaults=newer.defaults,
            aliases=newer.aliases,
            factory_defaults=newer.factory_defaults,
            key_types=newer.key_types,
        )

    def template_maker(self, queue: QueueRules, *, has_caller: bool = True) -> TemplateMaker:
        """A function from a job's arguments to its template. Jobs with no key all get one template object.

        It refuses arguments in which a `per` path leads nowhere, and a cost that is certain never to fit. Where no
        caller would get that error, the job goes without dedupe, shares the limit key of None, and fails for its cost
        at its turn. So it is neither lost nor let past a limit. A job whose meta lacks its dedupe key gets no dedupe.
        """
        shared, rules, dedupe = self._template(queue), self.rules(queue), self.settings.get("dedupe")
        meta, paths = self.settings.get("meta", {}), argument_paths(rules, self.parameters)
        if paths or dedupe:
            checked = [*paths_of(dedupe, ()), *paths] if has_caller else None
            return partial(self._with_keys, shared, rules, meta, checked)
        if rules:
            keys, ordered_gates = job_keys(rules, with_meta({}, meta), self.parameters)
            shared = shared._replace(keys=keys, ordered_gates=ordered_gates)
        return lambda args: shared

    def key_maker(self, limits: Sequence[LimitSetting], meta: Mapping[str, str]) -> TemplateMaker:
        """A function from a job's arguments to a template that has only its keys and gates under these limits."""
        bare = replace(self, settings={}, limits=()).with_meta(meta)
        return bare.template_maker(QueueRules(limits=limits), has_caller=False)

    def check_keys(self, args: str) -> None:
        """Refuses arguments in which one of the task's own `per` paths leads nowhere."""
        self.template_maker(QueueRules())(args)

    def rules(self, queue: QueueRules) -> list[LimitRule]:
        """The rules of the task's own limits and of its queue's."""
        return [rule_of(limit) for limit in (*self.limits, *queue.limits)]

    def limit_paths(self, queue: QueueRules) -> list[str]:
        """The paths in the arguments that its limits and its queue's take keys and costs from."""
        return argument_paths(self.rules(queue), self.parameters)

    def reads_meta(self, queue: QueueRules) -> bool:
        """Whether a key of its jobs comes from their meta."""
        dedupe, limits = self.settings.get("dedupe"), (*self.limits, *queue.limits)
        return any(map(is_meta, (dedupe and dedupe["per"]) or ())) or any(
            is_meta(path) for each in limits for path in each["per"]
        )

    def check_meta(self, meta: Mapping[str, str]) -> None:
        """Refuses meta that lacks an entry of the dedupe key, since all such calls would share one key."""
        dedupe = self.settings.get("dedupe")
        for name in (path[1:] for path in (dedupe and dedupe["per"]) or () if is_meta(path)):
            if name not in meta:
                raise InvalidOption(
                    f"{self.task}() is deduped per Meta({name!r}), but this call's meta has no {name!r}. "
                    "Give it one, or use dedupe=None."
                )

    def without_schedules(self) -> dict[str, Any]:
        """The manifest as JSON values, for a record or a job that will make one more job later."""
        return replace(self, schedules={})._as_json()

    def dump(self) -> str:
        """The text of the task's record."""
        return to_text(self._as_json())

    @classmethod
    def load(cls, text: str | None) -> Self | None:
        """Reads a task's record. A corrupt one counts as none, until a worker that has the task rewrites it."""
        return parsed(text, cls.of)

    @classmethod
    def of(cls, fields: Any) -> Self:
        """The manifest that these JSON values describe. Raises ValueError or TypeError if they are corrupt."""
        return cls(**shaped(fields, _MANIFEST))

    def _as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in _OMITTED_IF_EMPTY}

    def _template(self, queue: QueueRules) -> JobTemplate:
        settings = self.settings
        spec, delay, dedupe = write_spec(settings), settings.get("delay", 0), settings.get("dedupe")
        return JobTemplate(
            task=self.task,
            queue=self.queue,
            priority=settings.get("priority", 0),
            spec=spec,
            delay=first_wait(dedupe, delay) if dedupe else delay,
            at=settings.get("at"),
            expires=settings.get("expires"),
            keep=read_spec(spec).retention,
            max_size=queue.max_size,
            has_followup=bool(settings.get("on_failure")),
            parent=settings.get("parent"),
        )

    def _with_keys(
        self,
        template: JobTemplate,
        rules: Sequence[LimitRule],
        meta: Mapping[str, str],
        checked: Sequence[str] | None,
        args: str,
    ) -> JobTemplate:
        """The template for one job. `checked` has the paths that must lead somewhere, or is None with no caller."""
        arguments, dedupe = self.read_arguments(args), self.settings.get("dedupe")
        values = with_meta(arguments, meta)
        if checked is not None:
            check_values(self.task, checked, values, self.factory_defaults)
            for rule in rules:
                if has_cost(rule, self.parameters) and (why := why_unfit(rule, values, largest_max(rule))):
                    raise InvalidArguments(f"This call of {self.task}() could never start: {why}.")
        if dedupe and any(dead_end(values, path, self.factory_defaults) for path in dedupe["per"] or ()):
            dedupe = None
        keys, ordered_gates = job_keys(rules, values, self.parameters)
        template = template._replace(keys=keys, ordered_gates=ordered_gates)
        if not dedupe:
            return template
        paths = [path for rule in rules for path in rule["per"]]
        return template._replace(
            dedupe=apart_by_meta(dedupe_of(self.oldest_name, dedupe, arguments, meta), paths, meta)
        )


def paths_of(dedupe: DedupeSetting | None, limits: Sequence[LimitSetting]) -> list[str]:
    """All the paths in the arguments that a dedupe setting and these limits name, by `per` or `cost`."""
    paths = [*((dedupe and dedupe["per"]) or ()), *(path for limit in limits for path in limit["per"])]
    return [path for path in paths if not is_meta(path)] + [limit["cost"] for limit in limits if "cost" in limit]


def check_parameters(task: str, given: Collection[str], parameters: Collection[str], required: Collection[str]) -> None:
    """Refuses a call that names a parameter which the task lacks, or leaves out one that it requires."""
    for name in given:
        if name not in parameters:
            advice = suggest(name, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise InvalidArguments(f"{task}() has no parameter {name!r:.80}.{advice}")
    if missing := [name for name in required if name not in given]:
        raise InvalidArguments(f"{task}() is missing {', '.join(map(repr, missing))}.")
