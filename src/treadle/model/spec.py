"""What a job carries for Treadle's own use, as text that stores do not read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from treadle.model.backoff import Backoff
from treadle.model.records import Micros, Retention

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
    ended_by: str | None = None  # the job whose failure or cancelling ended it, and whose retry revives it
    run: int = 0  # rises when it is run again after completing, which forgets its steps
    wakes: int = 0  # rises when a person cuts its sleep short

    @property
    def passed_on(self) -> dict[str, str]:
        """To the jobs that it makes."""
        return {name: value for name in ("correlation_id", "trace_id") if (value := getattr(self, name))}

    @property
    def retention(self) -> Retention:
        if self.archived:
            return Retention(None, None, None)
        return Retention(None if self.archive else self.keep, self.keep, self.keep_failed)


SPEC_FIELDS = frozenset(each.name for each in fields(Spec))


@lru_cache(maxsize=256)
def read_spec(text: str) -> Spec:
    """Leaves out what it does not know, which a newer producer may have written."""
    known = {name: value for name, value in json.loads(text).items() if name in SPEC_FIELDS}
    if "backoff" in known:
        known["backoff"] = Backoff(*known["backoff"])
    if "meta" in known:
        known["meta"] = MappingProxyType(known["meta"])  # the cache shares it between jobs
    return Spec(**known)


def amend_spec(text: str, **changes: Any) -> str:
    return to_text({**json.loads(text), **changes})
