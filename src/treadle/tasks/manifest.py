"""Tasks and queues as the store keeps them. Workers write these, for processes that lack the code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self, TypedDict

from treadle.jobs.spec import read_spec, write_spec
from treadle.limits.dedupe import DedupeSetting, dedupe_of, first_wait
from treadle.limits.keys import applies, check_roots, check_values, dead_end, gate_key, read_values
from treadle.limits.rules import LimitSetting
from treadle.model.constants import DEFAULT_QUEUE
from treadle.model.errors import InvalidArguments, suggest
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.types import EXEMPT, JobTemplate, OrderedGate
from treadle.tasks.settings import Settings, layered

TemplateMaker = Callable[[str], JobTemplate]

_RULES = {"max_size": int | None, "limits": list, "declared_with": list}
_MANIFEST = {
    **dict.fromkeys(("settings", "defaults", "schedules"), dict),
    **dict.fromkeys(("parameters", "required", "limits", "aliases", "factory_defaults"), list),
    "task": str,
    "max_payload": int,
}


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

    def using(self, settings: Settings) -> Self:
        """The same task with these storable settings on top of its own."""
        if dedupe := settings.get("dedupe"):
            check_roots(self.task, dedupe["per"] or (), self.parameters)
        return replace(self, settings=layered(self.settings, settings)) if settings else self

    def with_limits_of(self, newer: "TaskManifest") -> Self:
        """The same settings, with the limits of a newer version of the task and what their keys are made from."""
        return replace(
            self,
            limits=newer.limits,
            parameters=newer.parameters,
            defaults=newer.defaults,
            aliases=newer.aliases,
            factory_defaults=newer.factory_defaults,
        )

    def template_maker(self, queue: QueueRules, *, has_caller: bool = True) -> TemplateMaker:
        """A function from a job's arguments to its template. Jobs with no key all get one template object.

        It refuses arguments in which a `per` path leads nowhere. Where no caller would get that error, the job goes
        without dedupe and shares the limit key of None, so that it is neither lost nor let past a limit.
        """
        shared, limits = self._template(queue), self.keyed_limits(queue)
        passed_over = [
            each for each in queue.limits if each["per"] and each["kind"] != "Ordered" and each not in limits
        ]
        shared = shared._replace(keys=tuple((str(limit["name"]), EXEMPT) for limit in passed_over))
        if limits or self.settings.get("dedupe"):
            return partial(self._with_keys, shared, limits, paths_of(self.settings.get("dedupe"), limits), has_caller)
        return lambda args: shared

    def check_keys(self, args: str) -> None:
        """Refuses arguments in which one of the task's own `per` paths leads nowhere."""
        self.template_maker(QueueRules())(args)

    def keyed_limits(self, queue: QueueRules) -> list[LimitSetting]:
        """The limits that put a key or an ordered gate on each job. A queue's skips a task that lacks its `per`."""
        return [
            limit
            for limit in (*self.limits, *queue.limits)
            if applies(limit["per"], self.parameters) or (limit["kind"] == "Ordered" and not limit["per"])
        ]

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
        return {
            name: value for name, value in asdict(self).items() if value or name not in ("aliases", "factory_defaults")
        }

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
        self, template: JobTemplate, limits: Sequence[LimitSetting], paths: Sequence[str], has_caller: bool, args: str
    ) -> JobTemplate:
        values, dedupe = read_values(args, self.defaults), self.settings.get("dedupe")
        if has_caller:
            check_values(self.task, paths, values, self.factory_defaults)
        elif any(dead_end(values, path, self.factory_defaults) for path in paths_of(dedupe, ())):
            dedupe = None
        keys, ordered_gates = dict(template.keys), {}
        for limit in limits:
            name, key = str(limit["name"]), gate_key(values, limit["per"])
            if limit["kind"] == "Ordered":
                ordered_gates[f"{name}#{key}" if key else name] = limit["skip_failed"]
            else:
                keys[name] = key
        return template._replace(
            keys=tuple(keys.items()),
            ordered_gates=tuple(map(OrderedGate._make, ordered_gates.items())),
            dedupe=dedupe_of(self.oldest_name, dedupe, values) if dedupe else None,
        )


def paths_of(dedupe: DedupeSetting | None, limits: Sequence[LimitSetting]) -> list[str]:
    """All the `per` paths of a dedupe setting and of these limits."""
    return [*((dedupe and dedupe["per"]) or ()), *(path for limit in limits for path in limit["per"])]


def check_parameters(task: str, given: Collection[str], parameters: Collection[str], required: Collection[str]) -> None:
    """Refuses a call that names a parameter which the task lacks, or leaves out one that it requires."""
    for name in given:
        if name not in parameters:
            advice = suggest(name, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise InvalidArguments(f"{task}() has no parameter {name!r:.80}.{advice}")
    if missing := [name for name in required if name not in given]:
        raise InvalidArguments(f"{task}() is missing {', '.join(map(repr, missing))}.")
