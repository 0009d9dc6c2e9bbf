"""One delivery of a message to a worker."""

import socket
from datetime import UTC, datetime
from typing import Any

from celery import Celery, states
from kombu.utils.imports import symbol_by_name

from treadle.contrib.celery.messages import Message


class Delivery:
    """A task's own Request for a message. It notes whether Celery asks the broker to deliver the message again."""

    def __init__(self, celery_app: Celery, task: Any, message: Message) -> None:
        self.is_requeued = False
        self.request = symbol_by_name(task.Request)(
            message.received(celery_app),
            app=celery_app,
            task=task,
            hostname=f"celery@{socket.gethostname()}",
            on_reject=self._on_reject,
        )

    @property
    def has_expired(self) -> bool:
        """Whether the message's `expires` has passed."""
        return bool(self.request.expires and self.request.expires < datetime.now(UTC))

    def _on_reject(self, logger: object, errors: object, requeue: bool) -> None:
        self.is_requeued = requeue


def fail_unread(celery_app: Celery, message: Message, error: BaseException) -> None:
    """Stores the failure of a message whose body cannot be read, and whose errbacks and chord are thus unknown."""
    celery_app.backend.mark_as_failure(message.id, error)


def tell_chord(request: Any) -> None:
    """Gives the task's stored result to its chord, for a task that may have ended between storing it and doing so."""
    backend = request.task.backend
    if request.chord and (meta := backend.get_task_meta(request.id))["status"] in states.READY_STATES:
        backend.on_chord_part_return(request, meta["status"], meta["result"])


def fields_of(request: Any) -> dict[str, Any]:
    """The fields of what a task sees as `self.request`, from one of Celery's worker requests."""
    _, _, callbacks = request.message.payload
    return {**request.request_dict, **(callbacks or {}), "is_eager": False}
