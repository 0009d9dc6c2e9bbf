"""How to make jobs of one task without its code. Workers store these, for producers that have only a name."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Self

from treadle.model.errors import InvalidArguments, suggest
from treadle.model.options import Settings, layered
from treadle.model.records import Plan
from treadle.model.spec import SPEC_FIELDS, read_spec, to_text

TASKS = "tasks"  # the record scope of recipes, by task name
QUEUES = "queues"  # and of queue rules, by queue name


@dataclass(frozen=True)
class QueueRules:
    max_size: int | None = None

    def dump(self) -> str:
        return to_text(asdict(self))

    @classmethod
    def load(cls, text: str | None) -> Self:
        return cls() if text is None else cls(**json.loads(text))


@dataclass(frozen=True)
class Recipe:
    task: str
    settings: Settings
    parameters: list[str]
    required: list[str]
    defaults: Mapping[str, str]  # as JSON text, those that have such a form
    max_payload: int

    @property
    def queue(self) -> str:
        return str(self.settings.get("queue", "default"))

    def using(self, settings: Settings) -> Self:
        return replace(self, settings=layered(self.settings, settings)) if settings else self

    def plan(self, queue: QueueRules) -> Plan:
        settings = self.settings
        spec = to_text({name: value for name, value in settings.items() if name in SPEC_FIELDS})
        return Plan(
            task=self.task,
            queue=self.queue,
            priority=settings.get("priority", 0),
            spec=spec,
            delay=settings.get("delay", 0),
            at=settings.get("at"),
            expires=settings.get("expires"),
            keep=read_spec(spec).retention,
            max_size=queue.max_size,
            parent=settings.get("parent"),
        )

    def dump(self) -> str:
        return to_text(asdict(self))

    @classmethod
    def load(cls, text: str) -> Self:
        return cls(**json.loads(text))


def check_parameters(task: str, given: Collection[str], parameters: Collection[str], required: Collection[str]) -> None:
    for name in given:
        if name not in parameters:
            advice = suggest(name, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise InvalidArguments(f"{task}() has no parameter {name!r:.80}.{advice}")
    if missing := [name for name in required if name not in given]:
        raise InvalidArguments(f"{task}() is missing {', '.join(map(repr, missing))}.")
