"""The supervisor's child processes."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from operator import attrgetter
from weakref import WeakKeyDictionary

from treadle.context import AppContext
from treadle.events import EventKind
from treadle.jobs import outcomes
from treadle.jobs.observers import OBSERVED
from treadle.jobs.outcomes import StopReason
from treadle.model.errors import TreadleError
from treadle.stores.types import Claim, State, to_outcome
from treadle.worker.attempt_log import log_outcome
from treadle.worker.dispatcher import Dispatcher
from treadle.worker.event_publisher import ENDINGS
from treadle.worker.executor import AttemptKey, BatchMembers, LoanAnswer, key_of, task_of
from treadle.worker.processes.child import Child, ChildSettings
from treadle.worker.processes.hung_jobs import HungJobs
from treadle.worker.processes.messages import (
    AskForNotices,
    Completing,
    Finished,
    Lend,
    LendAnswered,
    Message,
    OverMemory,
    Pong,
    Progressed,
    Quit,
    Ready,
    Retake,
    Retaken,
    Settled,
)
from treadle.worker.processes.placement import OnDemandPlacement, Placement, SharedPlacement
from treadle.worker.settings import WorkerSettings
from treadle.worker.suspects import ALONE, suspect_group

_CHECK_SECONDS = 0.1
_PAUSE_AFTER_FAILED_START = 2.0
_LEAST_WAIT_TO_CONFIRM = 1.0  # seconds, so that with no grace a child's listeners still hear of its last jobs
ISOLATED_IDLE_SECONDS = 60.0
_SUSPECT_IDLE_SECONDS = 5.0
_SUSPECT_PROCESSES = 8  # at once, or as many as `processes` if that is more

_errors_of = attrgetter("errors")


class Pool:
    """An `Executor` that shares jobs among child processes, and replaces those that die or hang."""

    is_remote = True

    def __init__(
        self, context: AppContext, dispatcher: Dispatcher, worker: WorkerSettings, settings: ChildSettings
    ) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._worker = worker
        self._settings = settings
        self._slots = worker.slots
        self._loop_tasks = set(filter(context.needs_loop, context.definitions))
        self._children: dict[Child, threading.Thread] = {}  # each with the thread that reads its pipe
        self._isolated_tasks = {name for name, each in context.definitions.items() if each.isolated}
        self._shared = SharedPlacement(worker.processes, worker.concurrency)
        self._isolated = OnDemandPlacement(worker.isolated, 1, ISOLATED_IDLE_SECONDS, isolated=True)
        self._suspects = OnDemandPlacement(
            max(_SUSPECT_PROCESSES, worker.processes), worker.concurrency, _SUSPECT_IDLE_SECONDS, isolated=False
        )
        self._placements: tuple[Placement, ...] = self._shared, self._isolated, self._suspects
        self._hung_jobs = HungJobs(worker, self._loop_tasks)
        self._members: dict[AttemptKey, Sequence[Claim]] = {}  # of the batches that are waiting
        self._confirm_by: WeakKeyDictionary[Child, float] = WeakKeyDictionary()  # for a child's latest outcomes
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._has_served = self._closing = False
        self._spawn_at = 0.0

    def capacity(self) -> int:
        with self._lock:
            slots = len(self._isolated.waiting) + len(self._suspects.waiting)
            for child in self._children:
                slots += len(child.jobs) - len(child.lent) + (child.room() if child in self._shared.children else 0)
        return slots if slots < self._slots else self._slots  # a replacement has room for a retired child's jobs too

    def start(self, claims: Sequence[Claim], members: BatchMembers) -> None:
        with self._lock:
            has_isolated = self._isolated_tasks and not self._isolated_tasks.isdisjoint(map(task_of, claims))
            if has_isolated or any(map(_errors_of, claims)):
                for claim in claims:
                    self._queue(claim)
                if self._isolated.waiting or self._suspects.waiting:
                    self._wake.set()
            else:
                self._shared.waiting += claims
            self._members.update(members)
            self._place()

    def stop(self, key: AttemptKey, reason: StopReason) -> None:
        with self._lock:
            for child in self._children:
                if key in child.jobs:
                    return child.ask_to_stop(key, reason)
            for placement in self._placements:
                if claim := placement.withdraw(key):
                    for each in (*self._members.pop(key, ()), claim):
                        self._dispatcher.finished(outcomes.unstarted(each), None)
        return None

    def kill_all(self) -> None:
        """Kills every child now. Their jobs are handed back."""
        with self._lock:
            self._closing = True
            for child in self._children:
                for key in child.jobs:
                    child.ask_to_stop(key, "shutdown")
                child.kill()
        self._wake.set()

    def close(self) -> None:
        """Lets each child quit once it has no jobs, and starts no more."""
        self._closing = True
        self._wake.set()

    def supervise(self, is_stopping: Callable[[], bool]) -> None:
        """Starts, checks and reaps children. It blocks until the pool is closed and they have all ended."""
        while self._children or not self._closing:
            self._wake.wait(_CHECK_SECONDS if self._children else 0.01)
            self._wake.clear()
            for child, reader in list(self._children.items()):
                if child.process.exitcode is not None:
                    reader.join(1)  # its last outcomes may still be in the pipe
                    self._reap(child, is_stopping())
            with self._lock:
                retired = self._hung_jobs.check(self._children)
                self._dismiss_spare()
            for job_id, child in retired:  # not under the lock, which the claim thread takes: a log handler may be slow
                self._context.logger.warning("Job %s did not stop, so process %s will end", job_id, child.process.pid)
            if not self._closing and time.monotonic() >= self._spawn_at:
                self._spawn_missing(is_stopping())

    def _queue(self, claim: Claim) -> None:
        if claim.task in self._isolated_tasks:
            self._isolated.add(claim, ALONE)
        elif group := suspect_group(claim):
            self._suspects.add(claim, group)
        else:
            self._shared.waiting.append(claim)

    def _place(self) -> None:
        for placement in self._placements:
            if placement.waiting:
                placement.place(self._give)

    def _give(self, child: Child, claims: list[Claim]) -> None:
        keys = [key for key in map(key_of, claims) if key in self._members] if self._members else None
        child.give(claims, {key: self._members.pop(key) for key in keys} if keys else {}, self._loop_tasks)
        if child.phase == "retired":
            self._wake.set()

    def _dismiss_spare(self) -> None:
        """Tells the children that are not needed to quit, and kills those that take too long to."""
        for placement in self._placements:
            for child in placement.children:
                if child.phase == "quitting":
                    if time.monotonic() - child.since > max(self._worker.exit_grace, 5):
                        child.kill()
                elif child.jobs or child.phase == "killed" or self._awaits_confirmation(child):
                    continue
                elif (
                    self._closing
                    or child.phase == "retired"
                    or (child.phase == "serving" and placement.is_spare(child))
                ):
                    child.enter("quitting")
                    child.pipe.send(Quit())

    def _awaits_confirmation(self, child: Child) -> bool:
        """Whether a child should stay to hear that its outcomes are stored.

        It stays only for the grace: if it has left a job's transaction open, that outcome lands only once it exits.
        """
        return bool(child.unconfirmed) and not self._closing and time.monotonic() < self._confirm_by[child]

    def _spawn_missing(self, stopping: bool) -> None:
        for placement in self._placements:
            with self._lock:
                missing = placement.missing(stopping=stopping)
            for _ in range(missing):
                self._spawn(placement)

    def _spawn(self, placement: Placement) -> None:
        most_jobs = self._worker.slots + self._worker.most_loans
        child = Child(self._settings, placement.slots, most_jobs, isolated=placement.isolated)
        reader = threading.Thread(target=self._read_messages, args=[child], name="treadle-pipe-reader", daemon=True)
        with self._lock:
            self._children[child] = reader
            placement.children.append(child)
        reader.start()

    def _reap(self, child: Child, stopping: bool) -> None:
        """Removes a child that has ended, and reports an outcome for each job that it still had."""
        if crashed := child.phase not in ("quitting", "killed"):
            child.kill_subprocesses()
        with self._lock:
            del self._children[child]
            next(each for each in self._placements if child in each.children).children.remove(child)
            abandoned = child.abandon_jobs(self._context.local_now())
            # A child that held the GIL could not tell its own listeners of these timeouts.
            unannounced = {
                key for key, asked in child.stopping.items() if asked.reason == "timeout" and child.is_silent()
            }
        child.close_pipes()
        if crashed and not (stopping and child.phase == "starting"):
            jobs = "1 job" if len(abandoned) == 1 else f"{len(abandoned)} jobs"
            about = child.process.pid, child.cause_of_death, jobs
            self._context.logger.error("Process %s %s, with %s", *about, extra={OBSERVED: bool(abandoned)})
        for claim, outcome in abandoned:
            log_outcome(self._context.logger, claim, outcome)
            cause: EventKind | None = "stalled" if crashed else "timeout" if key_of(outcome) in unannounced else None
            self._dispatcher.finished(
                outcome, partial(self._announce, cause) if self._context.events.listeners else None
            )
        if child.phase == "starting" and not stopping:
            if not self._has_served:
                raise TreadleError(f"A worker process {child.cause_of_death} as it started.")
            self._spawn_at = time.monotonic() + _PAUSE_AFTER_FAILED_START

    def _announce(self, cause: EventKind | None, key: AttemptKey, state: State | None) -> None:
        """Tells the supervisor's listeners of a job, since the child whose listeners would have heard is gone."""

        job_id, _ = key

        def announce() -> None:
            if cause:
                self._context.announce(cause, [job_id])
            if state in ENDINGS:
                self._context.announce(state, [job_id])

        threading.Thread(target=announce, name="treadle-lost-job").start()  # not a daemon, so an exit waits

    def _read_messages(self, child: Child) -> None:
        for message in child.pipe.receive():
            with self._lock:
                self._handle_message(child, message)
                if self._shared.waiting or self._isolated.waiting or self._suspects.waiting:
                    self._place()
            if child.phase != "serving":
                self._wake.set()
        with self._lock:
            child.retire()  # it is dying, and must be given nothing more
        wait([child.process.sentinel], _CHECK_SECONDS)
        self._wake.set()

    def _handle_message(self, child: Child, message: Message) -> None:
        match message:
            case Finished(reported, to_confirm):
                ended = child.take_back(list(map(to_outcome, reported)))
                keys = [key for key in map(key_of, ended) if key in to_confirm] if to_confirm else []
                if keys:
                    child.unconfirmed += len(keys)
                    self._confirm_by[child] = time.monotonic() + max(self._worker.exit_grace, _LEAST_WAIT_TO_CONFIRM)
                self._dispatcher.all_finished(ended, dict.fromkeys(keys, partial(self._confirm, child)))
            case Progressed(reports):
                for progress in reports:
                    self._dispatcher.progressed(progress)
            case Completing(key):
                child.completing.add(key)
            case Lend(loan):
                self._dispatcher.lend(loan, partial(self._answer_lend, child, loan.key))
            case Retake(key):
                self._dispatcher.retake(key, partial(self._answer_retake, child, key))
            case AskForNotices(ids):
                self._dispatcher.ask_for_notices(ids, child.pipe.send)
            case Pong(on_loop):
                child.pong(on_loop)
            case OverMemory():
                child.retire()
            case Ready() if child.phase == "starting":
                child.enter("serving")
                self._has_served = True
                self._dispatcher.nudge()

    def _answer_lend(self, child: Child, key: AttemptKey, answer: LoanAnswer) -> None:
        with self._lock:
            if answer == "lent" and key in child.jobs:
                child.lent.add(key)
                self._place()
            child.pipe.send(LendAnswered(key, answer))

    def _answer_retake(self, child: Child, key: AttemptKey) -> None:
        with self._lock:
            child.lent.discard(key)
            child.pipe.send(Retaken(key))

    def _confirm(self, child: Child, key: AttemptKey, state: State | None) -> None:
        with self._lock:
            child.unconfirmed -= 1
            child.pipe.send(Settled(key, state))
