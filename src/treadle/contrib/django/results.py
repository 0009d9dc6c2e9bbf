"""A job as django.tasks describes it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

import treadle
from treadle import ErrorInfo, JobCancelled, JobInfo, TreadleError
from treadle.contrib.django.lookup import find_task
from treadle.extensions import result_or_stand_in, worker_of

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_NOTE = re.compile(r"^[ |]*\[treadle: (\S+) on worker (.+), started (\S+)\]\n", re.MULTILINE)


class Origin(NamedTuple):
    """What Django asks about a failed attempt, and a job does not record. It rides in the traceback, as a note."""

    exception: str
    worker: str
    started_at: datetime | None

    def note(self) -> str:
        """The note to add to the exception."""
        started = self.started_at and self.started_at.isoformat()
        return f"[treadle: {self.exception} on worker {self.worker}, started {started}]"

    @classmethod
    def of(cls, error: ErrorInfo) -> "Origin":
        """Reads the note back from a stored error."""
        for exception, worker, started in _NOTE.findall(error.traceback)[-1:]:
            return cls(_importable(exception), worker, datetime.fromisoformat(started))
        return cls(class_path(TimeoutError if error.type == "TimeoutError" else TreadleError), "unknown", None)


def class_path(kind: type) -> str:
    """The dotted path of a class."""
    return f"{kind.__module__}.{kind.__qualname__}"


def _importable(path: str) -> str:
    """The path of an exception class. Treadle's own may have moved since a job stored theirs."""
    if not path.startswith("treadle."):
        return path
    return class_path(getattr(treadle, path.rpartition(".")[-1], TreadleError))


def amend(result: Any, **fields: Any) -> None:
    """Sets fields of one of Django's frozen objects."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # it is frozen to all but backends


def describe(info: JobInfo[Any]) -> Any:
    """The TaskResult for a job."""
    result = new_result(info.id, stored_task(info.args, info.queue), info.args, info.enqueued_at)
    add_attempts(result, info.attempt, info.errors, worker_of(info), info.started_at)
    if info.state == "cancelled":
        result.errors.append(TaskError(exception_class_path=class_path(JobCancelled), traceback="It was cancelled."))
    status = _STATUSES.get(info.state, TaskResultStatus.READY)
    amend(result, status=status, finished_at=_local(info.finished_at), _return_value=result_or_stand_in(info))
    return result


def stored_task(stored: Mapping[str, Any], queue: str) -> Any:
    """The Django task that a job's arguments name, with the options that it was enqueued with."""
    run_after = datetime.fromisoformat(stored["run_after"]) if stored["run_after"] else None
    task = find_task(stored["path"]).using(backend=stored["backend"])  # a copy
    # Not through `using`, which would refuse a job that an operator has moved to another queue.
    amend(task, queue_name=queue, priority=stored["priority"], run_after=_local(run_after))
    return task


def new_result(id: str, task: Any, stored: Mapping[str, Any], enqueued_at: datetime) -> Any:
    """The TaskResult of a job that has not started."""
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=_local(enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=stored["args"],
        kwargs=stored["kwargs"],
        backend=stored["backend"],
        errors=[],
        worker_ids=[],
    )


def add_attempts(
    result: Any, attempts: int, errors: Sequence[ErrorInfo], worker: str | None, started_at: datetime | None
) -> None:
    """Adds the attempts so far to a TaskResult. `worker` and `started_at` are those of the latest."""
    origins = {error.attempt: Origin.of(error) for error in errors}
    for error in errors:
        trace = _NOTE.sub("", error.traceback) or f"{error.type}: {error.message}"
        result.errors.append(TaskError(exception_class_path=Origin.of(error).exception, traceback=trace))
    result.worker_ids.extend(origins[n].worker if n in origins else "unknown" for n in range(1, attempts + 1))
    if attempts and worker:
        result.worker_ids[-1] = worker
    first = origins[1].started_at if attempts > 1 and 1 in origins else None
    amend(result, started_at=_local(first or started_at), last_attempted_at=_local(started_at))


def _local(moment: datetime | None) -> datetime | None:
    return timezone.make_naive(moment) if moment and not settings.USE_TZ else moment
