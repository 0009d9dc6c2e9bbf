"""What a job carries for Treadle's own use, as text that stores do not read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any, get_args

from treadle.model.backoff import Backoff, Growth
from treadle.model.records import Micros, Retention
from treadle.model.stored import parsed, shaped

DEFAULT_BACKOFF = Backoff.exponential()
_DEFAULT_KEEP = Retention()


def to_text(value: object) -> str:
    """JSON in ASCII, which any store can hold whatever the strings in it."""
    return json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class Spec:
    attempts: int = 10
    backoff: Backoff = DEFAULT_BACKOFF
    timeout: Micros | None = None
    keep: Micros | None = _DEFAULT_KEEP.completed
    keep_failed: Micros | None = _DEFAULT_KEEP.failed
    archive: bool = False  # once it completes
    archived: bool = False  # by hand, in whichever state it finished
    tick: Micros | None = None  # of the schedule that made it
    parent: str | None = None
    correlation_id: str | None = None
    trace_id: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    on_failure: Mapping[str, Any] | None = (
        None  # a "recipe", and its "args" or the "parameter" that takes this job's id
    )
    awaits: bool = False  # it has yet to get what it needs of its parents
    tied: int | None = None  # how many of its needs have their edges, until all do
    holes: str | None = None  # the mark of the placeholders in its arguments
    ended_by: str | None = None  # the job whose failure or cancelling ended it, or that its `gather` last raised for
    run: int = 0  # rises when it is run again after completing, which forgets its steps
    wakes: int = 0  # rises when a person cuts its sleep short
    corrupt: bool = False  # this stands in for text that cannot be read, and its job must not run

    @property
    def passed_on(self) -> dict[str, str]:
        """To the jobs that it makes."""
        return {name: value for name in ("correlation_id", "trace_id") if (value := getattr(self, name))}

    @property
    def retention(self) -> Retention:
        if self.archived:
            return Retention(None, None, None)
        return Retention(None if self.archive else self.keep, self.keep, self.keep_failed)


_SHAPE = {
    **dict.fromkeys(("attempts", "run", "wakes"), int),
    **dict.fromkeys(("timeout", "keep", "keep_failed", "tick", "tied"), int | None),
    **dict.fromkeys(("archive", "archived", "awaits"), bool),
    **dict.fromkeys(("parent", "correlation_id", "trace_id", "holes", "ended_by"), str | None),
    "backoff": list,
    "meta": dict,
    "on_failure": dict | None,
}
_BACKOFF = {"growth": str, "first": int, "cap": int | None, "jitter": int | float}
_CORRUPT = Spec(attempts=1, corrupt=True)
SPEC_FIELDS = frozenset(_SHAPE)


@lru_cache(maxsize=256)
def read_spec(text: str) -> Spec:
    """It never raises, so that one corrupt job stops no work on others."""
    return parsed(text, _spec) or _CORRUPT


def _spec(fields: Any) -> Spec:
    known = shaped(fields, _SHAPE)
    if "backoff" in known:
        known["backoff"] = backoff = Backoff(**shaped(dict(zip(_BACKOFF, known["backoff"], strict=False)), _BACKOFF))
        if backoff.growth not in get_args(Growth) or not 0 <= backoff.jitter <= 1:
            raise ValueError("backoff")
    if "meta" in known:
        known["meta"] = MappingProxyType(known["meta"])  # the cache shares it between jobs
    return Spec(**known)


def amend_spec(text: str, **changes: Any) -> str:
    return text if read_spec(text).corrupt else to_text({**json.loads(text), **changes})
