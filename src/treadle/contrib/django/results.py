"""A job as django.tasks describes it."""

import builtins
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import timezone

import treadle
from treadle import ErrorInfo, JobCancelled, JobInfo, TreadleError
from treadle.contrib.django.stored_call import StoredCall
from treadle.contrib.django.tasks_api import api_of
from treadle.contrib.django.values import from_stored
from treadle.extensions import result_or_stand_in, worker_of

_STATUSES = {"running": "RUNNING", "completed": "SUCCESSFUL", "failed": "FAILED", "cancelled": "FAILED"}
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
        kind = vars(builtins).get(error.type)  # the error is from outside the task: a timeout, a crash or a middleware
        is_builtin = isinstance(kind, type) and issubclass(kind, BaseException)
        return cls(f"builtins.{error.type}" if is_builtin else class_path(TreadleError), "unknown", None)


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


def set_status(result: Any, status: str, **fields: Any) -> None:
    """Sets a TaskResult's status, by name, and these other fields."""
    amend(result, status=api_of(result.task).base.TaskResultStatus[status], **fields)


def add_error(result: Any, exception: str, traceback: str) -> None:
    """Adds an error to a TaskResult. `exception` is the path of its class."""
    result.errors.append(api_of(result.task).base.TaskError(exception_class_path=exception, traceback=traceback))


def add_stored_error(result: Any, error: ErrorInfo) -> None:
    """Adds one of a job's errors to a TaskResult."""
    add_error(result, Origin.of(error).exception, _NOTE.sub("", error.traceback) or f"{error.type}: {error.message}")


def add_cancellation(result: Any) -> None:
    """Adds the error of a cancelled job to a TaskResult."""
    add_error(result, class_path(JobCancelled), "It was cancelled.")


def describe(info: JobInfo[Any]) -> Any:
    """The TaskResult for a job."""
    call = StoredCall.of(info, info.args)
    result = new_result(info.id, stored_task(call, info.queue), call)
    add_attempts(result, info.attempt, info.errors, worker_of(info), info.started_at)
    if info.state == "cancelled":
        add_cancellation(result)
    value = result_or_stand_in(info) if info.result_error else from_stored(info.result)
    set_status(result, _STATUSES.get(info.state, "READY"), finished_at=_local(info.finished_at), _return_value=value)
    return result


def stored_task(call: StoredCall, queue: str) -> Any:
    """The call's Django task, with the options that it was enqueued with."""
    task = call.task.using(backend=call.backend)  # a copy
    # Not through `using`, which would refuse a job that an operator has moved to another queue.
    amend(task, queue_name=queue, priority=call.priority, run_after=_local(call.run_after))
    return task


def new_result(id: str, task: Any, call: StoredCall) -> Any:
    """The TaskResult of a job that has not started."""
    base = api_of(task).base
    return base.TaskResult(
        task=task,
        id=id,
        status=base.TaskResultStatus.READY,
        enqueued_at=_local(call.enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=call.args,
        kwargs=call.kwargs,
        backend=call.backend,
        errors=[],
        worker_ids=[],
    )


def add_attempts(
    result: Any, attempts: int, errors: Sequence[ErrorInfo], worker: str | None, started_at: datetime | None
) -> None:
    """Adds the attempts so far to a TaskResult. `worker` and `started_at` are those of the latest."""
    origins = {error.attempt: Origin.of(error) for error in errors}
    for error in errors:
        add_stored_error(result, error)
    result.worker_ids.extend(origins[n].worker if n in origins else "unknown" for n in range(1, attempts + 1))
    if attempts and worker:
        result.worker_ids[-1] = worker
    first = origins[1].started_at if attempts > 1 and 1 in origins else None
    amend(result, started_at=_local(first or started_at), last_attempted_at=_local(started_at))


def _local(moment: datetime | None) -> datetime | None:
    return timezone.make_naive(moment) if moment and not settings.USE_TZ else moment
