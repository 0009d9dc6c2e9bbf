"""A job for calling a handler as a plain function."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from treadle.app import App, context_of
from treadle.enqueue.call import Call
from treadle.jobs.attempt import CURRENT, Attempt
from treadle.jobs.running import HANDLE, RunningJob
from treadle.jobs.spec import write_spec
from treadle.model.names import check_count, check_flag, check_name, new_id
from treadle.model.times import Duration, to_moment
from treadle.stores.types import Claim
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.handler import with_providers
from treadle.tasks.options import Check, as_given, check_arguments, check_meta, check_options, optional
from treadle.testing.inline import run_on_new_loop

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


@contextmanager
def running_job(**fields: Any) -> Iterator["FakeRunningJob"]:
    """Gives current_job() a fake job, to call `task.fn` directly. It takes any of a RunningJob's fields."""
    attempt = _FakeAttempt(check_options(fields, _FIELDS, "running_job()"))
    job = FakeRunningJob(attempt)
    outer_attempt, outer_handle = CURRENT.set(attempt), HANDLE.set([job])
    try:
        yield job
    finally:
        CURRENT.reset(outer_attempt)
        HANDLE.reset(outer_handle)


class _FakeAttempt(Attempt):
    """An attempt that no store knows of, in an app of its own."""

    def __init__(self, fields: dict[str, Any]) -> None:
        now = time.time_ns() // 1000
        claim = Claim(
            id=fields.get("id") or new_id(),
            token="",
            task=fields.get("task", "task"),
            queue=fields.get("queue", "default"),
            args="{}",
            spec=write_spec(fields),
            attempt=fields.get("attempt", 1),
            errors=None,
            enqueued_at=fields.get("enqueued_at", now),
            run_at=fields.get("run_at", now),
        )
        super().__init__(context_of(App("memory://")), TaskDefinition(lambda: None, claim.task, {}), claim)
        self.stop_reason = "cancel" if fields.get("stopping") else None
        self.resources = fields.get("resources")
        self._args = fields.get("args", {})

    def report_progress(self, progress: str) -> None:
        """Does nothing: the handle keeps the reports."""


class FakeRunningJob(RunningJob):
    """A RunningJob that stores nothing and never waits."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.reports: list[tuple[float, str | None]] = []  # of progress
        self.result: Any = None  # given to `complete`

    def progress(self, percent: float, message: str | None = None) -> None:
        """Adds the report to `reports`."""
        super().progress(percent, message)
        self.reports.append((percent, message))

    def complete(self, result: Any = None, *, tx: object = None) -> None:
        """Sets `result`."""
        self.result = result

    async def acomplete(self, result: Any = None, *, tx: object = None) -> None:
        """Sets `result`."""
        self.result = result

    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function."""
        return fn(*args, **kwargs)

    async def astep(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and awaits it if it is async."""
        return await value if inspect.isawaitable(value := fn(*args, **kwargs)) else value

    def sleep(self, name: str, duration: Duration) -> None:
        """Returns at once."""

    async def asleep(self, name: str, duration: Duration) -> None:
        """Returns at once."""

    def gather(self, name: str, calls: Iterable[Call[Any]], *, return_exceptions: bool = False) -> list[Any]:
        """Calls each child's function in place."""
        results = []
        for call in calls:
            try:
                value = _call_in_place(call)
                results.append(run_on_new_loop(value) if inspect.iscoroutine(value) else value)
            except Exception as error:
                if not return_exceptions:
                    raise
                results.append(error)
        return results


def _call_in_place(call: Call[Any]) -> Any:
    context, manifest = call.target.context, call.target.manifest
    definition = context.definitions[manifest.task]
    handler, values = definition.handler, definition.signature.decode(call.encoded_args)
    args, kwargs = handler.arrange(values, manifest.settings.get("positional"))
    return with_providers(handler.fn, handler.providers, lambda: context.stubs)(*args, **kwargs)
