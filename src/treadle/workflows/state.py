"""Where a job stands in its workflow. It is stored in the job's spec, beside its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from treadle.model.stored import shaped


@dataclass(frozen=True)
class WorkflowState:
    """What the dependency resolver and durable steps remember about one job."""

    unresolved: bool = False  # the job was enqueued with `needs`, and has yet to be released by its dependencies
    linked: int | None = None  # how many of its `needs` have their links written; None once all have
    placeholder_tag: str | None = None  # the random tag of the placeholders in its arguments, until they are filled
    ended_by: str | None = None  # the job whose failure or cancelling ended it, or that its `gather` last raised for
    run: int = 0  # rises when the job is retried after completing or an undo, which forgets its steps
    has_undo: bool = False  # this run has stored an undo call, so a retry starts afresh and no child revives the job
    undoing: int | None = None  # the run whose undo has begun and has yet to end
    wakes: int = 0  # rises when a person cuts the job's sleep short
    retried: int = 0  # rises when a person retries the finished job, which renews its steps' own attempts
    first_started_at: int | None = None  # noted by the first write of a step, or by a person's retry
    inbox: int = 0  # rises when the job is retried afresh, which forgets the values that it left untaken
    wait_token: str | None = None  # of the claim that last began to wait for a signal
    wait_signal: str | None = None  # the name of that signal
    wait_until: int | None = None  # the time of that wait's timeout
    gather_deadline: int | None = None  # when its `gather` times out, until a review has scheduled the job for then


class WorkflowChanges(TypedDict, total=False):
    """New values for some fields of a WorkflowState."""

    unresolved: bool
    linked: int | None
    placeholder_tag: str | None
    ended_by: str | None
    run: int
    has_undo: bool
    undoing: int | None
    wakes: int
    retried: int
    first_started_at: int | None
    inbox: int
    wait_token: str | None
    wait_signal: str | None
    wait_until: int | None
    gather_deadline: int | None


_STORED_NAMES = {"unresolved": "awaits", "linked": "tied", "placeholder_tag": "holes"}
_FIELD_NAMES = {stored: field for field, stored in _STORED_NAMES.items()}
_SHAPE = {_STORED_NAMES.get(name, name): kind for name, kind in WorkflowChanges.__annotations__.items()}


def read_workflow(stored: Mapping[str, Any]) -> WorkflowState:
    """Picks the workflow's fields out of a stored spec. Raises ValueError if one has the wrong type."""
    return WorkflowState(**{_FIELD_NAMES.get(name, name): value for name, value in shaped(stored, _SHAPE).items()})


def stored_changes(changes: WorkflowChanges) -> dict[str, object]:
    """The changes under the names that a stored spec has for them."""
    return {_STORED_NAMES.get(name, name): value for name, value in changes.items()}
