"""Durable steps. A handler runs again from its top after a retry or a wait, and skips the steps that it has stored.

`step_records.py` says how a step is stored.
"""

import asyncio
import json
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from treadle.jobs.attempt import Attempt
from treadle.jobs.outcomes import Fail
from treadle.jobs.spec import read_spec
from treadle.jobs.waiting import is_in_joined_transaction
from treadle.model.call_threads import in_thread
from treadle.model.errors import TreadleError
from treadle.model.names import check_name
from treadle.model.stored import to_text
from treadle.model.times import SECOND
from treadle.stores.protocol import Reader
from treadle.stores.types import Micros, Outcome, Put, State, StoredJob
from treadle.workflows.failed_steps import (
    FailedStep,
    cancelled_after,
    current_task,
    failure_text,
    read_failure,
    rebuild_error,
)
from treadle.workflows.output import OutputWriter
from treadle.workflows.step_records import StepKind, StepRecord, StepState, put_step, read_steps
from treadle.workflows.step_writer import StepWriter
from treadle.workflows.uncommitted_steps import UncommittedStep, UncommittedSteps

_FIRST_CLAIM_VERSION = 2  # a job's version is 1 at first, and each claim and each outcome raises it
_CANCEL_GRACE = 5  # seconds that a replay waits for a cancel, beyond twice as long as the step first ran

# The async steps whose functions the calling code is inside: the id of each one's log, and its name.
ENCLOSING: ContextVar[tuple[tuple[int, str], ...]] = ContextVar("treadle.enclosing_steps", default=())

_EARLIER_ERRORS: ContextVar[list[FailedStep] | None] = ContextVar("treadle.earlier_errors", default=None)
_TIME_TO_LET_OUT = 0.05  # seconds


class Suspended(BaseException):
    """Unwinds a handler that has to wait. It is no Exception, so that the handler's own `except` lets it by."""


class StepError(TreadleError, Fail, ValueError):
    """A step was misused. Another attempt would do the same, so the job fails for good."""


class StepTimeout(TimeoutError, Fail):
    """A `wait` or a `gather` ran out of time. A replay raises it again, so a handler that lets it out fails."""


class StepLog:
    """The steps of one attempt: those that earlier attempts stored, and the names that this one has used."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.output = OutputWriter(attempt)
        self.writer = StepWriter(attempt, self.output)
        self._stored: dict[str, StepRecord] | None = None  # by name, as they were when this attempt read them
        self._begun: dict[str, StepRecord] = {}  # the order and start of each step that this attempt has begun
        self._last_order = 0
        self._used: set[str] = set()
        self._storing_errors = threading.Lock()
        self.before_next_step: list[Callable[[], None]] = []  # each stores the failures that a gather gave the handler
        self.wait_locks: defaultdict[asyncio.AbstractEventLoop, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.has_gathered = False  # the handler has gone on from a gather, so it may be gathering in a loop
        self.in_place_until: float | None = None  # on time.monotonic(); no gather waits in place after this
        self.running: set[str] = set()  # the names of the async steps that are under way
        self._unwound: set[str] = set()  # those of them in which Suspended was raised
        self._due_at = 0  # of the attempt's suspension
        self._wait_record: tuple[str, Put] | None = None  # the latest record and its step's name, if that step waits

    @property
    def failed(self) -> dict[str, FailedStep]:
        """The steps that have raised in this attempt, by name. The attempt holds them, and lets go when it ends."""
        if self.attempt.failed_steps is None:
            self.attempt.failed_steps = {}
        return self.attempt.failed_steps

    @property
    def is_loaded(self) -> bool:
        """Whether the stored steps have been read, so that `recall` will not block."""
        return self._stored is not None

    @property
    def is_only_stopping(self) -> bool:
        """Whether the attempt was asked to stop, and nothing else keeps its handler from going on."""
        return self.attempt.is_stopping and not (self.attempt.suspension or self.attempt.replay_error)

    @property
    def enclosing(self) -> list[str]:
        """The names of the async steps whose functions the calling code is inside."""
        return [name for log, name in ENCLOSING.get() if log == id(self)]

    def load(self, reader: Reader | None = None) -> dict[str, StepRecord]:
        """Reads the stored steps, the first time."""
        if self.attempt.batch:
            raise StepError("A batch handler serves many jobs, so it cannot have steps.")
        store, id = self.attempt.context.store, self.attempt.claim.id
        if self._needs_job and not reader:
            self._learn_job(store.get([id], payloads=False).get(id))
        if self._stored is None:
            stored = read_steps(reader or store, id, self._run)
            self._last_order = max([self._last_order, *(step.order for step in stored.values())])
            self._stored = stored
        return self._stored

    @property
    def _needs_job(self) -> bool:
        """Whether to read the job before its steps. The first write needs it, and it may show that there are none."""
        return not (self.is_loaded or self.writer.has_first_start or self.writer.job or self.attempt.batch)

    def _learn_job(self, job: StoredJob | None) -> None:
        if job and job.token == self.attempt.claim.token:
            self.writer.job = job
            if self._stored is None and job.version <= _FIRST_CLAIM_VERSION:
                self._stored = {}

    @asynccontextmanager
    async def beginning(self) -> AsyncIterator[None]:
        """Surrounds the beginning of an async step, which stores only the errors that were raised before its call."""
        earlier, task = list(self.failed.values()), current_task()
        # The pause lets concurrent steps be called before this one can fail. A longer one lets another task's error
        # reach the handler and end the attempt, so that the job's retry may call that step again.
        is_on_its_way = any(not step.is_stored and step.task is not task for step in earlier)
        await asyncio.sleep(_TIME_TO_LET_OUT if is_on_its_way else 0)
        if self.attempt.has_ended:
            raise self.attempt.lease_lost()
        token = _EARLIER_ERRORS.set(earlier)
        try:
            yield
        finally:
            _EARLIER_ERRORS.reset(token)

    async def aprepare(self, name: str) -> None:
        """Does in a thread all that `recall` would block for, and replays a cancel."""
        name = check_name(name, "A step's name")
        if self._needs_job:
            self._learn_job(await self.attempt.context.status_reads.submit(self.attempt.claim.id))
        if not self.is_loaded:
            await in_thread(self.load)
        self.check_going_on()
        if names := self.own_uncommitted():
            await in_thread(self.attempt.check_steps_committed, names)
        if self.before_next_step:
            await in_thread(self._store_gathered_failures)
        while names := self.errors_to_store(name):
            await in_thread(self._store_errors, names)
        await self.replay_cancel(name)

    async def replay_cancel(self, name: str) -> None:
        """If the handler once cancelled this step, waits for it to do so again."""
        if (text := self._final_error(name)) and (ran := cancelled_after(text)) is not None:
            await asyncio.sleep(2 * ran / SECOND + _CANCEL_GRACE)

    def sleep(self, name: str, duration: Micros) -> None:
        """Suspends the attempt until the sleep's stored end, unless that has passed or a person has woken the job."""
        stored, now = self.recall("sleep", name), self.attempt.context.store.now()
        wakes = read_spec(self.attempt.claim.spec).workflow.wakes
        if stored is None:
            stored = to_text([now + duration, wakes])
            self.writer.put([self.record("sleep", name, stored, state="waiting")])
        until, wakes_at_start = json.loads(stored)
        if now < until and wakes == wakes_at_start:
            self.suspend("scheduled", until - now)
        if self.state_of(name) != "completed":
            self.writer.put([self.record("sleep", name, stored)])

    def recall(self, kind: StepKind, name: str, *, in_tx: bool = False) -> str | None:
        """Takes a name for this attempt, and returns the JSON that an earlier attempt stored under it, if any.

        With `in_tx` it leaves every call of the store to `step_transaction.py`.
        """
        stored = self.load()
        if kind != "undo" or not self.is_only_stopping:  # work that was done just before a stop still needs its undo
            self.check_going_on()
        name = check_name(name, "A step's name")
        if not in_tx:
            self.attempt.check_steps_committed(self.own_uncommitted())
        if name in self._used:
            raise StepError(f"The step name {name!r} is used twice. In a loop, put the item's index or id in it.")
        if kind not in ("step", "undo"):
            self.check_can_wait(f"{kind}()")
        if not in_tx:
            if names := self.errors_to_store(name):
                self._store_errors(names)
            self._store_gathered_failures()
        self._used.add(name)
        self.output.reach_step(kind, name, stored)
        if (step := stored.get(name)) is None:
            if name not in self._begun:
                self._last_order += 1
                self._begun[name] = StepRecord(kind, "", "running", self._last_order, self.attempt.context.local_now())
            return None
        if (was := step.kind) != kind:
            raise StepError(f"The name {name!r} was stored by {was}(), and is now used by {kind}(). Give it a new one.")
        self._begun.setdefault(name, step)
        return step.text

    def begun(self, name: str) -> StepRecord:
        """What is known of a step that `recall` has begun."""
        return self._begun[name.strip()]

    def amend(self, name: str, **fields: Any) -> None:
        """Changes fields of a step that `recall` has begun, for `record` to store."""
        self._begun[name] = self._begun[name]._replace(**fields)

    def note_error(self, name: str, error: BaseException) -> None:
        """Keeps what a step raised as its pending error, and frees its name for another try."""
        self.release(name)
        if not isinstance(error, Exception | asyncio.CancelledError):
            return
        for inner in [
            each for each, failed in list(self.failed.items()) if failed.error is error and not failed.is_final
        ]:
            del self.failed[inner]  # a step inside this one raised it, and another try of this step tries that too
        context, now = self.attempt.context, self.attempt.context.local_now()
        ran = max(now - (self.begun(name).started_at or now), 0)
        text = failure_text(error, self.attempt.claim.attempt, now, ran, context.max_payload)
        self.failed[name.strip()] = FailedStep(error, text, task=current_task())

    def raise_if_failed(self, name: str) -> None:
        """Raises a step's error again if it is final. Otherwise forgets the error, since the step is tried again."""
        name = name.strip()
        if failed := self.failed.get(name):
            with self._storing_errors:
                if not failed.is_final:
                    del self.failed[name]
        if not (text := self._final_error(name)):
            return
        self.release(name)
        if name not in self.failed or cancelled_after(text) is not None:
            error = rebuild_error(text, partial(self._refuse_replay, name, text))
            self.failed[name] = FailedStep(error, text, is_stored=not self.begun(name).tries, is_final=True)
        raise self.failed[name].error

    def check_can_wait(self, what: str) -> None:
        """Raises if nothing would start the handler again after a wait."""
        if read_spec(self.attempt.claim.spec).attempts == 1 or not self.attempt.can_wait:
            why = "a job with attempts=1 never starts twice" if self.attempt.can_wait else "no worker runs this job"
            raise StepError(f"{what} starts the handler again, and {why}.")

    def state_of(self, name: str) -> StepState:
        """The state in which `recall` found a step. One that was not stored is "running"."""
        return self._begun[name.strip()].state

    def move_last(self, name: str) -> int:
        """Puts a step that `recall` has begun after all the others, and returns its order."""
        if self.begun(name).order < self._last_order:
            self._last_order += 1
            self.amend(name.strip(), order=self._last_order)
        return self.begun(name).order

    def release(self, name: str) -> None:
        """Frees a name for another try, after its function raised."""
        self._used.discard(name.strip())

    def record(self, kind: StepKind, name: str, text: str, *, state: StepState = "completed") -> Put:
        """The write that stores a step which `recall` has begun, with its order, its times and this state."""
        name = name.strip()
        finished_at = self.attempt.context.local_now() if state in ("completed", "failed") else None
        if finished_at:
            self.output.end_step(name)
        step = self._begun[name]._replace(kind=kind, text=text, state=state, finished_at=finished_at)
        put = put_step(self.attempt.claim.id, self._run, name, step)
        self._wait_record = (name, put) if state == "waiting" else None
        return put

    def error_records(self, errors: Mapping[str, FailedStep]) -> list[Put]:
        """The writes that store these steps' errors for good."""
        for name in errors:
            self.amend(name, tries=0, due_at=None)
        return [self.record("step", name, step.text, state="failed") for name, step in errors.items()]

    def check_going_on(self) -> None:
        """Raises if the attempt has begun to wait, or was asked to stop."""
        if self.attempt.replay_error:
            raise StepError(self.attempt.replay_error)
        if self.attempt.suspension:
            self._unwind()
        if self.attempt.is_stopping:
            raise self.attempt.lease_lost()

    def suspend(self, state: State, delay: Micros = 0, pauses: tuple[tuple[str, Micros], ...] = ()) -> NoReturn:
        """Ends the attempt, with the job in this state and the attempt given back."""
        self.note_suspension(state, delay, pauses)
        self._unwind()

    def note_suspension(self, state: State, delay: Micros = 0, pauses: tuple[tuple[str, Micros], ...] = ()) -> None:
        """Settles the outcome as `suspend` does, for a handler that is being unwound already."""
        claim = self.attempt.claim
        self.attempt.suspension = Outcome(claim.id, claim.token, state, delay=delay, refund=True, pauses=pauses)
        self._due_at = self.attempt.context.local_now() + delay
        context = self.attempt.context
        if context.transactions and (record := self._wait_record) and is_in_joined_transaction(context):
            # If the unwinding rolls the wait back, each replay would begin it anew, for ever.
            self.note_uncommitted(record[0], UncommittedStep(record[1], current_task(), lambda: None))

    def note_uncommitted(self, name: str, step: UncommittedStep) -> None:
        """Has the attempt fail if it ends, or goes on, before this step's transaction has committed."""
        if self.attempt.uncommitted_steps is None:
            self.attempt.uncommitted_steps = UncommittedSteps()
        self.attempt.uncommitted_steps.by_name[name] = step

    def may_outlast_wait(self, name: str) -> bool:
        """Whether a step can be stored though the attempt is suspended, since the wait is another task's."""
        attempt = self.attempt
        is_only_waiting = attempt.suspension is not None and not (attempt.is_stopping or attempt.replay_error)
        return is_only_waiting and name.strip() in self.running - self._unwound

    async def let_steps_end(self) -> None:
        """Holds up a suspended attempt while other tasks are in steps, which would otherwise run again."""
        while self.running and not self.enclosing:
            await asyncio.sleep(0.01)
            if suspension := self.attempt.suspension:
                delay = max(self._due_at - self.attempt.context.local_now(), 0)
                self.attempt.suspension = suspension._replace(delay=delay)

    def _unwind(self) -> NoReturn:
        self._unwound.update(self.enclosing)
        raise Suspended

    def errors_to_store(self, beginning: str) -> list[str]:
        """The steps whose pending errors may be why the step named `beginning` begins."""
        if self.attempt.is_stopping:  # the stop may be what caused them, and only `undo` can still begin
            return []
        earlier = _EARLIER_ERRORS.get()
        pending = [(name, step) for name, step in list(self.failed.items()) if not step.is_stored]
        return [name for name, step in pending if name != beginning and (earlier is None or step in earlier)]

    def own_uncommitted(self) -> list[str]:
        """The uncommitted steps but for those of other tasks, which commit in their own time."""
        if not (steps := self.attempt.uncommitted_steps):
            return []
        caller, tasks = current_task(), {name: step.task for name, step in list(steps.by_name.items())}
        return [name for name, task in tasks.items() if not caller or not task or task is caller or task.done()]

    def _store_gathered_failures(self) -> None:
        while self.before_next_step and not self.attempt.is_stopping:  # the stop may be what ended the children
            with self._storing_errors:
                if self.before_next_step:
                    self.before_next_step[0]()
                    del self.before_next_step[0]

    def _store_errors(self, names: list[str]) -> None:
        with self._storing_errors:
            pending = {name: step for name in names if (step := self.failed.get(name)) and not step.is_stored}
            self.writer.put(self.error_records(pending))
            for step in pending.values():
                step.is_stored = step.is_final = True

    def _final_error(self, name: str) -> str | None:
        """The text of the error that a step raises in place of running, if it has one."""
        if (failed := self.failed.get(name)) and failed.is_final:
            return failed.text
        step = self._begun.get(name) or self.load().get(name)
        if not step or step.kind != "step" or step.state != "failed":
            return None
        is_renewed = step.tries and step.retried != read_spec(self.attempt.claim.spec).workflow.retried
        return None if is_renewed else step.text

    def _refuse_replay(self, name: str, text: str, why: str) -> StepError:
        """Fails the job even if the handler catches the error, since it would then be on another branch."""
        stored = read_failure(text)
        self.attempt.replay_error = self.attempt.replay_error or (
            f"Step {name!r} raised {stored.type}, which cannot be replayed faithfully: {why}. Catch the error inside "
            f"the step's function, or retry the job with from_step={name!r}. Its message was: {stored.message}"
        )
        return StepError(self.attempt.replay_error)

    @property
    def _run(self) -> int:
        return read_spec(self.attempt.claim.spec).workflow.run
