"""Tells Celery of the ends that a task's handler cannot see: a crash, a hard timeout, an expiry or a cancel."""

import json
import signal
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, WorkerLostError

from treadle import App, Fail, JobNotFound
from treadle.contrib.celery.delivery import Delivery, fail_unread, fields_of, tell_chord
from treadle.contrib.celery.handler import hard_limit
from treadle.contrib.celery.messages import Message
from treadle.contrib.celery.revocations import revoked_at
from treadle.extensions import Interruption


def report_ending(celery_app: Celery, app: App, ended: Interruption) -> None:
    """Does what Celery's main process would: it stores the state, calls errbacks and hooks, or delivers again."""
    celery_app.set_current()
    message = Message(**json.loads(ended.args))
    if _job_state(app, ended) not in ("failed", "cancelled", None):
        return  # the job has been retried since, and the new run gives the state
    task = celery_app.tasks.get(ended.task) or _stand_in(celery_app, ended.task)
    try:
        delivery = Delivery(celery_app, task, message)
    except Exception as error:
        fail_unread(celery_app, message, error)
        return
    request, state = delivery.request, task.backend.get_state(message.id)
    if ended.cause == "lost" and (task.acks_late or not ended.has_begun):
        delivery.is_requeued = True  # as a broker does when a worker's connection ends
    elif state == states.SUCCESS or (state == states.FAILURE and ended.cause == "fail"):
        tell_chord(request)
        return
    elif ended.cause in ("cancel", "expiry"):
        _report_revoked(delivery, _reason(ended, delivery, revoked_at(app, message)))
    elif ended.cause == "timeout":
        request.on_timeout(False, request.time_limits[0] or hard_limit(task))
    else:
        if not task.acks_late or ended.cause == "fail":
            request.acknowledge()
        try:
            raise Fail(ended.message) if ended.cause == "fail" else WorkerLostError(ended.message)
        except (Fail, WorkerLostError):
            request.on_failure(ExceptionInfo())
    if delivery.is_requeued:
        if delivery.has_expired or revoked_at(app, message) or _job_state(app, ended) != "failed":
            _report_revoked(delivery, "expired" if delivery.has_expired else "revoked")
        else:
            app.job(ended.job_id).retry()


def _job_state(app: App, ended: Interruption) -> str | None:
    with suppress(JobNotFound):
        return app.job(ended.job_id).info().state
    return None


def _stand_in(celery_app: Celery, name: str) -> Any:
    """A task with the app's settings, for a job whose task only another worker has."""
    kind: Any = type("UnknownTask", (celery_app.Task,), {"name": name})
    kind.bind(celery_app)
    return kind()


def _reason(ended: Interruption, delivery: Delivery, revoked: int | None) -> str:
    """Celery's word for a cancel. The handler itself cancels a job that it finds revoked or expired."""
    if ended.cause == "expiry" or delivery.has_expired:
        return "expired"
    was_running = ended.started_at is not None and (revoked is None or revoked > ended.started_at)
    return "terminated" if was_running else "revoked"


def _report_revoked(delivery: Delivery, reason: str) -> None:
    request = delivery.request
    task, context = request.task, Context(fields_of(request))
    is_expired, is_terminated = reason == "expired", reason == "terminated"
    task.backend.mark_as_revoked(request.id, reason, request=context, store_result=request.store_errors)
    if context.chain:  # Celery itself would leave the rest of the chain pending
        rest = Context(id=request.id, chain=context.chain)
        error = TaskRevokedError(reason)
        task.backend.mark_as_failure(
            request.id, error, request=rest, store_result=request.store_errors, state=states.REVOKED
        )
    signum = signal.SIGTERM if is_terminated else None
    signals.task_revoked.send(task, request=context, terminated=is_terminated, signum=signum, expired=is_expired)
