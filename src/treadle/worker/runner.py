"""Runs attempts in this process: async handlers on one event loop, and blocking ones in threads."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from treadle.context import AppContext
from treadle.jobs.attempt import StoredOutcome
from treadle.jobs.outcomes import StopReason, read_errors, unstarted
from treadle.model.call_threads import in_own_thread
from treadle.model.exception_trees import release_frames
from treadle.model.logs import flush_logs, has_queued_logs
from treadle.stores.protocol import DEADLINE
from treadle.stores.types import SECOND, Claim, Outcome, State
from treadle.worker.attempt import WorkerAttempt
from treadle.worker.attempt_log import log_outcome
from treadle.worker.batch_attempt import BatchAttempt
from treadle.worker.event_publisher import ENDINGS, EventPublisher
from treadle.worker.executor import AttemptKey, BatchMembers, OutcomeSink, key_of
from treadle.worker.job_variables import job_variables
from treadle.worker.loans import Loans
from treadle.worker.subprocesses import track_subprocesses
from treadle.worker.threads import DaemonThreadPool
from treadle.worker.timeout_timer import TimeoutTimer

R = TypeVar("R", bound="Runner")

_DECLINED_FOR = 5 * SECOND  # its supervisor would otherwise claim it again at once


class Runner:
    """The executor that calls handlers. It starts an attempt for each claim, and gives each outcome to its sink."""

    is_remote = False
    lends_slots = True  # another job can run while a handler waits
    attempt_class = WorkerAttempt
    batch_attempt_class = BatchAttempt

    def __init__(self, context: AppContext, sink: OutcomeSink, concurrency: int, resources: Any) -> None:
        self.context = context
        self.sink = sink
        self.resources = resources
        self.loop = asyncio.get_running_loop()
        self.threads = DaemonThreadPool(concurrency, "treadle-handler")
        self.loans = Loans(sink, concurrency)
        self.publisher = EventPublisher(context, self.loop)
        self._logs_completions = True  # as of the latest jobs to arrive
        self._main_task = asyncio.current_task()
        self._concurrency = concurrency
        self._timer = TimeoutTimer(partial(self.stop, reason="timeout"))
        self._attempts: dict[AttemptKey, WorkerAttempt] = {}
        self._new_variables: Callable[[], Context] = Context

    def open(self, before_lifespan: Context) -> None:
        """Makes the runner ready for jobs. It takes the context variables as they were before the lifespan began."""
        self._new_variables = job_variables(before_lifespan)
        track_subprocesses()
        self.threads.start()

    def capacity(self) -> int:
        return self._concurrency

    def start(self, claims: Sequence[Claim], members: BatchMembers) -> None:
        if on_loop := self._admit(claims, members):
            self.loop.call_soon_threadsafe(self._create_tasks, on_loop)

    def start_from_loop(
        self, claims: Sequence[Claim], members: BatchMembers, stops: Mapping[AttemptKey, StopReason]
    ) -> None:
        """Does what `start` does, when called on the event loop. `stops` has the stops that came before their jobs."""
        on_loop = self._admit(claims, members)
        for key in map(key_of, claims) if stops else ():
            if reason := stops.get(key):
                self.stop(key, reason)
        self._create_tasks(on_loop)

    def stop(self, key: AttemptKey, reason: StopReason) -> None:
        if attempt := self._attempts.get(key):
            attempt.ask_to_stop(reason)

    def find_attempt(self, key: AttemptKey) -> WorkerAttempt | None:
        """The attempt that has this key, if it has yet to end."""
        return self._attempts.get(key)

    @property
    def is_busy(self) -> bool:
        """Whether any attempt has yet to end."""
        return bool(self._attempts)

    @property
    def is_being_cancelled(self) -> bool:
        """Whether the whole loop is being torn down."""
        return bool(self._main_task and self._main_task.cancelling())

    def on_loop_now(self) -> AttemptKey | None:
        """The attempt whose code the event loop is running just now, for another thread to ask."""
        if (running := asyncio.current_task(self.loop)) is None:
            return None
        return next((key for key, each in list(self._attempts.items()) if each.asyncio_task is running), None)

    def run_from_thread(self, pending: Coroutine[Any, Any, Any]) -> Any:
        """Runs a coroutine on the loop for a handler's thread, and waits for its result."""
        return asyncio.run_coroutine_threadsafe(pending, self.loop).result()

    def start_timeout(self, key: AttemptKey, deadline: float) -> None:
        """Has the attempt asked to stop when its time is up."""
        self._timer.set(key, deadline)
        self.sink.timing(key)

    def finish(self, attempt: WorkerAttempt, outcome: Outcome, error: BaseException | None) -> None:
        """Logs an attempt's outcome and gives it to the sink."""
        context, confirm = self.context, None
        if attempt.completed_in_tx:  # the log waits for the store, which alone knows whether the transaction committed
            confirm = partial(self._confirmed, attempt, outcome, error)
        else:
            if outcome.state != "completed" or error is not None or self._logs_completions:
                log_outcome(context.logger, attempt.claim, outcome, None if attempt.stop_reason else error)
            if attempt.on_stored:
                confirm = partial(self._confirmed, attempt, outcome, error)
            elif context.events.listeners and not ENDINGS.isdisjoint(context.events.listeners):
                confirm = partial(self._confirmed, attempt, outcome, None)
        if attempt.observation:
            attempt.observation.close()
        self._attempts.pop(attempt.key, None)
        if attempt.deadline is not None:
            self._timer.clear(attempt.key)
        if error is not None and not attempt.on_stored:
            self._release(error)
        self.sink.finished(outcome, confirm)

    def _release(self, error: BaseException) -> None:
        """Frees what a handler's frames hold, now that its error has been stored and logged."""
        release_frames(error)

    def _confirmed(
        self,
        attempt: WorkerAttempt,
        outcome: Outcome,
        error: BaseException | None,
        key: AttemptKey,
        state: State | None,
    ) -> None:
        """Called with the state that the job took in the store."""
        if attempt.completed_in_tx:
            logged = Outcome(outcome.id, outcome.token, state) if state == "completed" else outcome
            log_outcome(self.context.logger, attempt.claim, logged, None if attempt.stop_reason else error)
        self.publisher.after(attempt.claim, outcome, state)
        if attempt.on_stored:
            self._call_back(partial(self._tell_stored, attempt, outcome, error, state))

    def _call_back(self, callback: Callable[[], object]) -> None:
        """Makes a call that may be slow, in a thread where it holds up no job."""
        self.publisher.call(callback)

    def _tell_stored(
        self, attempt: WorkerAttempt, outcome: Outcome, error: BaseException | None, state: State | None
    ) -> None:
        on_stored, attempt.on_stored = attempt.on_stored, None
        try:
            if on_stored and state:
                on_stored(StoredOutcome(state, read_errors(outcome.errors or attempt.claim.errors), error))
        except BaseException as fault:
            self.context.report(fault)
        if error is not None:
            self._release(error)

    async def close(self) -> None:
        """Ends the runner's threads, once the listeners have heard all that happened."""
        self._timer.close()
        self.threads.close()
        if self.context.events.listeners or self.publisher.has_had_calls:
            await in_own_thread(self.publisher.flush, DEADLINE)
        self.publisher.close()
        if has_queued_logs():
            await in_own_thread(flush_logs)

    def _admit(self, claims: Sequence[Claim], members: BatchMembers) -> list[WorkerAttempt]:
        """Makes an attempt for each claim. It starts those that run in threads, and returns the others."""
        on_loop, in_threads = [], []
        definitions, attempts = self.context.definitions, self._attempts
        self._logs_completions = self.context.logger.is_enabled_for(logging.DEBUG)
        all_need_loop = bool(self.context.async_middleware)
        for claim in claims:
            definition = definitions.get(claim.task)
            if definition is None or (members and not definition.batching and members.get(key_of(claim))):
                self._decline(claim, members)
                continue
            attempt = (
                self.batch_attempt_class(self, claim, members.get(key_of(claim), ()))
                if definition.batching
                else self.attempt_class(self, claim)
            )
            attempts[attempt.key] = attempt
            if definition.is_async or all_need_loop:
                on_loop.append(attempt)
            else:
                in_threads.append(partial(self._new_variables().run, attempt.run_in_thread))
        if in_threads:
            self.threads.submit(in_threads)
        return on_loop

    def _decline(self, claim: Claim, members: BatchMembers) -> None:
        """A child that replaces another imports the code anew, and may find other tasks than its supervisor has."""
        self.context.logger.warning("The task %s has changed since this worker started. Restart it.", claim.task)
        for each in (*members.get(key_of(claim), ()), claim):
            self.sink.finished(unstarted(each)._replace(state="scheduled", delay=_DECLINED_FOR), None)

    def _create_tasks(self, attempts: list[WorkerAttempt]) -> None:
        loop, new_variables = self.loop, self._new_variables
        if loop.get_task_factory() is None:
            for attempt in attempts:
                if sys.version_info >= (3, 12):  # an eager task that never has to wait costs the loop nothing
                    asyncio.Task(attempt.run_on_loop(), loop=loop, context=new_variables(), eager_start=True)
                else:
                    attempt.asyncio_task = asyncio.Task(attempt.run_on_loop(), loop=loop, context=new_variables())
            return
        for attempt in attempts:
            run = attempt.run_on_loop()
            try:
                attempt.asyncio_task = loop.create_task(run, context=new_variables())
            except Exception as error:  # from the task factory of a user's loop
                run.close()
                attempt.has_begun = True
                attempt.end(None, error)


@asynccontextmanager
async def open_runner(
    context: AppContext, sink: OutcomeSink, concurrency: int, kind: Callable[..., R]
) -> AsyncIterator[R]:
    """A runner on the current loop, inside the app's lifespan."""
    async with AsyncExitStack() as stack:
        resources, before_lifespan = None, copy_context()
        if context.lifespan:
            lifespan = context.lifespan()
            if isinstance(lifespan, AbstractAsyncContextManager):
                resources = await stack.enter_async_context(lifespan)
            else:
                resources = stack.enter_context(lifespan)
        runner = kind(context, sink, concurrency, resources)
        stack.push_async_callback(runner.close)
        runner.open(before_lifespan)
        yield runner
