"""A job's spec: the options and the workflow state that it carries, as text that stores do not interpret."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NotRequired, TypedDict, Unpack, get_args

from treadle.model.backoff import DEFAULT_BACKOFF, Backoff, Growth
from treadle.model.constants import DEFAULT_ATTEMPTS
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.types import Micros, Retention
from treadle.workflows.state import WorkflowChanges, WorkflowState, read_workflow, stored_changes

_DEFAULT_KEEP = Retention()
_NO_WORKFLOW = WorkflowState()


class OnFailure(TypedDict):
    """The job to enqueue when a job fails for good. It has `args`, `parameter` or `interruption`."""

    recipe: dict[str, Any]  # the TaskManifest of its task
    args: NotRequired[str]
    parameter: NotRequired[str]  # the one that takes the failed job's id
    interruption: NotRequired[str]  # the parameter that takes an Interruption, which a cancel makes too


@dataclass(frozen=True)
class JobSpec:
    """A job's spec, parsed, with the default for each option that it does not name."""

    attempts: int = DEFAULT_ATTEMPTS
    backoff: Backoff = DEFAULT_BACKOFF
    timeout: Micros | None = None
    keep: Micros | None = _DEFAULT_KEEP.completed
    keep_failed: Micros | None = _DEFAULT_KEEP.failed
    archive: bool = False  # archive the job once it completes
    archived: bool = False  # the job stays archived, in whichever state it finishes
    reopened: bool = False  # it was retried or revived since it was last archived
    tick: Micros | None = None  # of the schedule that made the job
    schedule_name: str | None = None  # of the schedule whose run this job is
    positional: int | None = None  # how many arguments its enqueue gave by position, if its function is wrapped
    app: str | None = None  # the name of the app whose task it is
    parent: str | None = None  # the job that enqueued this one
    correlation_id: str | None = None
    trace_id: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    on_failure: OnFailure | None = None
    workflow: WorkflowState = _NO_WORKFLOW
    corrupt: bool = False  # the stored text cannot be read, so the job must not run

    @property
    def retention(self) -> Retention:
        """How long the job is kept in each finished state."""
        if self.archived or self.workflow.undoing is not None:  # its remaining undo calls would be pruned with it
            return Retention(None, None, None)
        return Retention(None if self.archive else self.keep, self.keep, self.keep_failed)


class OptionChanges(TypedDict, total=False):
    """The options that can change after a job's template was made."""

    app: str | None
    archived: bool
    meta: dict[str, str]
    reopened: bool
    schedule_name: str
    trace_id: str | None


_OPTIONS = {
    "attempts": int,
    **dict.fromkeys(("timeout", "keep", "keep_failed", "tick", "positional"), int | None),
    **dict.fromkeys(("archive", "archived", "reopened"), bool),
    **dict.fromkeys(("app", "parent", "correlation_id", "trace_id", "schedule_name"), str | None),
    "backoff": list,
    "meta": dict,
    "on_failure": dict | None,
}
_BACKOFF = {"growth": str, "first": int, "cap": int | None, "jitter": int | float}
_CORRUPT = JobSpec(attempts=1, corrupt=True)


def write_spec(settings: Mapping[str, Any]) -> str:
    """The spec of a new job: those of the settings that a job carries."""
    return to_text({name: value for name, value in settings.items() if name in _OPTIONS})


@lru_cache(maxsize=256)
def read_spec(text: str) -> JobSpec:
    """Parses a spec. It never raises, so that one corrupt job stops no work on others."""
    return parsed(text, _spec) or _CORRUPT


def with_options(text: str, **changes: Unpack[OptionChanges]) -> str:
    """The spec with these options changed."""
    return _changed(text, changes)


def with_workflow(text: str, **changes: Unpack[WorkflowChanges]) -> str:
    """The spec with these fields of its workflow state changed."""
    return _changed(text, stored_changes(changes))


def _spec(fields: Any) -> JobSpec:
    known = shaped(fields, _OPTIONS)
    if "backoff" in known:
        known["backoff"] = backoff = Backoff(**shaped(dict(zip(_BACKOFF, known["backoff"], strict=False)), _BACKOFF))
        if backoff.growth not in get_args(Growth) or not 0 <= backoff.jitter <= 1:
            raise ValueError("backoff")
    if "meta" in known:
        known["meta"] = MappingProxyType(known["meta"])  # the cache shares this mapping between jobs
    return JobSpec(**known, workflow=read_workflow(fields))


def _changed(text: str, changes: Mapping[str, object]) -> str:
    # The text is edited, and not written anew, so that fields of a newer release survive.
    return text if read_spec(text).corrupt else to_text({**json.loads(text), **changes})
