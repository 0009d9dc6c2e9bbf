"""One attempt at a Django task, with its context and its signals."""

from collections.abc import Mapping
from copy import copy
from traceback import format_exception
from typing import Any

from asgiref.sync import AsyncToSync, sync_to_async
from django.utils import timezone

from treadle import JobCancelled, TreadleError, current_job
from treadle.contrib.django import results
from treadle.contrib.django.project import app
from treadle.contrib.django.stored_call import StoredCall
from treadle.contrib.django.tasks_api import api_of
from treadle.contrib.django.values import to_stored
from treadle.extensions import (
    deciding_error,
    earlier_errors,
    fails_for_good,
    has_substitute_store,
    local_now,
    outside_the_loop,
    stop_reason,
    stub_of,
    worker_of,
)

_STOPS: Mapping[str, type[Exception]] = {"timeout": TimeoutError, "cancel": JobCancelled}


def run(values: Mapping[str, Any]) -> Any:
    """Runs the current job, which has these arguments, in this thread."""
    execution = _Execution(values)
    try:
        task, args, kwargs = execution.start()
        value = api_of(task).normalize_json(task.call(*args, **kwargs))
        stored = to_stored(value)
    except BaseException as error:
        execution.raised(error)
        raise
    execution.returned(value)
    return stored


async def arun(values: Mapping[str, Any]) -> Any:
    """Runs the current job on the worker's loop. Receivers of signals run in the thread of the job's queries."""
    if has_substitute_store(app) and not getattr(AsyncToSync.executors, "current", None):
        with outside_the_loop():  # the loop has the test's thread, where queries must go to see the test's transaction
            return run(values)
    execution = _Execution(values)
    try:
        task, args, kwargs = await sync_to_async(execution.start)()
        value = api_of(task).normalize_json(await task.acall(*args, **kwargs))
        stored = to_stored(value)
    except BaseException as error:
        await sync_to_async(execution.raised)(error)
        raise
    await sync_to_async(execution.returned)(value)
    return stored


class _Execution:
    """Keeps the TaskResult of the current attempt, and sends Django's signals with it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._job = current_job()
        self._started_at = local_now(app)
        self._worker = worker_of(self._job) or "unknown"
        self._result: Any = None

    def start(self) -> tuple[Any, list[Any], dict[str, Any]]:
        """Sends task_started, and returns the task with the args and kwargs to call it with."""
        job = self._job
        call = StoredCall.of(job, self._values)
        self._result = result = results.new_result(job.id, results.stored_task(call, job.queue), call)
        results.add_attempts(result, job.attempt, earlier_errors(job), self._worker, self._started_at)
        results.set_status(result, "RUNNING")
        self._send("task_started")
        context = [api_of(call.task).base.TaskContext(task_result=result)] if call.task.takes_context else []
        task = result.task
        if stub := stub_of(app, task.module_path):
            results.amend(task := copy(task), func=stub)
        return task, [*context, *call.args], call.kwargs

    def returned(self, value: Any) -> None:
        """Sends task_finished. What a task returns after a timeout or a cancel does not count."""
        if reason := stop_reason(self._job):
            self._stopped(reason, f"It was stopped ({reason}).")
            return
        results.set_status(self._result, "SUCCESSFUL", finished_at=timezone.now(), _return_value=value)
        self._send("task_finished")

    def raised(self, error: BaseException) -> None:
        """Sends task_finished if no attempt follows. Call it in the `except` block, where Django's logging looks."""
        trace = "".join(format_exception(error))
        if reason := stop_reason(self._job):
            kind: type[BaseException] = _STOPS.get(reason, TreadleError)
            self._stopped(reason, trace)
        else:
            kind = type(deciding_error(self._job, error))
            if fails_for_good(self._job, error):
                self._failed(kind, trace)
        error.add_note(results.Origin(results.class_path(kind), self._worker, self._started_at).note())

    def _stopped(self, reason: str, trace: str) -> None:
        job = self._job
        # A shutdown gives the attempt back, unless the job may start only once. A lost job is no longer this worker's.
        is_last = {"cancel": True, "timeout": job.attempt >= job.attempts, "shutdown": job.attempts == 1}
        if is_last.get(reason):
            self._failed(_STOPS.get(reason, TreadleError), trace)

    def _failed(self, kind: type[BaseException], trace: str) -> None:
        if self._result:
            results.add_error(self._result, results.class_path(kind), trace)
            results.set_status(self._result, "FAILED", finished_at=timezone.now())
            self._send("task_finished")

    def _send(self, signal: str) -> None:
        task = self._result.task
        # Robustly, so that a receiver's fault neither fails the task nor runs it again.
        getattr(api_of(task).signals, signal).send_robust(type(task.get_backend()), task_result=self._result)
