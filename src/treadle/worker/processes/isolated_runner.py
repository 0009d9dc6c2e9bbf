"""Runs one attempt at a time, on the main thread of an isolated child."""

import asyncio
import inspect
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, cast

from treadle.context import AppContext
from treadle.jobs.outcomes import StopReason
from treadle.stores.types import Outcome, State
from treadle.worker.attempt import TIME_TO_RETURN, WorkerAttempt
from treadle.worker.batch_attempt import BatchAttempt
from treadle.worker.executor import AttemptKey, OutcomeSink
from treadle.worker.processes.interrupter import Interrupter, await_interruptibly, call_interruptibly
from treadle.worker.processes.main_thread import MainThread
from treadle.worker.processes.signal_state import SignalState
from treadle.worker.runner import Runner
from treadle.worker.threads import start_thread

_RETRY_SECONDS = 0.02  # between tries to interrupt a handler that is in a call of Treadle's
_TIME_FOR_CALLBACKS = 5  # seconds that a job waits for the `on_stored` of the one before
_TIME_TO_AWAIT = 0.1  # seconds that an async handler gets to reach an `await`, where it can be cancelled


class _IsolatedAttempt(WorkerAttempt):
    """An attempt whose handler gets CancelledError when it is asked to stop, even in a blocking call."""

    _is_interrupt_planned = _is_interrupt_due = False
    _is_told = False  # the handler has had its CancelledError, or has ended

    @property
    def _runner(self) -> "IsolatedRunner":
        return cast(IsolatedRunner, self._host)

    async def run_on_loop(self) -> None:
        """Lets the `on_stored` of earlier jobs run first, since this job may kill the process."""
        await self._runner.wait_for_callbacks()
        await super().run_on_loop()

    def ask_to_stop(self, reason: StopReason) -> None:
        """Tells the handler to stop, and then interrupts it."""
        delay = (TIME_TO_RETURN if self._stop_callbacks else 0) + (_TIME_TO_AWAIT if self._cancellable else 0)
        super().ask_to_stop(reason)
        if self.stop_reason and not self._is_interrupt_planned:
            self._is_interrupt_planned = True
            start_thread("treadle-interrupt", lambda: self._interrupt(delay))

    def end(self, value: Any, error: BaseException | None) -> None:
        """Undoes what the job did to the process's signals, and then ends as any attempt does."""
        self._is_told = True
        self._runner.signals.restore()
        super().end(value, error)

    def raise_if_stopped(self) -> None:
        """Leaves that to the interrupter, which raises only once."""

    def _call(self) -> Any:
        self._runner.interrupter.watch(self._take_error)
        value = call_interruptibly(super()._call)
        return await_interruptibly(value) if inspect.iscoroutine(value) else value

    def _call_blocking(self) -> Any:
        with self._runner.main_thread.blocked():
            try:
                return super()._call_blocking()
            finally:
                self._runner.signals.restore()  # at once, or an alarm could ring in Treadle's code

    def _cancel_task(self) -> None:
        if self._cancellable:
            if self._is_told:  # a second CancelledError would cut its clean-up short
                return
            self._tell()
        super()._cancel_task()

    def _terminate_subprocesses(self) -> None:
        """Leaves that to `_tell`. A handler that its subprocess's end woke would be interrupted in its clean-up."""

    def _tell(self) -> None:
        self._is_told = True
        super()._terminate_subprocesses()

    def _interrupt(self, delay: float) -> None:
        time.sleep(delay)
        self._is_interrupt_due = True
        while not self._is_told:
            self._runner.interrupter.send()
            time.sleep(_RETRY_SECONDS)

    def _take_error(self) -> BaseException | None:
        if self._is_told or not self._is_interrupt_due:
            return None
        self._tell()
        return asyncio.CancelledError(f"The job was asked to stop ({self.stop_reason}).")


class _IsolatedBatchAttempt(_IsolatedAttempt, BatchAttempt):
    """The same, for a batch handler."""


class IsolatedRunner(Runner):
    """A runner that calls blocking handlers on the main thread too, and resets the signals after each job."""

    attempt_class = _IsolatedAttempt
    batch_attempt_class = _IsolatedBatchAttempt

    def __init__(
        self, main_thread: MainThread, context: AppContext, sink: OutcomeSink, concurrency: int, resources: Any
    ) -> None:
        super().__init__(context, sink, concurrency, resources)
        self.threads = self.main_thread = main_thread
        self.interrupter = Interrupter()
        self.interrupter.watch(lambda: None)
        self.signals = SignalState(self.loop)
        self._callbacks: dict[AttemptKey, Future[None]] = {}  # for each `on_stored` that has yet to return

    def finish(self, attempt: WorkerAttempt, outcome: Outcome, error: BaseException | None) -> None:
        """Notes that the attempt's `on_stored` is to come, and then finishes as any runner does."""
        if attempt.on_stored:
            self._callbacks[attempt.key] = Future()
        super().finish(attempt, outcome, error)

    async def wait_for_callbacks(self) -> None:
        """Waits, for a few seconds at most, until each finished attempt's `on_stored` has returned."""
        if pending := list(self._callbacks.values()):
            await asyncio.wait([asyncio.wrap_future(each) for each in pending], timeout=_TIME_FOR_CALLBACKS)

    def _tell_stored(
        self, attempt: WorkerAttempt, outcome: Outcome, error: BaseException | None, state: State | None
    ) -> None:
        super()._tell_stored(attempt, outcome, error, state)
        self._callbacks.pop(attempt.key).set_result(None)

    def run_from_thread(self, pending: Coroutine[Any, Any, Any]) -> Any:
        """Runs a coroutine that a blocking handler returned, on the main thread."""
        return self.main_thread.run_while_blocked(pending)
