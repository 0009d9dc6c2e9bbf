"""Settings: options once they are checked. They layer from an app's defaults, to a task's, to those of one `using`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, TypedDict, TypeVar, cast

from treadle.jobs.spec import JobSpec, OnFailure
from treadle.limits.dedupe import DedupeSetting
from treadle.model.times import Micros


class Dependency:
    """What a job can wait for: a Job or a Call."""

    __slots__ = ()


class FailureHandler(ABC):
    """What `on_failure` takes: a Task or a Call."""

    __slots__ = ()

    @abstractmethod
    def _as_on_failure(self) -> OnFailure:
        """The form in which a job stores this handler."""


def stored_form(handler: FailureHandler) -> OnFailure:
    """The form in which a job stores this handler."""
    return handler._as_on_failure()


class Settings(TypedDict, total=False):
    """The options that were given for a job. JobOptions and EnqueueOptions say what each means."""

    queue: str
    priority: int
    attempts: int
    backoff: list[Any]  # the fields of a Backoff
    timeout: Micros | None
    expires: Micros | None
    keep: Micros | None
    keep_failed: Micros | None
    archive: bool
    dedupe: DedupeSetting | None
    on_failure: FailureHandler | OnFailure | None  # `storable` turns the first into the second
    delay: Micros
    at: Micros
    correlation_id: str | None
    trace_id: str | None
    meta: dict[str, str]
    # Treadle sets these itself.
    app: str
    inherit: list[str]
    positional: int
    parent: str
    tick: Micros
    schedule_name: str
    # These steer one enqueue, and are never stored.
    id: str
    after: tuple[Dependency, ...]
    tx: object
    on_commit: object
    # The worker's own code decides this, so it is never stored.
    logs: bool


_STORABLE = Settings.__annotations__.keys() - {"id", "after", "tx", "on_commit", "logs"}

S = TypeVar("S", bound=Settings)


def layered(base: Settings, over: S) -> S:
    """Both together, where `over` wins. Its time replaces a time of either kind, and its meta and after add to base."""
    replaced = "at" if "delay" in over else "delay" if "at" in over else None
    settings = cast(S, {**{name: value for name, value in base.items() if name != replaced}, **over})
    if "meta" in base and "meta" in over:
        settings["meta"] = base["meta"] | over["meta"]
    if "after" in base and "after" in over:
        settings["after"] = base["after"] + over["after"]
    return settings


def storable(settings: Settings) -> Settings:
    """The settings that a manifest keeps, as JSON values.

    Call it at first use and not at declaration, since the task in `on_failure` may be registered in between.
    """
    kept = cast(Settings, {name: value for name, value in settings.items() if name in _STORABLE})
    if isinstance(handler := kept.get("on_failure"), FailureHandler):
        kept["on_failure"] = stored_form(handler)
    return kept


def inherited(parent_id: str, parent: JobSpec, names: Collection[str], batch: Sequence[JobSpec] = ()) -> Settings:
    """The settings that a job passes on to the jobs that it enqueues.

    Of its meta, those are the entries with these `names` that all the members of its `batch` share.
    """
    settings: Settings = {"parent": parent_id}
    if parent.correlation_id:
        settings["correlation_id"] = parent.correlation_id
    if parent.trace_id:
        settings["trace_id"] = parent.trace_id
    meta = {name: parent.meta[name] for name in names if name in parent.meta}
    if shared := {name: text for name, text in meta.items() if all(each.meta.get(name) == text for each in batch)}:
        settings["meta"] = shared
    return settings
