"""A job's steps as users see them."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from treadle.jobs.outcomes import ErrorInfo
from treadle.jobs.spec import read_spec
from treadle.model.stored import parsed
from treadle.model.times import to_datetime
from treadle.stores.protocol import Reader
from treadle.stores.types import Micros, StoredJob
from treadle.workflows import links
from treadle.workflows.failed_steps import read_failure
from treadle.workflows.step_records import StepKind, StepRecord, StepState, read_steps


@dataclass(frozen=True)
class StepInfo:
    """One stored step of a job. A step that was stored with no times has the job's `enqueued_at` as its start."""

    name: str
    kind: StepKind
    state: StepState
    started_at: datetime
    finished_at: datetime | None
    result: Any  # what a completed `step` or `wait` returned, as a JSON value. For an `undo`, the id of its undo job
    error: ErrorInfo | None  # of a `step` that has failed, or is to be tried again
    signal: str | None = None  # the name of the signal that a `wait` is for
    until: datetime | None = None  # when a `wait` times out


def read_step_infos(store: Reader, job: StoredJob) -> list[StepInfo]:
    """The steps of a job's present run, in the order that they began."""
    return step_infos(store, job, read_steps(store, job.id, read_spec(job.spec).workflow.run))


def step_infos(store: Reader, job: StoredJob, steps: dict[str, StepRecord]) -> list[StepInfo]:
    """These steps of a job, as users see them."""
    for name, step in steps.items():
        if step.kind == "gather" and not step.order and _awaits_children(store, job, step):
            steps[name] = step._replace(state="waiting")
        elif step.kind == "gather" and step.state == "waiting" and (at := _completed_at(store, job, step)):
            steps[name] = step._replace(state="completed", finished_at=max(at, step.started_at or 0))
    return [_info(job, name, step) for name, step in steps.items()]


def _awaits_children(store: Reader, job: StoredJob, gather: StepRecord) -> bool:
    """Whether a gather of format 1, which stored no state, has a child that is yet to report its end."""
    ids = parsed(gather.text, lambda value: list(value[0]) if isinstance(value, list) else []) or []
    keys = [links.Link(id, job.id, "gather").need_key for id in ids]
    return any(any(store.lookup(page)) for page in links.pages(keys))


def _completed_at(store: Reader, job: StoredJob, gather: StepRecord) -> Micros | None:
    """When a small gather's last child completed, if all have. One that waited in place may not have stored that."""
    ids = parsed(gather.text, lambda plan: [] if plan["deadline"] else [str(id) for id, _ in plan["calls"]])
    if not ids:
        return None
    ends: dict[str, StoredJob | links.Input] = {**store.get(ids, payloads=False)}  # first, as pruning follows the input
    ends |= {id: each for id, each in zip(ids, links.read_inputs(store, job.id, ids), strict=True) if each}
    times = [(end.finished_at or 0) if (end := ends.get(id)) and end.state == "completed" else 0 for id in ids]
    return max(times) if all(times) else None


def _info(job: StoredJob, name: str, step: StepRecord) -> StepInfo:
    result = error = None
    if step.kind == "step" and step.state == "completed":
        result = parsed(step.text, lambda value: value)
    elif step.kind == "wait" and step.state == "completed":
        result = parsed(step.text, lambda stored: json.loads(stored["value"]))
    elif step.kind == "undo":
        result = parsed(step.text, lambda value: value[0])
    elif step.kind == "step" and step.text:
        error = read_failure(step.text)
    finished_at = None if step.finished_at is None else to_datetime(step.finished_at)
    started_at = to_datetime(step.started_at or job.enqueued_at)
    signal, until = (parsed(step.text, _signal_and_until) if step.kind == "wait" else None) or (None, None)
    return StepInfo(name, step.kind, step.state, started_at, finished_at, result, error, signal, until)


def _signal_and_until(stored: Any) -> tuple[str, datetime | None]:
    return stored["signal"], None if stored["until"] is None else to_datetime(stored["until"])
