"""A job for calling a handler as a plain function."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, TypeVar

from treadle.app import App, context_of
from treadle.context import STORE_GUARDS, AppContext
from treadle.enqueue.call import Call
from treadle.jobs.attempt import CURRENT, Attempt
from treadle.jobs.job import Job
from treadle.jobs.running import HANDLE, RunningJob
from treadle.jobs.spec import write_spec
from treadle.model.call_threads import in_thread
from treadle.model.errors import InvalidArguments, TreadleError
from treadle.model.names import check_count, check_flag, check_name, new_id
from treadle.model.times import Duration, to_micros, to_moment
from treadle.stores.types import ClaimRequest
from treadle.tasks.options import Check, as_given, check_arguments, check_meta, check_options, optional
from treadle.testing.gather import run_children
from treadle.testing.store import OWNER, KitStore, substitute_store
from treadle.workflows.signals import Signal
from treadle.workflows.steps import StepTimeout
from treadle.workflows.undo import checked_call

T = TypeVar("T")

_FIELDS: dict[str, Check] = {
    **dict.fromkeys(("id", "task", "queue"), check_name),
    **dict.fromkeys(("correlation_id", "trace_id"), optional(check_name)),
    **dict.fromkeys(("attempt", "attempts"), check_count),
    **dict.fromkeys(("enqueued_at", "run_at"), to_moment),
    "args": check_arguments,
    "meta": check_meta,
    "stopping": check_flag,
    "resources": as_given,
}
_substituting = threading.Lock()


@contextmanager
def running_job(**fields: Any) -> Iterator["FakeRunningJob"]:
    """Gives current_job() a fake job, to call `task.fn` directly. It takes any of a RunningJob's fields.

    An app that is used in the block, and is not isolated already, has an empty memory store until the block ends.
    """
    fields = check_options(fields, _FIELDS, "running_job()")
    with ExitStack() as undo:

        def keep_off_real_store(context: AppContext) -> None:
            with _substituting:
                if not context.substitutions:
                    undo.enter_context(substitute_store(context, KitStore()))

        STORE_GUARDS.append(keep_off_real_store)
        try:
            attempt = _FakeAttempt(fields)
            job = FakeRunningJob(attempt)
            undo.callback(CURRENT.reset, CURRENT.set(attempt))
            undo.callback(HANDLE.reset, HANDLE.set([job]))
            yield job
        finally:
            STORE_GUARDS.remove(keep_off_real_store)


class _FakeAttempt(Attempt):
    """An attempt at a job in an app of its own, which no other app can see."""

    can_wait = True

    def __init__(self, fields: dict[str, Any]) -> None:
        app = App("memory://")
        app.task(lambda: None, name="task").using(id=fields.get("id") or new_id()).enqueue()
        self.store = app.store
        [claim] = self.store.exchange(OWNER, 1, [], [ClaimRequest(["task"], None, 1)]).claims
        given = {name: fields[name] for name in ("task", "queue", "attempt", "enqueued_at", "run_at") if name in fields}
        context = context_of(app)
        super().__init__(context, context.definitions["task"], claim._replace(spec=write_spec(fields), **given))
        self.stop_reason = "cancel" if fields.get("stopping") else None
        self.resources = fields.get("resources")
        self._args = fields.get("args", {})

    def report_progress(self, progress: str) -> None:
        """Does nothing: the handle keeps the reports."""


class FakeRunningJob(RunningJob):
    """A RunningJob that never waits."""

    def __init__(self, attempt: _FakeAttempt) -> None:
        super().__init__(attempt)
        self.reports: list[tuple[float, str | None]] = []  # of progress
        self.emitted: list[Any] = []
        self.undos: dict[str, Call[Any]] = {}  # by name, in the order given
        self._store = attempt.store
        self._result: Any = None

    @property
    def result(self) -> Any:
        """What `complete` was given. It is None before that, and after its transaction has rolled back."""
        return self._result if self._store.get([self.id])[self.id].state == "completed" else None

    def progress(self, percent: float, message: str | None = None) -> None:
        """Adds the report to `reports`."""
        super().progress(percent, message)
        self.reports.append((percent, message))

    def emit(self, value: Any) -> None:
        """Adds a copy of the value to `emitted`."""
        super().emit(value)
        self.emitted.append(deepcopy(value))

    def complete(self, result: Any = None, *, tx: object = None) -> None:
        """Sets `result`."""
        super().complete(result, tx=tx)
        self._result = result

    async def acomplete(self, result: Any = None, *, tx: object = None) -> None:
        """Sets `result`."""
        await super().acomplete(result, tx=tx)
        self._result = result

    def sleep(self, name: str, duration: Duration) -> None:
        """Checks the name and the duration, and returns at once."""
        to_micros(duration, "A sleep")
        self._steps.recall("sleep", name)

    async def asleep(self, name: str, duration: Duration) -> None:
        """The async form of `sleep`."""
        self.sleep(name, duration)

    def send(self, signal: Signal[T], value: T, *, id: str | None = None) -> bool:
        """Gives the job a value for a later `wait`, as `Job.send` does."""
        return Job[Any](self._attempt.context, self.id).send(signal, value, id=id)

    def wait(self, name: str, signal: Signal[T], *, timeout: Duration | None = None) -> T:
        """Takes a value that `send` gave. With none, it times out at once, or raises if it would wait for ever."""
        if timeout is not None:
            to_micros(timeout, "The timeout")
            return super().wait(name, signal, timeout=0)
        try:
            return super().wait(name, signal, timeout=0)
        except StepTimeout:
            raise TreadleError(
                f"The wait {name!r} would never end. First give the job a value of {signal.name!r} with job.send(…)."
            ) from None

    def undo(self, name: str, call: Call[Any]) -> None:
        """Checks the name and the call, and adds the call to `undos`. It never runs."""
        checked_call(call)
        self._steps.recall("undo", name)
        self.undos[name] = call

    def gather(
        self, name: str, calls: Iterable[Call[Any]], *, return_exceptions: bool = False, timeout: Duration | None = None
    ) -> list[Any]:
        """Runs the children to their end in place, with their retries and with no waits."""
        limit = None if timeout is None else to_micros(timeout, "The timeout")
        self._steps.recall("gather", name)
        calls = list(calls)
        if strays := [each for each in calls if not isinstance(each, Call)]:
            raise InvalidArguments(f"Expected a call made by task.prepare(), not {type(strays[0]).__name__}.")
        endings = run_children(name, calls, self.resources, limit) if calls else []
        if not return_exceptions and (errors := [error for _, error in endings if error]):
            raise next((error for error in errors if isinstance(error, TimeoutError)), errors[0])
        return [error or result for result, error in endings]

    async def agather(
        self, name: str, calls: Iterable[Call[Any]], *, return_exceptions: bool = False, timeout: Duration | None = None
    ) -> list[Any]:
        """The async form of `gather`."""
        return await in_thread(self.gather, name, calls, return_exceptions=return_exceptions, timeout=timeout)
