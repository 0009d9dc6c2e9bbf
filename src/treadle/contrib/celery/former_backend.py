"""The backend that `result_backend` names, which keeps serving a project for as long as the setting stays."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery import Celery, states
from celery.app.backends import by_url
from celery.backends.base import BaseKeyValueStoreBackend, DisabledBackend
from celery.backends.rpc import RPCBackend

from treadle import App

_PAUSE_AFTER_FAULT = 30.0


class FormerBackend:
    """Reads what Celery's own workers stored, and copies states to a backend that has tables for people to read.

    A fault here is logged and fails no task, since Treadle's store has the result.
    """

    def __init__(self, celery_app: Celery, app: App) -> None:
        self._celery_app = celery_app
        self._logger = app.logger
        self._reads_from = 0.0

    def task_meta(self, task_id: str) -> dict[str, Any] | None:
        """The task's state there, if it has one."""
        meta = self._read(lambda backend: backend.get_task_meta(task_id, cache=False))
        return meta if meta and meta["status"] != states.PENDING else None

    def group_meta(self, group_id: str) -> dict[str, Any] | None:
        """The group that is saved there, if any."""
        return self._read(lambda backend: backend.get_group_meta(group_id, cache=False))

    def copy(self, write: Callable[[Any], object]) -> None:
        """Repeats a write there, unless it is a key-value backend such as Redis, which only Celery reads."""
        try:
            if self._backend and not isinstance(self._backend, BaseKeyValueStoreBackend):
                write(self._backend)
        except Exception:
            self._logger.exception("Could not copy a Celery result to the backend that result_backend names")

    def delete(self, delete: Callable[[Any], object]) -> None:
        """Repeats a deletion there, so that a later read does not bring the result back."""
        try:
            if self._backend:
                delete(self._backend)
        except Exception:
            self._logger.exception("Could not delete a Celery result from the backend that result_backend names")

    @cached_property
    def _backend(self) -> Any:
        """None for rpc://, whose results are messages on the broker."""
        cls, url = by_url(self._celery_app.conf.result_backend, self._celery_app.loader)
        return None if issubclass(cls, DisabledBackend | RPCBackend) else cls(app=self._celery_app, url=url)

    def _read(self, read: Callable[[Any], dict[str, Any] | None]) -> dict[str, Any] | None:
        if time.monotonic() < self._reads_from:
            return None
        try:
            return read(self._backend) if self._backend else None
        except Exception as error:
            self._reads_from = time.monotonic() + _PAUSE_AFTER_FAULT
            advice = "Remove the setting once its results are not needed."
            self._logger.warning("Could not read the backend that result_backend names: %r. %s", error, advice)
            return None
