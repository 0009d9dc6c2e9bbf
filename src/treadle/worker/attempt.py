"""A worker's attempt at one job: calling its handler, and turning what happened into an outcome."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack
from contextvars import copy_context
from typing import Any, Protocol

from treadle.context import AppContext
from treadle.jobs import outcomes
from treadle.jobs.attempt import CURRENT, Attempt, Notice
from treadle.jobs.log_capture import capture_logs
from treadle.jobs.log_writer import LogWriter
from treadle.jobs.observers import OBSERVERS, observe_attempt
from treadle.jobs.outcomes import StopReason
from treadle.jobs.running import HANDLE, current_job
from treadle.jobs.spec import read_spec
from treadle.model.call_threads import in_own_thread
from treadle.model.errors import StoreUnavailable
from treadle.stores.types import SECOND, Claim, Micros, Outcome, Progress, StoredJob
from treadle.tasks.handler import Arranged
from treadle.worker.attempt_middleware import enter_async_middleware, enter_middleware
from treadle.worker.attempt_outcome import outcome_of
from treadle.worker.event_publisher import EventPublisher
from treadle.worker.executor import AttemptKey, OutcomeSink, key_of
from treadle.worker.forks import exit_fork
from treadle.worker.loans import Loans
from treadle.worker.providers import call_handler
from treadle.worker.subprocesses import Subprocesses
from treadle.worker.threads import DaemonThreadPool

_RETRY_SECONDS = 0.25
TIME_TO_RETURN = 0.5  # seconds that an async handler in `await_for_stop` gets, before it is cancelled


class AttemptHost(Protocol):
    """What an attempt needs of the Runner that started it."""

    context: AppContext
    resources: Any
    loop: asyncio.AbstractEventLoop
    threads: DaemonThreadPool
    sink: OutcomeSink
    loans: Loans
    lends_slots: bool
    publisher: EventPublisher

    @property
    def is_being_cancelled(self) -> bool:
        """Whether the whole loop is being torn down."""

    def find_attempt(self, key: AttemptKey) -> "WorkerAttempt | None":
        """The attempt that has this key, if it has yet to end."""

    def run_from_thread(self, pending: Coroutine[Any, Any, Any]) -> Any:
        """Runs a coroutine for a handler's thread, and waits for its result."""

    def start_timeout(self, key: AttemptKey, deadline: float) -> None:
        """Has the attempt asked to stop when its time is up."""

    def finish(self, attempt: "WorkerAttempt", outcome: Outcome, error: BaseException | None) -> None:
        """Takes the attempt's one outcome, and what its handler raised."""


class _Ending:
    """What a call in another thread returned or raised.

    A future would lose a falsy exception, and a task that raised SystemExit would end the loop.
    """

    def __init__(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value = value
        self._errors = [] if error is None else [error]

    @property
    def error(self) -> BaseException | None:
        """The error, until `unwrap` has raised it."""
        return self._errors[0] if self._errors else None

    def unwrap(self) -> Any:
        """Returns the value, or lets go of the error and raises it."""
        if self._errors:
            raise self._errors.pop()
        return self._value


class WorkerAttempt(Attempt):
    """Runs a handler through the middleware, in a thread or on the loop, and gives its host exactly one outcome."""

    can_wait = True
    _offloaded: set[Future[Any]] | None = None  # the unfinished calls that an async handler has sent to threads
    subprocesses: Subprocesses | None = None  # set when the handler starts its first
    has_begun = False
    observation: ExitStack | None = None  # the host closes it, once the observers know of any error
    _cancellable: "asyncio.Task[Any] | None" = None  # the task that is running the handler's coroutine
    _is_completing = False  # the handler is recording its own outcome, so the job's leaving is no lost lease

    def __init__(self, host: AttemptHost, claim: Claim) -> None:
        self.context = context = host.context
        self.definition = context.definitions[claim.task]
        self.claim = claim
        self.key = key_of(claim)
        self.resources = host.resources
        self._host = host
        self._spec = read_spec(claim.spec)

    def run_in_thread(self) -> None:
        """The whole attempt, for a blocking handler."""
        value = error = None
        try:
            if self._begin():
                value = self._call_blocking()
        except BaseException as caught:
            error = caught
        if self.is_in_fork:
            exit_fork(error)
        if self.log and (log := self._close_log()):
            log.flush(self.deadline)
        self.end(value, error)
        del error  # its traceback holds this frame

    async def run_on_loop(self) -> None:
        """The whole attempt, for an async handler, or for any handler under async middleware."""
        value = error = None
        context = self.context
        try:
            self.asyncio_task = self.asyncio_task or asyncio.current_task(self._host.loop)
            if self.definition.is_async:
                self._cancellable = self.asyncio_task
            if not self._begin():
                pass
            elif context.async_middleware or context.sync_middleware:
                value = await self._call_through_middleware()
            else:
                value = await self._call()
        except BaseException as caught:
            error = caught
        if self.is_in_fork:
            exit_fork(error)
        self._cancellable = None
        if isinstance(error, asyncio.CancelledError) and self._host.is_being_cancelled:
            self.stop_reason = self.stop_reason or "shutdown"
        try:
            if self.subprocesses or self._offloaded:
                await self._outlast_own_work()
            if self.uncommitted_steps:
                error = await in_own_thread(self._check_last_steps, error)
            if self.output:
                error = await in_own_thread(self._close_output, error)
            if self.log and (log := self._close_log()):
                await in_own_thread(log.flush, self.deadline)
        finally:
            self.end(value, error)
            del error  # its traceback holds this frame

    def timeout(self) -> Micros | None:
        """How long the handler may run."""
        return self._spec.timeout

    def announce_start(self) -> None:
        """Tells the listeners that the job has started."""
        self._host.publisher.during("started", self.claim)

    def checked_args(self) -> Mapping[str, Any]:
        """The arguments to call the handler with. It raises for a job that must not run."""
        if self._spec.corrupt:
            raise outcomes.Fail(f"Its stored options are corrupt: {self.claim.spec!r:.200}")
        if self._spec.app != self.context.name:
            self.check_app(self._spec.app)
        return self.args

    def end(self, value: Any, error: BaseException | None) -> None:
        """Turns what the handler returned or raised into the outcome, and hands that to the host."""
        self.asyncio_task = None
        if self.subprocesses or (self.deadline is not None and time.monotonic() >= self.deadline):
            self._wait_for_subprocesses()
        self.has_ended = True
        if self.uncommitted_steps:
            error = self._check_last_steps(error)
        if self.output:
            error = self._close_output(error)
        try:
            if self._is_settled:
                outcome = Outcome(*self.key, "completed")  # the store has it already, and this changes nothing
            elif self.has_begun:
                outcome = outcome_of(self, value, error, had_arguments=self._args is not None)
            else:
                outcome = outcomes.unstarted(self.claim)
        except BaseException as unreadable:
            # The stored job is corrupt, or its result or error broke when read. It must fail, and not stop the worker.
            claim = self.claim._replace(errors=None)
            outcome = outcomes.raised(claim, self.context.local_now(), unreadable, retry=False)
        if outcome.errors:
            outcome = outcomes.with_start(outcome, self.started_at)
        if self.failed_steps:
            self.failed_steps = None  # their tracebacks hold this attempt
        self._args = None  # a timer or a pooled connection that the handler made keeps its context, and so this attempt
        if self.gather_error is not None:
            self.gather_error = None  # its traceback holds this attempt
        self._host.finish(self, outcome, error)

    def ask_to_stop(self, reason: StopReason) -> None:
        """Tells the handler to stop, and cancels it if it is async."""
        if self.stop_reason or (reason == "lost" and self._is_completing):
            return
        delay = TIME_TO_RETURN if self._stop_callbacks else 0
        if reason == "timeout":
            self._host.publisher.during("timeout", self.claim, self._latest_progress)
        self.stop_reason = reason
        self._terminate_subprocesses()  # before the handler can end one, and so orphan its descendants
        super().ask_to_stop(reason)
        if not (loop := self._host.loop).is_closed():
            loop.call_soon_threadsafe(loop.call_later, delay, self._cancel_task)

    def report_progress(self, progress: str) -> None:
        """Sends the progress on, for the worker's next heartbeat."""
        if progress != self._latest_progress:
            self._latest_progress = progress
            self._host.sink.progressed(Progress(self.claim.id, self.claim.token, progress))
            self._host.publisher.during("progress", self.claim, progress)

    def raise_if_stopped(self) -> None:
        if self.stop_reason and self._is_running:
            raise asyncio.CancelledError(f"The job was asked to stop ({self.stop_reason}).")

    def note_offloaded(self, call: Future[Any]) -> None:
        """Keeps the call until it ends, since cancelling the handler that awaits it leaves its thread running."""
        if self.asyncio_task:
            if self._offloaded is None:
                self._offloaded = set()
            self._offloaded.add(call)
            call.add_done_callback(self._offloaded.discard)

    @property
    def can_wait_in_place(self) -> bool:
        """False if a crash during the wait would fail the job, or if a suspension would do more than free the slot.

        A suspension gives back permits and an isolated job's process, starts a timeout anew, and ends middleware and
        providers, which may commit.
        """
        if self.claim.attempt >= read_spec(self.claim.spec).attempts:
            return False
        context, definition = self.context, self.definition
        queue = context.queues.get(self.claim.queue)
        holds_more = definition.limits or (queue and queue.limits) or definition.isolated or self.deadline is not None
        is_surrounded = context.sync_middleware or context.async_middleware or definition.handler.providers
        return self._host.lends_slots and not (holds_more or is_surrounded)

    def lend_slot(self, awaited: StoredJob) -> None:
        if self._is_running:
            self._host.loans.lend(self.key, awaited, self._host.threads)

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        self._host.sink.ask_for_notices(ids, on_notice)

    def retake_slot(self) -> Future[None] | None:
        slot = self._host.loans.retake(self.key)
        return slot if self._is_running else None

    @property
    def _is_running(self) -> bool:
        """False for a thread or task that has outlived the attempt, and perhaps the worker that would answer it."""
        return self._host.find_attempt(self.key) is self

    def _begin(self) -> bool:
        """False if the attempt was asked to stop before its handler could start."""
        if self.stop_reason:
            return False
        self.has_begun = True
        self.started_at = self.context.local_now()
        CURRENT.set(self)
        HANDLE.set([])
        if self.definition.keeps_logs:
            capture_logs()
            self.log = LogWriter(self.context, self.batch or [self.claim])
        if OBSERVERS:
            self.observation = observe_attempt(self.context.logger, current_job())
        if timeout := self.timeout():
            _ = self.definition.manifest  # loading the task's types is no part of the handler's time
            self.deadline = deadline = time.monotonic() + timeout / SECOND
            self._host.start_timeout(self.key, deadline)
        if self.context.events.listeners:
            self.announce_start()
        return True

    def _call(self) -> Any:
        handler = self.definition.handler
        if handler.is_plain:
            return handler.fn(**self.checked_args())
        return self._call_with(handler.arrange(self.checked_args(), self._spec.positional))

    def _call_with(self, arguments: Arranged) -> Any:
        return call_handler(self, arguments, self._host.threads, self._awaited)

    def _call_blocking(self) -> Any:
        if not self.context.sync_middleware:
            return self._awaited(self._call())
        with enter_middleware(self):
            return self._awaited(self._call())
        return None  # a middleware swallowed the error

    def _awaited(self, value: Any) -> Any:
        """Runs the coroutine that a plain decorator around an async function hands back."""
        if not inspect.iscoroutine(value):
            return value

        async def cancellably() -> _Ending:
            self._cancellable = asyncio.current_task()
            try:
                return _Ending(await value)
            except BaseException as error:
                return _Ending(error=error)
            finally:
                self._cancellable = None

        return self._host.run_from_thread(cancellably()).unwrap()

    async def _call_through_middleware(self) -> Any:
        async with AsyncExitStack() as stack:
            await enter_async_middleware(self, stack)
            if not self.definition.is_async:
                return (await asyncio.wrap_future(self._call_in_a_thread())).unwrap()
            with enter_middleware(self):
                return await self._call()
        return None  # a middleware swallowed the error

    def _call_in_a_thread(self) -> Future[_Ending]:
        future: Future[_Ending] = Future()
        future.set_running_or_notify_cancel()
        variables = copy_context()

        def call() -> None:
            try:
                future.set_result(_Ending(variables.run(self._call_blocking)))
            except StopIteration as error:  # a coroutine cannot raise a StopIteration
                future.set_result(_Ending(error=RuntimeError(f"The handler raised {error!r}")))
            except BaseException as error:
                future.set_result(_Ending(error=error))
            if self.is_in_fork:
                exit_fork(future.result().error)

        self._host.threads.submit([call])
        return future

    async def _outlast_own_work(self) -> None:
        """If the attempt was asked to stop, waits for its threads and subprocesses, or a retry would overlap them."""
        self._check_deadline()
        while self.stop_reason and self._offloaded:
            await asyncio.sleep(0.01)
        if self.stop_reason and self.subprocesses:
            self.subprocesses.terminate()
            while not self.subprocesses.have_ended:
                await asyncio.sleep(0.01)

    def _check_last_steps(self, error: BaseException | None) -> BaseException | None:
        """Returns the handler's error, or else one for a step that has not committed. It waits out an outage."""
        steps, self.uncommitted_steps = self.uncommitted_steps, None
        while steps and not self.completed_in_tx and self.stop_reason not in ("lost", "shutdown"):
            try:
                steps.check_committed(self.context.store)
            except StoreUnavailable as outage:
                self.context.report(outage)
                time.sleep(_RETRY_SECONDS)
            except Exception as uncommitted:
                if error is None or self.suspension:
                    self.suspension = None
                    return uncommitted
                break
        return error

    def _close_output(self, error: BaseException | None) -> BaseException | None:
        """Stores the last of the output. Returns the handler's error, or else any that kept the output unstored."""
        self.has_ended = True
        output, self.output = self.output, None
        try:
            if output:
                output.close()
        except Exception as unstored:
            return unstored if error is None else error
        return error

    def _close_log(self) -> LogWriter | None:
        """Ends the log, and returns it if it has lines that are yet to be stored."""
        log, self.log = self.log, None
        return log if log and log.close() else None

    def _wait_for_subprocesses(self) -> None:
        """If the attempt was asked to stop or has timed out, ends those too that it has started since then."""
        self._check_deadline()
        if self.stop_reason and self.subprocesses:
            self.subprocesses.terminate()
            self.subprocesses.wait()

    def _terminate_subprocesses(self) -> None:
        if self.subprocesses:
            self.subprocesses.terminate()

    def _check_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            self.ask_to_stop("timeout")  # the timer's thread cannot run while a C call holds the GIL

    def _cancel_task(self) -> None:
        if self._cancellable:
            self._cancellable.cancel()
        elif self.asyncio_task and self.asyncio_task.cancelled():  # before its first step, so it will never call `end`
            self.end(None, None)

    def _completion(self, result: Any) -> Outcome:
        outcome = super()._completion(result)
        self._is_completing = True
        self._host.sink.completing(self.key)
        return outcome

    def _settle(self, outcome: Outcome) -> None:
        if self._latest_progress:  # the report may still be on its way, and would be refused after the outcome
            self._write_progress(self._latest_progress)
        super()._settle(outcome)
