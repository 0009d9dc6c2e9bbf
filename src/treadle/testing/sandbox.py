"""An app on an empty store of its own, with a clock that moves only on request."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from treadle.app import App, context_of
from treadle.jobs.info import JobFailed, JobInfo
from treadle.jobs.maintenance import run_maintenance_until_idle
from treadle.jobs.outcomes import Retry
from treadle.model.errors import InvalidOption, TreadleError
from treadle.model.times import Duration, to_datetime, to_micros
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import (
    FINISHED,
    STATES,
    Outcome,
)
from treadle.tasks.handler import Handler, Stub
from treadle.tasks.providers import Provider, all_providers, provider_key
from treadle.tasks.signature import Signature
from treadle.tasks.task import Task, definition_of
from treadle.testing.drain import run_due_jobs
from treadle.testing.kept_loop import cancel_leftover_tasks, run_on_kept_loop
from treadle.testing.store import KitStore, substitute_store


@contextmanager
def isolate(app: App) -> Iterator["Sandbox"]:
    """Gives the app an empty memory store and a still clock for the block. A `tx=` may be on any database."""
    with substitute_store(context_of(app), KitStore()), ExitStack() as undo:
        undo.callback(cancel_leftover_tasks)
        context_of(app).load_tasks()
        yield Sandbox(app, undo)


class Sandbox:
    """The jobs and the clock of an app inside `isolate`."""

    def __init__(self, app: App, undo: ExitStack) -> None:
        self._app = app
        self._undo: ExitStack | None = undo  # None once `isolate` has ended
        undo.callback(setattr, self, "_undo", None)
        self._context = context_of(app)
        self._now = time.time_ns() // 1000
        app.store.clock = lambda: self._now

    @property
    def now(self) -> datetime:
        """The time on the sandbox's clock."""
        return to_datetime(self._now)

    def enqueued(self, task: Task[..., Any] | object = None) -> list[JobInfo[Any]]:
        """The unfinished jobs, oldest first. `task` may be a framework's, such as Django's."""
        jobs = self._app.jobs if task is None else self._native(task).jobs
        return list(jobs.filter(state=[state for state in STATES if state not in FINISHED]))[::-1]

    def stub(self, task: Task[..., Any] | Callable[..., Any] | object, fn: Callable[..., Any]) -> None:
        """Has `fn` run in place of a task's handler, or of a provider of Depends, until `isolate` ends.

        `fn` may be sync or async. A task keeps its options and its validation, and `task.fn` stays the real function.
        For a framework's task, such as Django's, `fn` is called as the task's own function would be.
        """
        context = self._context
        if self._undo is None:
            raise TreadleError("This sandbox's `isolate` block has ended, so nothing would undo the stub.")
        if not callable(fn) or isinstance(fn, Task):
            raise InvalidOption(f"A stub is a function, not {fn!r:.80}.")
        if isinstance(task, Task):
            definition = context.definitions.get(task.name)
            if definition is None or definition.declared is not definition_of(task).declared:
                raise InvalidOption(f"{task.name} is not a task of the app that is isolated.")
            self._undo.callback(setattr, definition, "handler", definition.handler)
            definition.handler = Stub(fn, definition.signature, for_async=definition.is_async)
        elif native := self._find(task):
            self._undo.callback(setattr, context, "framework_stubs", context.framework_stubs)
            context.framework_stubs = {**context.framework_stubs, native.name: fn}
        elif callable(task) and provider_key(task) in self._provider_keys():
            self._undo.callback(setattr, context, "stubs", context.stubs)
            context.stubs = {**context.stubs, provider_key(task): Provider(fn)}
        else:
            raise InvalidOption(f"stub() takes a task, or a provider that a task of the app uses, not {task!r:.80}.")

    def advance(self, duration: Duration) -> None:
        """Moves the clock, and enqueues for the schedules that fall due. It runs nothing."""
        micros, scheduler = to_micros(duration, "The duration"), self._scheduler()
        scheduler.tick()  # a schedule begins before the time passes
        self._now += micros
        run_maintenance_until_idle(self._context, scheduler)

    def drain(self, *, raises: bool = True) -> int:
        """Runs all that is due, and what that makes due, in this thread. Returns the number of attempts.

        With `raises`, the first error of a handler is raised here, once its job has recorded it.
        """
        return run_on_kept_loop(self.adrain(raises=raises))

    async def adrain(self, *, raises: bool = True) -> int:
        """As `drain`, with async handlers on this loop."""
        return await run_due_jobs(self._context, self._scheduler(), self._raise if raises else lambda *_: None)

    def _native(self, task: object) -> Task[..., Any]:
        if found := self._find(task):
            return found
        raise InvalidOption(f"enqueued() takes a task, not {task!r:.80}.")

    def _find(self, task: object) -> Task[..., Any] | None:
        candidates = task, *(find(task) for find in self._context.task_finders)
        return next((each for each in candidates if isinstance(each, Task)), None)

    def _provider_keys(self) -> set[Hashable]:
        definitions = self._context.definitions.values()
        users: list[Signature | Handler | Provider] = [*self._context.stubs.values()]
        users += [user for each in definitions for user in (each.signature, each.handler)]
        return {each.key for user in users for each in all_providers(user.providers)}

    def _raise(self, outcome: Outcome, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, Retry):
            raise error
        if outcome.state == "failed":
            raise JobFailed(self._app.job(outcome.id).info())

    def _scheduler(self) -> Scheduler:
        manifests = [each.manifest for each in self._context.definitions.values() if each.schedules]
        return Scheduler(self._context, manifests, latest_tick_only=True)
