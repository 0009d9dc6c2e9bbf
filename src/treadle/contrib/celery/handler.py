"""Runs a message with Celery's own Request and tracer, and ends its job as the task ended."""

import os
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.app import trace
from celery.exceptions import Ignore, Reject, Retry, WorkerLostError
from celery.result import denied_join_result
from celery.worker import strategy

from treadle import App, current_job
from treadle.contrib.celery.delivery import Delivery, fail_unread, fields_of, tell_chord
from treadle.contrib.celery.held_sends import holding_sends
from treadle.contrib.celery.messages import Message
from treadle.contrib.celery.outages import despite_outage
from treadle.contrib.celery.revocations import is_revoked
from treadle.contrib.celery.sender import Sender
from treadle.contrib.celery.soft_limit import soft_limit
from treadle.contrib.celery.stopping import drop_late_outcomes
from treadle.extensions import call_interruptibly, earlier_errors, has_timeout, mark_as_begun, mark_as_seen, was_retried

_UNFINISHED = "WorkerLost", "Interrupted", "TimeoutError"  # the errors after which Celery may deliver again
_RETRIED = "The retry is a new job."


class Handler:
    """The handler of every adopted task. `endings.py` deals with the ends that this does not see."""

    def __init__(self, celery_app: Celery, app: App, sender: Sender, *, isolated: bool) -> None:
        self._celery_app = celery_app
        self._app = app
        self._sender = sender
        self._isolated = isolated

    def run(self, body: str, envelope: str) -> str | None:
        """Runs a Celery task. The job's result is a text for people: the result's repr, or what became of the task."""
        celery_app, job, message = self._celery_app, current_job(), Message(body, envelope)
        celery_app.set_current()
        task = celery_app.tasks[job.task]
        if hard_limit(task) and not has_timeout(job):  # its producer did not know the task
            self._sender.send(message, [job.queue])
            return "Enqueued again, with the task's time limit."
        is_redelivered = was_retried(job) and any(each.type in _UNFINISHED for each in earlier_errors(job)[-1:])
        try:
            delivery = Delivery(celery_app, task, message.redelivered() if is_redelivered else message)
        except Exception as error:
            fail_unread(celery_app, message, error)
            mark_as_seen(error)
            raise
        was_revoked = despite_outage(self._app, partial(is_revoked, self._app, message, job))
        if was_revoked or (delivery.has_expired and not was_retried(job)):
            despite_outage(self._app, self._app.job(job.id).cancel)
            return None
        if was_retried(job) and not (is_redelivered and celery_app.conf.worker_deduplicate_successful_tasks):
            # The earlier run's state would stand while this one runs.
            despite_outage(self._app, partial(task.backend.forget, message.id))
        if not task.acks_late:  # as Celery acknowledges a message just before it runs
            despite_outage(self._app, partial(mark_as_begun, job))
        with holding_sends(self._app, task):
            text, failure = self._trace(delivery.request)
        if delivery.is_requeued:
            self._sender.send(message.redelivered(), [job.queue])
            return "Rejected, and enqueued again."
        if failure is not None:
            mark_as_seen(failure)
            raise failure
        return text

    def _trace(self, request: Any) -> tuple[str | None, BaseException | None]:
        """Returns the job's result, or the error of a failure that Celery has recorded."""
        celery_app, task = self._celery_app, request.task
        about = {"id": request.id, "name": request.name, "args": request.argsrepr, "kwargs": request.kwargsrepr}
        about["eta"] = request.eta
        strategy.logger.info(trace.LOG_RECEIVED, about, extra={"data": about})
        signals.task_received.send(sender=celery_app, request=request)
        request.on_accepted(os.getpid(), time.monotonic())
        drop_late_outcomes(task)
        fields = fields_of(request)
        call = partial(trace.trace_task, task, request.id, request.args, request.kwargs, fields, app=celery_app)
        seconds = request.time_limits[1] or task.soft_time_limit or celery_app.conf.task_soft_time_limit
        try:
            with soft_limit(seconds, task.run), denied_join_result() if self._isolated else nullcontext():
                value, ending, runtime, text = call_interruptibly(call)
        except Reject as rejection:  # from a hook of the task's
            request.on_failure(ExceptionInfo())
            return None, rejection
        except (SystemExit, KeyboardInterrupt, MemoryError) as fatal:  # each of which ends a process of prefork's
            lost = WorkerLostError(f"The task raised {fatal!r}.")
            request.on_failure(ExceptionInfo((WorkerLostError, lost, fatal.__traceback__)))
            tell_chord(request)
            return None, fatal
        if not ending:
            request.on_success((False, text, runtime))
            return None if request.ignore_result else _storable(text), None
        if value.internal and ending.state == states.FAILURE:
            raise ending.retval
        request.on_failure(value, return_ok=True)
        if isinstance(ending.retval, Retry):
            return _storable(f"{ending.retval}. {_RETRIED}"), None
        if isinstance(ending.retval, Ignore):
            return "The task replaced itself, or raised Ignore.", None
        return None, ending.retval


def is_retry(result: str) -> bool:
    """Whether a job's result, as JSON, says that its task asked for a retry."""
    return result.endswith(f'{_RETRIED}"')


def hard_limit(task: Any) -> float | None:
    """The task's time limit in seconds, or else its app's."""
    return task.time_limit or task.app.conf.task_time_limit or None


def _storable(text: str | None) -> str | None:
    return text and text.encode(errors="backslashreplace").decode()
