"""Telling the app's listeners about attempts."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.context import AppContext
from treadle.events import EventKind
from treadle.jobs.info import JobInfo
from treadle.stores.types import Claim, Outcome, State
from treadle.worker.threads import DaemonThreadPool

ENDINGS: frozenset[EventKind] = frozenset({"completed", "retrying", "failed", "cancelled"})


class EventPublisher:
    """Emits events in order, from a thread of its own, so that a slow listener holds up no job."""

    def __init__(self, context: AppContext, loop: asyncio.AbstractEventLoop) -> None:
        self._context = context
        self._loop = loop
        self._thread = DaemonThreadPool(1, "treadle-events")
        self.has_had_calls = False

    def during(self, kind: EventKind, claim: Claim, progress: str | None = None) -> None:
        """Queues an event of an attempt that is still running."""
        if kind in self._context.events.listeners:
            as_it_was = {
                "state": "running",
                "errors": claim.errors,
                "progress": progress,
                "result": None,
                "finished_at": None,
            }
            self._thread.submit([partial(self._emit, kind, claim, as_it_was)])

    def after(self, claim: Claim, outcome: Outcome, state: State | None) -> None:
        """Queues the event for the state that the store gave the job, if that state has one."""
        if state in ENDINGS and state in self._context.events.listeners:
            as_it_was: dict[str, Any] = {"state": state}
            if state == "retrying":
                as_it_was |= {"errors": outcome.errors or claim.errors, "result": None, "finished_at": None}
            self._thread.submit([partial(self._emit, state, claim, as_it_was)])

    def call(self, callback: Callable[[], object]) -> None:
        """Queues a call among the events."""
        self.has_had_calls = True
        self._thread.submit([callback])

    def flush(self, timeout: float | None) -> None:
        """Waits until the events that are queued have been emitted."""
        emitted = threading.Event()
        self._thread.submit([emitted.set])
        emitted.wait(timeout and min(timeout, threading.TIMEOUT_MAX))

    def close(self) -> None:
        """Ends the thread, after the events that are queued."""
        self._thread.close()

    def _emit(self, kind: EventKind, claim: Claim, as_it_was: dict[str, Any]) -> None:
        """The job may have moved on by now, so the fields in `as_it_was` override those that are read."""
        try:
            if job := self._context.store.get([claim.id]).get(claim.id):
                info: JobInfo[Any] = JobInfo(
                    job._replace(attempt=claim.attempt, **as_it_was), store=self._context.store
                )
                self._context.events.emit(kind, info, self._loop)
        except BaseException as error:
            self._context.report(error)
