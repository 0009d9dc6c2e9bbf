"""Runs attempts as a worker does, but one at a time and in the caller's thread."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from treadle.context import AppContext
from treadle.jobs.attempt import CURRENT, Notice
from treadle.stores.types import Outcome, Progress
from treadle.worker.attempt import WorkerAttempt
from treadle.worker.executor import AttemptKey, Confirm, Loan, LoanAnswer, OutcomeSink
from treadle.worker.runner import Runner
from treadle.worker.running_loop import outside_the_loop
from treadle.worker.threads import DaemonThreadPool


def run_on_new_loop(main: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine. Unlike `asyncio.run`, it leaves alone any loop that the test has set or is running."""
    with outside_the_loop(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(main)


class _ThisThread(DaemonThreadPool):
    """A pool that makes each call at once, in the caller's thread."""

    def submit(self, calls: Sequence[Callable[[], object]]) -> None:
        with outside_the_loop():
            for call in calls:
                call()

    def extra_thread(self, name: str) -> DaemonThreadPool:
        return self


class InlineSink:
    """Collects outcomes, and writes progress at once so that a test can watch it."""

    def __init__(self, write_progress: Callable[[Sequence[Progress]], object]) -> None:
        self.outcomes: asyncio.Queue[tuple[Outcome, Confirm | None]] = asyncio.Queue()
        self._write_progress = write_progress

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        self.outcomes.put_nowait((outcome, confirm))

    def progressed(self, progress: Progress) -> None:
        self._write_progress([progress])

    def timing(self, key: AttemptKey) -> None:
        pass

    def completing(self, key: AttemptKey) -> None:
        pass

    def lend(self, loan: Loan, on_answer: Callable[[LoanAnswer], object]) -> None:
        on_answer("kept")

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        on_slot()

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        for id in ids:
            on_notice(Notice(id))


class InlineRunner(Runner):
    """A runner that starts no thread for a handler."""

    lends_slots = False

    def __init__(self, context: AppContext, sink: OutcomeSink, concurrency: int, resources: Any) -> None:
        super().__init__(context, sink, concurrency, resources)
        self.threads = _ThisThread(0, "")
        self.errors: dict[str, BaseException] = {}  # by job id
        self._spare_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def open(self, before_lifespan: Context) -> None:
        """Lets jobs see all the test's context variables, as a call would. They run one at a time."""
        super().open(before_lifespan)
        variables = copy_context()
        variables.run(CURRENT.set, None)
        self._new_variables = variables.copy

    def finish(self, attempt: WorkerAttempt, outcome: Outcome, error: BaseException | None) -> None:
        """Keeps the handler's error, for the sandbox to raise again."""
        if error is not None:
            self.errors[outcome.id] = error
        super().finish(attempt, outcome, error)

    def _call_back(self, callback: Callable[[], object]) -> None:
        """Calls in the test's thread, where its transaction is."""
        self.threads.submit([partial(self._new_variables().run, callback)])

    def _release(self, error: BaseException) -> None:
        """Keeps the frames whole, for the test's debugger."""

    def run_from_thread(self, pending: Coroutine[Any, Any, Any]) -> Any:
        """Runs the coroutine on a second loop, since the runner's own is waiting for this handler."""
        with outside_the_loop():
            return self._spare_loop.run(pending, context=copy_context())

    async def close(self) -> None:
        """Closes the second loop too."""
        with outside_the_loop():
            self._spare_loop.close()
        await super().close()
