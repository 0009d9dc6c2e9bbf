"""RunningJob: a job as its handler sees it."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, Literal, ParamSpec, Self, TypeVar, cast, overload

from treadle.enqueue.call import Call
from treadle.jobs.attempt import CURRENT, Attempt
from treadle.jobs.spec import read_spec
from treadle.model.asynchronous import async_version
from treadle.model.backoff import Backoff
from treadle.model.call_threads import in_thread
from treadle.model.errors import InvalidOption, TreadleError
from treadle.model.stored import to_text
from treadle.model.times import Duration, to_datetime, to_micros, to_seconds
from treadle.workflows.gather import Gather
from treadle.workflows.signals import Signal
from treadle.workflows.step_attempts import StepAttempts
from treadle.workflows.step_call import Step
from treadle.workflows.step_options import StepOptions
from treadle.workflows.step_transaction import StepTransaction, aprepare_in, prepare_in
from treadle.workflows.steps import StepError, StepLog, Suspended
from treadle.workflows.undo import undo
from treadle.workflows.wait import wait

P = ParamSpec("P")
T = TypeVar("T")
AsyncMethod = TypeVar("AsyncMethod", bound=Callable[..., Awaitable[Any]])

_LONGEST_MESSAGE = 1000

# The current attempt's handle, in a list that is empty until a user asks for it, and that copies of the context share.
# If the attempt held its handle, the two would keep each other and the job's arguments alive until a full collection.
HANDLE: ContextVar[list["RunningJob"]] = ContextVar("treadle.handle")


class NoCurrentJob(TreadleError, RuntimeError, LookupError):
    """`current_job` was called outside a handler."""


def _lets_steps_end(method: AsyncMethod) -> AsyncMethod:
    """Has an async method that suspends the attempt unwind only once the steps of other tasks have ended."""

    @wraps(method)
    async def call(job: "RunningJob", /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await method(job, *args, **kwargs)
        except Suspended:
            await job._steps.let_steps_end()
            raise

    return cast(AsyncMethod, call)


class RunningJob:
    """The job that a handler is running, or that `fetch` claimed: its details, its progress and its durable steps."""

    resources: Any = None  # what the app's lifespan yielded
    _step_options = StepOptions()

    def __init__(self, attempt: Attempt) -> None:
        self.resources = attempt.resources
        self._attempt = attempt
        self._steps = StepLog(attempt)

    @property
    def id(self) -> str:
        """The job's id."""
        return self._attempt.claim.id

    @property
    def task(self) -> str:
        """The name of the job's task."""
        return self._attempt.claim.task

    @property
    def queue(self) -> str:
        """The queue that the job was claimed from."""
        return self._attempt.claim.queue

    @property
    def args(self) -> Mapping[str, Any]:
        """The validated arguments, by parameter name."""
        return self._attempt.args

    @property
    def attempt(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._attempt.claim.attempt

    @property
    def attempts(self) -> int:
        """How many attempts the job has in all."""
        return read_spec(self._attempt.claim.spec).attempts

    @property
    def enqueued_at(self) -> datetime:
        """When the job was stored."""
        return to_datetime(self._attempt.claim.enqueued_at)

    @property
    def run_at(self) -> datetime:
        """When this attempt fell due. For a schedule's job, it is the tick."""
        return to_datetime(read_spec(self._attempt.claim.spec).tick or self._attempt.claim.run_at)

    @property
    def correlation_id(self) -> str | None:
        """The correlation id that the job was given or inherited."""
        return read_spec(self._attempt.claim.spec).correlation_id

    @property
    def trace_id(self) -> str | None:
        """The trace id that the job was given or inherited."""
        return read_spec(self._attempt.claim.spec).trace_id

    @property
    def meta(self) -> Mapping[str, str]:
        """The strings that were stored with the job."""
        return dict(read_spec(self._attempt.claim.spec).meta)

    @property
    def stopping(self) -> bool:
        """Whether a timeout, a cancel, a lost lease or the end of a shutdown's grace asks the handler to stop."""
        return self._attempt.is_stopping

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        """Sleeps until the handler is asked to stop, and returns whether it was."""
        asked = threading.Event()
        with self._attempt.on_stop(asked.set):
            return self.stopping or asked.wait(_seconds(timeout)) or self.stopping

    async def await_for_stop(self, timeout: Duration | None = None) -> bool:
        """The async form of `wait_for_stop`."""
        asked, loop = asyncio.Event(), asyncio.get_running_loop()
        with self._attempt.on_stop(lambda: loop.call_soon_threadsafe(asked.set)):
            if not self.stopping:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asked.wait(), _seconds(timeout))
            return self.stopping

    def progress(self, percent: float, message: str | None = None) -> None:
        """Reports how far the job has come. It never blocks, and only the latest report is kept."""
        if isinstance(percent, bool) or not isinstance(percent, int | float) or not 0 <= percent <= 100:
            raise InvalidOption(f"Progress must be a number from 0 to 100, not {percent!r:.80}.")
        message = None if message is None else str(message)[:_LONGEST_MESSAGE]
        self._attempt.report_progress(to_text([float(percent), message]))

    def emit(self, value: Any) -> None:
        """Adds a JSON value to the job's output, which `Job.output` reads. It never blocks.

        A replay repeats none from before its last stored step. Past the cap on output it raises PayloadTooLarge.
        """
        self._steps.output.emit(value)

    def complete(self, result: Any = None, *, tx: object = None) -> None:
        """Records the result now, or with `tx` if and when that commits. Raises LeaseLost.

        Unless `tx` rolls back, the job then keeps this result, and an error that the handler raises is only logged.
        """
        self._attempt.complete(result, tx)

    async def acomplete(self, result: Any = None, *, tx: object = None) -> None:
        """The async form of `complete`, which also takes an async transaction."""
        if tx is not None:
            await self._attempt.acomplete_in(result, tx)
        elif provider := self._attempt.context.transactions:
            await provider.run_in_its_thread(lambda: self.complete(result))
        else:
            await in_thread(self.complete, result)

    def using(self, *, attempts: int | None = None, backoff: Backoff | None = None, tx: object = None) -> Self:
        """This job, with options for the steps that are called on it.

        A step's own attempts spend none of the job's. With `tx`, its result commits with its effects.
        """
        job = copy.copy(self)
        job._step_options = self._step_options.updated(attempts, backoff, tx)
        return job

    def step(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` and stores what it returns, unless an earlier attempt did. Returns the stored value."""
        if self._step_options.begins_in_tx:
            prepare_in(self._steps, name, self._step_options.tx)
        step = Step(self._steps, name, fn, self._step_options)
        if not step.is_stored:
            transaction = StepTransaction(self._steps, name, step)
            with StepAttempts(self._steps, name, self._step_options), transaction:
                with step:
                    value = fn(*args, **kwargs)
                    if inspect.iscoroutine(value):
                        value.close()
                        raise StepError(f"The function of step {name!r} is async. Use `await job.astep(…)`.")
                transaction.store(value)
        return cast(T, step.value)

    @overload
    async def astep(self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def astep(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @_lets_steps_end
    async def astep(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The async form of `step`, whose function may be async too."""
        async with self._steps.beginning():
            if self._step_options.begins_in_tx:
                await aprepare_in(self._steps, name, self._step_options.tx)
            else:
                await self._steps.aprepare(name)
            step = Step(self._steps, name, fn, self._step_options)
        if not step.is_stored:
            transaction = StepTransaction(self._steps, name, step)
            async with StepAttempts(self._steps, name, self._step_options), transaction:
                with step:
                    if inspect.isawaitable(value := fn(*args, **kwargs)):
                        value = await value
                await transaction.astore(value)
        return step.value

    def sleep(self, name: str, duration: Duration) -> None:
        """Ends this attempt and frees its slot. After `duration` the handler runs again, and passes this point."""
        self._steps.sleep(name, to_micros(duration, "A sleep"))

    def wait(self, name: str, signal: Signal[T], *, timeout: Duration | None = None) -> T:
        """Takes the oldest value of the signal that no wait has taken. While there is none, it waits as `sleep` does.

        After `timeout` it raises StepTimeout, which is a TimeoutError, and so does every replay.
        """
        micros = None if timeout is None else to_micros(timeout, "The timeout")
        return cast(T, wait(self._steps, name, signal, micros))

    @_lets_steps_end
    async def await_(self, name: str, signal: Signal[T], *, timeout: Duration | None = None) -> T:
        """The async form of `wait`. Those of concurrent tasks take turns, in the order that they are reached."""
        async with self._steps.wait_locks[asyncio.get_running_loop()]:  # a job is woken for only one wait
            return await in_thread(lambda: self.wait(name, signal, timeout=timeout))

    @overload
    def gather(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
    ) -> list[T]: ...
    @overload
    def gather(
        self, name: str, calls: Iterable[Call[T]], *, return_exceptions: bool, timeout: Duration | None = None
    ) -> list[T | Exception]: ...
    def gather(
        self, name: str, calls: Iterable[Call[T]], *, return_exceptions: bool = False, timeout: Duration | None = None
    ) -> list[Any]:
        """Enqueues the calls and waits as `sleep` does, until all have finished. Returns their results in order.

        At the timeout it cancels the unfinished children, and raises TimeoutError. With `return_exceptions`, it
        returns that error in the place of each instead.
        """
        return self._gather(name, calls, return_exceptions, timeout).run()

    @overload
    async def agather(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
    ) -> list[T]: ...
    @overload
    async def agather(
        self, name: str, calls: Iterable[Call[T]], *, return_exceptions: bool, timeout: Duration | None = None
    ) -> list[T | Exception]: ...
    @_lets_steps_end
    async def agather(
        self, name: str, calls: Iterable[Call[T]], *, return_exceptions: bool = False, timeout: Duration | None = None
    ) -> list[Any]:
        """The async form of `gather`."""
        return await self._gather(name, calls, return_exceptions, timeout).arun()

    def _gather(self, name: str, calls: Iterable[Call[T]], return_exceptions: bool, timeout: Duration | None) -> Gather:
        limit = None if timeout is None else to_micros(timeout, "The timeout")
        return Gather(self._steps, name, calls, return_exceptions=return_exceptions, timeout=limit)

    def undo(self, name: str, call: Call[Any]) -> None:
        """Stores a call that is enqueued if this job fails for good or is cancelled.

        Such calls run once each, one after another, the last first.
        """
        undo(self._steps, name, call)

    @_lets_steps_end
    async def aundo(self, name: str, call: Call[Any]) -> None:
        """The async form of `undo`. The call is stored even if the handler is cancelled meanwhile."""
        await asyncio.shield(in_thread(self.undo, name, call))

    def fail(self, error: BaseException) -> None:
        """Ends a fetched job's attempt as if its handler had raised this error."""
        self._attempt.fail(error)

    def extend(self, lease: Duration) -> None:
        """Makes a fetched job's lease end this long from now. Under a worker, which renews its own, it does nothing."""
        self._attempt.extend(lease)

    asleep = _lets_steps_end(async_version(sleep))
    afail = async_version(fail)
    aextend = async_version(extend)

    def __repr__(self) -> str:
        return f"<RunningJob {self.id} of {self.task}, attempt {self.attempt}>"


def current_job() -> RunningJob:
    """The job that the calling handler is running."""
    if not (attempt := CURRENT.get()):
        raise NoCurrentJob("current_job() works only inside a handler that a worker is running.")
    if not (handles := HANDLE.get()):
        handles.append(RunningJob(attempt))
    return handles[0]  # two threads of one handler may both have added one


def attempt_of(job: RunningJob) -> Attempt:
    """The attempt behind a handle."""
    return job._attempt


def _seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else min(to_seconds(timeout, "The timeout"), threading.TIMEOUT_MAX)
