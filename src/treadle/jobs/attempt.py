"""One claim of one job, from the claim to its outcome. A RunningJob is the user's handle on this."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

from treadle.context import AppContext
from treadle.enqueue.transactions.provided import provided_transaction, write_after_commit
from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import Work, arun_in_transaction, run_in_transaction
from treadle.jobs.log_writer import LogWriter
from treadle.jobs.outcomes import ErrorInfo, Fail, StopReason
from treadle.model.errors import LeaseLost, TreadleError
from treadle.model.names import new_id
from treadle.model.times import Duration
from treadle.stores.protocol import Reader, TransactionalStore, UserTransaction
from treadle.stores.types import SECOND, Claim, LeaseOwner, Micros, Outcome, Progress, State, StoredJob
from treadle.tasks.definition import TaskDefinition
from treadle.workflows.failed_steps import FailedStep
from treadle.workflows.uncommitted_steps import UncommittedSteps

CURRENT: ContextVar["Attempt | None"] = ContextVar("treadle.current_attempt", default=None)


class PendingOutput(Protocol):
    """The values that an attempt has emitted, which must be stored before its next step or its outcome."""

    def flush(self) -> None:
        """Stores them. Raises LeaseLost, or the store's error."""

    def flush_in(self, store: TransactionalStore, tx: UserTransaction) -> None:
        """Stores them, in the user's open transaction if need be."""

    def close(self) -> None:
        """Stores them unless the attempt has lost its job, and waits out an outage."""


class StoredOutcome(NamedTuple):
    """How an attempt ended, once the store has confirmed it."""

    state: State  # the job's, which a stop request may have made another than the attempt asked for
    errors: Sequence[ErrorInfo]  # the job's, as far as the worker knows them
    raised: BaseException | None  # by the handler or a middleware


class Notice(NamedTuple):
    """A worker's word to a handler about a job that it waits for."""

    id: str
    result: str | None = None  # if the worker has recorded the job's completion. Otherwise only the store can tell
    at: Micros = 0  # on the store's clock, and no earlier than that completion


class Attempt(ABC):
    """What a worker's attempt and a fetched job share: the arguments, the request to stop, and completing early."""

    # The defaults are on the class, so that a job which uses none of these sets none.
    resources: Any = None  # what the app's lifespan yielded
    batch: tuple[Claim, ...] = ()  # all the jobs of this call of a batch handler
    can_wait = False  # whether something will call the handler again after a sleep or a gather
    stop_reason: StopReason | None = None
    deadline: float | None = None  # of its timeout, on time.monotonic()
    suspension: Outcome | None = None  # the outcome, once a sleep or a gather has begun to wait
    gather_error: Exception | None = None  # what `gather` last raised for a child
    output: PendingOutput | None = None  # set by the first `emit`
    log: LogWriter | None = None  # set while the handler of a task with `logs=True` runs
    has_ended = False  # its handler has returned or raised
    failed_steps: dict[str, FailedStep] | None = None  # by name
    uncommitted_steps: UncommittedSteps | None = None  # set by the first step with `tx`
    replay_error: str | None = None  # why a step could not be replayed, which fails the job whatever its handler does
    started_at: Micros | None = None  # on this process's clock
    asyncio_task: "asyncio.Task[Any] | None" = None  # the handler's; the loop keeps only a weak reference to it
    on_stored: Callable[[StoredOutcome], object] | None = None
    is_in_fork = False  # this is the copy in a process that the handler forked
    _args: dict[str, Any] | None = None
    _stop_callbacks: tuple[Callable[[], object], ...] = ()
    _latest_progress: str | None = None
    _is_settled = False  # the store has its outcome already
    completed_in_tx = False  # the store has its outcome if the user's transaction commits

    def __init__(self, context: AppContext, definition: TaskDefinition, claim: Claim) -> None:
        self.context = context
        self.definition = definition
        self.claim = claim

    @property
    def args(self) -> Mapping[str, Any]:
        """The validated arguments, by parameter name. Raises InvalidArguments."""
        if self._args is None:
            decode = self.definition.signature.decode if self.definition.validates_at_start else json.loads
            self._args = decode(self.claim.args)
        return self._args

    @property
    def is_stopping(self) -> bool:
        """Whether it was asked to stop, or has passed its deadline."""
        return self.stop_reason is not None or (self.deadline is not None and time.monotonic() >= self.deadline)

    @property
    def is_cut_short(self) -> bool:
        """Whether it is stopping, and its handler did not complete the job before that."""
        return self.is_stopping and not (self._is_settled or self.completed_in_tx)

    @property
    def is_over(self) -> bool:
        """Whether its outcome is decided, so that nothing may be added to the job."""
        return self.has_ended or self._is_settled or self.completed_in_tx

    def check_app(self, app: str | None) -> None:
        """Takes the app that the job's spec names, and raises Fail if this is another named app."""
        context, task = self.context, self.claim.task
        if app is None or app == context.name:
            return
        if context.name:
            raise Fail(
                f"The app {app!r} enqueued this job, and {task!r} here is a task of the app {context.name!r}, so it "
                "did not run. Give one of the two tasks another name='…', or each app its own namespace."
            )
        # This worker began before the app had a name, or else it is another app's. Nothing says which.
        if (task, app) not in context.other_apps_seen:
            context.other_apps_seen.add((task, app))
            context.logger.warning(
                "This unnamed app is running jobs of %s that the app %s enqueued. "
                "Unless it is that app's older code, stop it, and give its task another name",
                task,
                app,
            )

    def ask_to_stop(self, reason: StopReason) -> None:
        """Tells the handler to stop. The first reason stands."""
        self.stop_reason = self.stop_reason or reason
        for callback in self._stop_callbacks:
            callback()

    @contextmanager
    def on_stop(self, callback: Callable[[], object]) -> Iterator[None]:
        """Calls back, from any thread, if the attempt is asked to stop during the block."""
        self._stop_callbacks += (callback,)
        try:
            yield
        finally:
            self._stop_callbacks = tuple(each for each in self._stop_callbacks if each is not callback)

    @abstractmethod
    def report_progress(self, progress: str) -> None:
        """Has the progress written soon, and does not block."""

    def complete(self, result: Any, tx: object) -> None:
        """Records the result now, or in the user's transaction. Raises LeaseLost."""
        found = provided_transaction(self.context, tx)
        if found.tx is None:
            self.check_steps_committed()
        outcome = self._completion(result)
        if found.tx is not None:
            self._note_in_tx(run_in_transaction(self.context, found.tx, self._settle_in(outcome)))
        elif found.on_commit is not None:
            write_after_commit(self.context, found, "the job's result", partial(self._settle, outcome))
        else:
            self._settle(outcome)

    async def acomplete_in(self, result: Any, tx: object) -> None:
        """The async form of `complete`, for a transaction."""
        outcome = self._completion(result)
        self._note_in_tx(await arun_in_transaction(self.context, tx, self._settle_in(outcome)))

    def check_steps_committed(self, names: list[str] | None = None) -> None:
        """Raises StepNotCommitted unless these steps with `tx`, or all, have committed."""
        if self.uncommitted_steps:
            self.uncommitted_steps.check_committed(self.context.store, names)

    def fail(self, error: BaseException) -> None:
        """Records an error. Only a fetched job can, since a handler raises its errors."""
        raise TreadleError("fail() is for a fetched job. In a handler, raise the error, or raise Fail.")

    def extend(self, lease: Duration) -> None:  # noqa: B027
        """Renews a fetched job's lease. It does nothing under a worker, which renews its own."""

    def raise_if_stopped(self) -> None:  # noqa: B027
        """Ends a blocking wait with CancelledError, if a worker has asked the handler to stop."""

    def note_offloaded(self, call: Future[Any]) -> None:  # noqa: B027
        """Learns of a call that the handler has sent to a thread. Only a worker waits for such calls."""

    @property
    def can_wait_in_place(self) -> bool:
        """Whether a gather may wait briefly in the handler, with its slot lent, and not suspend it at once."""
        return False

    def lend_slot(self, awaited: StoredJob) -> None:  # noqa: B027
        """Lets another job have the handler's slot while it waits for `awaited`. A fetched job has no slot."""

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        """Has the worker look for these new jobs, and give one notice of each, from any thread. It does not block."""
        for id in ids:
            on_notice(Notice(id))

    def retake_slot(self) -> Future[None] | None:
        """Asks for a slot again. The future, if there is one, is done once the handler has it."""
        return None

    def held_job(self, reader: Reader) -> StoredJob:
        """Reads the job, for a write that must land only while this attempt holds it. Raises LeaseLost."""
        job = reader.get([self.claim.id], payloads=False).get(self.claim.id)
        if job is None or job.state != "running" or job.token != self.claim.token:
            raise self.lease_lost()
        return job

    def lease_lost(self) -> LeaseLost:
        """The error for a write that this attempt may no longer make."""
        return LeaseLost(
            f"Attempt {self.claim.attempt} no longer holds job {self.claim.id}: "
            "it has ended already, or its lease or its time ran out, or the job was stopped."
        )

    def _completion(self, result: Any) -> Outcome:
        if self._is_settled or (self.is_stopping and self.stop_reason != "cancel"):  # the store enforces a cancel
            raise self.lease_lost()
        text = self.definition.signature.result.encode_result(result, self.context.max_payload)
        return Outcome(self.claim.id, self.claim.token, "completed", text)

    def _settle_in(self, outcome: Outcome) -> Work[bool]:
        def settle(store: TransactionalStore, user: UserTransaction) -> bool:
            if steps := self.uncommitted_steps:
                steps.check_visible(reader_in(self.context, user), list(steps.by_name))
            if self.output:
                self.output.flush_in(store, user)
            return store.settle_in(user, outcome, self._latest_progress)

        return settle

    def _note_in_tx(self, landed: bool) -> None:
        if not landed:
            raise self.lease_lost()
        self.completed_in_tx = True

    def _settle(self, outcome: Outcome) -> None:
        """Writes an outcome at once, in an exchange of its own."""
        if self.output:
            self.output.flush()
        if self.log:
            self.log.flush(self.deadline)
        owner = LeaseOwner(new_id(), SECOND)  # any owner will do, since the token is what the store checks
        if self.context.store.exchange(owner, 1, [outcome], []).overruled:
            raise self.lease_lost()
        self._is_settled = True

    def _write_progress(self, progress: str) -> None:
        """Writes progress at once. Only a heartbeat carries it, and one from a new owner changes no job's lease."""
        self.context.store.heartbeat(LeaseOwner(new_id(), 0), [Progress(self.claim.id, self.claim.token, progress)])
