"""Holds back a retry or a replacement that a task sends inside a transaction, until the task has ended.

`self.retry` and `self.replace` raise. That rolls the transaction back, and would take their messages with it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery._state import pop_current_task, push_current_task
from celery.exceptions import Ignore

from treadle import App
from treadle.extensions import is_in_transaction

_held: ContextVar[list[Callable[[], object]] | None] = ContextVar("treadle_celery_held_sends", default=None)


@contextmanager
def holding_sends(app: App, task: Any) -> Iterator[None]:
    """Makes the sends that the block's run of the task has held, once the block has ended."""
    if "on_replace" not in vars(task):
        task.on_replace = partial(_on_replace, app, task)
    held: list[Callable[[], object]] = []
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
    for send in held:
        send()


def hold(app: App, send: Callable[[], object]) -> bool:
    """Keeps `send` for the end of the running task, if that is inside a transaction. Returns whether it did."""
    if (held := _held.get()) is None or not is_in_transaction(app):
        return False
    held.append(send)
    return True


def _on_replace(app: App, task: Any, replacement: Any) -> Any:
    """Holds a replacement whole, since a chord's records would be rolled back as its messages would."""
    if not task.request.is_eager and hold(app, partial(_replace, task, task.request, replacement)):
        raise Ignore("Replaced by new task")
    return type(task).on_replace(task, replacement)


def _replace(task: Any, request: Any, replacement: Any) -> None:
    """Sends a replacement as the running task, from which Celery takes its parent's id and priority."""
    push_current_task(task)
    task.request_stack.push(request)
    try:
        with suppress(Ignore):
            type(task).on_replace(task, replacement)
    finally:
        task.request_stack.pop()
        pop_current_task()
