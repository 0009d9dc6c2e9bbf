"""Keeps an outage of the store from failing a running task. On SQLite, any long transaction is such an outage."""

import time
from collections.abc import Callable
from typing import TypeVar

from treadle import App, StoreUnavailable
from treadle.contrib.celery.stopping import is_in_task, refuse_if_stopped
from treadle.extensions import joins_transaction

T = TypeVar("T")

_PAUSE = 1.0
_PATIENCE = 900.0  # seconds; limited, since the task itself may hold SQLite's lock on a connection of its own


def despite_outage(app: App, call: Callable[[], T]) -> T:
    """Makes a call that is safe to repeat. In a task, it tries again while the store is unavailable."""
    ends = time.monotonic() + _PATIENCE
    while True:
        try:
            return call()
        except StoreUnavailable as error:
            if not is_in_task() or joins_transaction(app) or time.monotonic() >= ends:
                raise
            app.logger.warning("A Celery task is waiting for the store: %s", error)
        time.sleep(_PAUSE)
        refuse_if_stopped()
