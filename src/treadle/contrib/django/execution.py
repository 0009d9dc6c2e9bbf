"""One attempt at a Django task, with its context and its signals."""

from collections.abc import Mapping
from concurrent.futures import Executor
from copy import copy
from typing import Any

from asgiref.sync import AsyncToSync, sync_to_async
from django.utils import timezone

from treadle import JobCancelled, TreadleError, current_job
from treadle.contrib.django import results
from treadle.contrib.django.project import app, fresh_connections
from treadle.contrib.django.stored_call import StoredCall
from treadle.contrib.django.tasks_api import api_of
from treadle.contrib.django.values import to_stored
from treadle.extensions import (
    StoredOutcome,
    after_outcome_is_stored,
    deciding_error,
    earlier_errors,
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
    """Runs the current job on the worker's loop. Receivers of task_started run in the thread of the job's queries."""
    test_thread = getattr(AsyncToSync.executors, "current", None) if has_substitute_store(app) else None
    if has_substitute_store(app) and not test_thread:
        with outside_the_loop():  # the loop has the test's thread, where queries must go to see the test's transaction
            return run(values)
    execution = _Execution(values, test_thread)
    try:
        task, args, kwargs = await sync_to_async(execution.start)()
        value = api_of(task).normalize_json(await task.acall(*args, **kwargs))
        stored = to_stored(value)
    except BaseException as error:
        execution.raised(error)
        raise
    execution.returned(value)
    return stored


class _Execution:
    """Keeps the TaskResult of the current attempt, and sends Django's signals with it."""

    def __init__(self, values: Mapping[str, Any], test_thread: Executor | None = None) -> None:
        self._test_thread = test_thread
        self._values = values
        self._job = current_job()
        self._started_at = local_now(app)
        self._worker = worker_of(self._job) or "unknown"
        self._result: Any = None
        self._value: Any = None

    def start(self) -> tuple[Any, list[Any], dict[str, Any]]:
        """Sends task_started, and returns the task with the args and kwargs to call it with."""
        job = self._job
        call = StoredCall.of(job, self._values)
        self._result = result = results.new_result(job.id, results.stored_task(call, job.queue), call)
        results.add_attempts(result, job.attempt, earlier_errors(job), self._worker, self._started_at)
        results.set_status(result, "RUNNING")
        after_outcome_is_stored(job, self._on_stored)
        self._send("task_started")
        context = [api_of(call.task).base.TaskContext(task_result=result)] if call.task.takes_context else []
        task = result.task
        if stub := stub_of(app, task.module_path):
            results.amend(task := copy(task), func=stub)
        return task, [*context, *call.args], call.kwargs

    def returned(self, value: Any) -> None:
        """Keeps what the task returned, which counts only if the job completes."""
        self._value = value

    def raised(self, error: BaseException) -> None:
        """Notes on the error what Django's results ask about it."""
        reason = stop_reason(self._job)
        kind = _STOPS.get(reason, TreadleError) if reason else type(deciding_error(self._job, error))
        error.add_note(results.Origin(results.class_path(kind), self._worker, self._started_at).note())

    def _on_stored(self, outcome: StoredOutcome) -> None:
        if outcome.state not in ("completed", "failed", "cancelled"):
            return
        if self._test_thread:
            self._test_thread.submit(self._finish, outcome).result()
        else:
            with fresh_connections():
                self._finish(outcome)

    def _finish(self, outcome: StoredOutcome) -> None:
        """Sends task_finished."""
        result = self._result
        if outcome.state == "completed":
            results.set_status(result, "SUCCESSFUL", finished_at=timezone.now(), _return_value=self._value)
            self._send("task_finished")
            return
        has_own_error = list(outcome.errors) != list(earlier_errors(self._job))
        if has_own_error:
            results.add_stored_error(result, outcome.errors[-1])
        if outcome.state == "cancelled":
            results.add_cancellation(result)
        elif not has_own_error:
            results.add_error(result, results.class_path(TreadleError), "It was failed while it ran.")
        results.set_status(result, "FAILED", finished_at=timezone.now())
        if (error := outcome.raised) is None:
            self._send("task_finished")
            return
        trace = error.__traceback__
        try:
            raise error
        except BaseException:  # Django's own receiver logs the exception that is being handled
            error.__traceback__ = trace
            self._send("task_finished")

    def _send(self, signal: str) -> None:
        task = self._result.task
        # Robustly, so that a receiver's fault neither fails the task nor runs it again.
        getattr(api_of(task).signals, signal).send_robust(type(task.get_backend()), task_result=self._result)
