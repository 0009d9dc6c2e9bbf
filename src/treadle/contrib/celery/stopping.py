"""Drops what a task does after its hard limit or a terminate, when Celery would have killed its process."""

import asyncio
import threading
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from treadle import current_job
from treadle.contrib.celery.messages import META
from treadle.extensions import call_interruptibly

_lock = threading.Lock()


def is_in_task() -> bool:
    """Whether the caller is in the job of a Celery task."""
    with suppress(LookupError):  # outside a job
        return META.items() <= current_job().meta.items()
    return False


def refuse_if_stopped() -> None:
    """Raises in the job of a Celery task that was asked to stop."""
    if is_in_task() and current_job().stopping:
        raise asyncio.CancelledError("The task was asked to stop, so it sends no task and stores no result.")


def drop_late_outcomes(task: Any) -> None:
    """Keeps what a stopped task returns or raises from Celery's tracer, which would store it and call back.

    The tracer has no hook at that point, so this wraps `run`, as Celery's own `autoretry_for` does.
    """
    with _lock:
        if not vars(task).get("_drops_late_outcomes"):
            vars(task).update(run=_guarded(task, task.run), _drops_late_outcomes=True)


def _guarded(task: Any, run: Any) -> Any:
    @wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        is_nested = task.request.called_directly or task.request.is_eager  # as from a `finally` block
        try:
            result = call_interruptibly(partial(run, *args, **kwargs))
        except Exception:
            if not is_nested:
                refuse_if_stopped()
            raise
        if not is_nested:
            refuse_if_stopped()
        return result

    return guarded
