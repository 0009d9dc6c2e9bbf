"""A handler with its options, under the name that it has in one app."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.model.errors import InvalidOption
from treadle.model.limits import owned
from treadle.model.options import Settings
from treadle.model.recipe import DeclaredSchedule, Recipe, check_parameters
from treadle.model.signature import BatchSignature, Signature, is_async

if TYPE_CHECKING:
    from treadle.client.when import When


class Batching(NamedTuple):
    size: int
    wait: float


class Definition:
    _max_payload = 0  # until it has an app

    def __init__(self, fn: Callable[..., Any], name: str, settings: Settings, signature: Signature | None = None):
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise InvalidOption(f"{name}() is a generator, so calling it would run nothing. Return a list instead.")
        self.fn = fn
        self.name = name
        self.is_async = is_async(fn)
        self.settings = settings = dict(settings)
        settings.pop("name", None)
        self.batching: Batching | None = settings.pop("batching", None)
        self.signature = signature or (BatchSignature if self.batching else Signature)(fn, name)
        self.limits = owned(settings.pop("limits", ()), "task", name)
        self.schedules = _named(name, settings.pop("schedule", ()))
        self._retry_on: tuple[type[Exception], ...] = settings.pop("retry_on", (Exception,))
        if self.batching and any(limit["kind"] == "Ordered" for limit in self.limits):
            raise InvalidOption(f"{name}() takes batches, so it cannot be Ordered, which runs one job at a time.")
        self._check(final=False)

    def for_app(self, name: str, settings: Settings, max_payload: int) -> "Definition":
        bound = Definition(self.fn, name, settings, self.signature)
        bound._max_payload = max_payload
        if any(when.args for when in bound.schedules.values()) and bound.signature.is_resolved():
            _ = bound.recipe  # so that a schedule's bad argument fails at its declaration
        return bound

    def retries(self, error: BaseException) -> bool:
        # The default also covers a stray CancelledError or SystemExit.
        return Exception in self._retry_on or isinstance(error, self._retry_on)

    @cached_property
    def recipe(self) -> Recipe:
        signature, limit = self.signature, self._max_payload
        _ = signature.arguments, signature.result  # an unusable annotation is refused before any job is stored
        self._check(final=True)
        schedules = {
            name: DeclaredSchedule(timetable=asdict(when.timetable), args=signature.arguments.encode(when.args, limit))
            for name, when in self.schedules.items()
        }
        defaults = signature.plain_defaults
        return Recipe(
            self.name, self.settings, signature.names, signature.required, defaults, limit, self.limits, schedules
        )

    def check_settings(self, settings: Settings, *, final: bool = False) -> None:
        if dedupe := settings.get("dedupe"):
            self.signature.check_paths(dedupe["per"] or (), final=final)

    def _check(self, *, final: bool) -> None:
        """Types that are defined further down the module are checked at first use, which is `final`."""
        self.check_settings(self.settings, final=final)
        for limit in self.limits:
            self.signature.check_paths(limit["per"], final=final)
        for when in self.schedules.values():
            check_parameters(self.name, when.args, self.signature.names, self.signature.required)
            self.check_settings(when.timetable.settings, final=final)


def _named(task: str, schedules: Sequence["When"]) -> dict[str, "When"]:
    named = {}
    for when in schedules:
        key = when.key or (str(when)[:80] if len(schedules) > 1 else None)
        if (name := f"{task}:{key}"[:300] if key else task) in named:
            raise InvalidOption(f"Two schedules of {task}() are both {name!r}. Give each its own key='…'.")
        named[name] = when
    return named
