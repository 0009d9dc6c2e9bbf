"""The claim thread: the loop that claims jobs and records their outcomes, and the way to post to it."""

import json
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from treadle.context import AppContext
from treadle.jobs.attempt import Notice
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.jobs.maintenance import recover_forgotten
from treadle.jobs.outcomes import StopReason
from treadle.jobs.roster import join_roster, leave_roster
from treadle.limits.retry_pauses import write_pauses
from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.schedules.scheduler import Scheduler
from treadle.stores.protocol import PipeliningStore
from treadle.stores.types import Outcome, Progress, StoredJob
from treadle.tasks.held_names import HeldNames
from treadle.worker.claim_state import MAX_IN_FLIGHT, ClaimState
from treadle.worker.claim_status import ClaimStatus
from treadle.worker.declarer import Declarer
from treadle.worker.exchange import Exchange
from treadle.worker.executor import AttemptKey, Confirm, Executor, Loan, LoanAnswer, key_of
from treadle.worker.lease import Lease
from treadle.worker.receipts import Receipt
from treadle.worker.settings import RETRY_SECONDS, WorkerSettings
from treadle.worker.threads import DaemonThreadPool, start_thread
from treadle.worker.work_listener import WorkListener

_TICK_THREADS = 3
_LONGEST_SLEEP = 1.0  # seconds; an executor's capacity can change with no message

Message = Callable[[ClaimState], object]


class Dispatcher:
    """Runs the claim loop. Any thread may call its public methods.

    Only the claim thread has the `ClaimState`. Other threads change it by posting a message, which is a function that
    the claim thread calls with the state. They read it through `status`, a copy that the claim thread replaces.
    """

    def __init__(self, context: AppContext, settings: WorkerSettings) -> None:
        self.tasks = settings.task_names(context)
        self.stored_names = context.aliases.all_names(self.tasks)  # that the jobs of those tasks may have
        self.status = ClaimStatus()
        self.lease = Lease(context, settings.lease, lambda: self.status, self._on_heartbeat, self._on_heartbeat_fault)
        self.scheduler: Scheduler | None = None  # set once, when the worker has registered
        self.tried_store = threading.Event()  # the worker has registered, or failed to
        self.changed = threading.Event()  # wakes the `WorkerRun`, whose wait may be over
        self.needs_followup = threading.Event()  # wakes `Maintenance`
        self.followup_is_urgent = threading.Event()  # it may be for a job that is not one of `_noticed`
        self.history = HistoryRecorder(context)
        self._context = context
        self._settings = settings
        self._declarations = context.declarations(self.tasks)
        self.declarer = Declarer(context, self._declarations, self.lease, self._on_round_trip)
        self._held_names = HeldNames(context.name)
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._callbacks = DaemonThreadPool(1, "treadle-callbacks")
        self._noticed: deque[str] = deque(maxlen=200)  # the latest jobs of `ask_for_notices`, newest first
        self._in_loop = threading.Event()
        self._closing = threading.Event()
        self._barriers: list[threading.Event] = []  # the claim thread's own; see `barrier`

    def start(self, executor: Executor) -> None:
        """Starts the claim thread, which claims nothing until `start_claiming`."""
        self._thread = start_thread("treadle-claim", partial(self._run, executor))

    def start_claiming(self, *, one_round: bool) -> None:
        """Begins or resumes claiming."""
        self._inbox.put(lambda state: state.start_claiming(one_round=one_round))

    def stop_claiming(self) -> None:
        """Ends claiming. A claim that is in flight still starts its jobs."""
        self._inbox.put(ClaimState.stop_claiming)

    def nudge(self) -> None:
        """Says that there may be new work, or new room for it."""
        self._inbox.put(ClaimState.nudge)

    def barrier(self) -> Callable[[], bool]:
        """Returns a test of whether `status` has caught up with all that was posted before this call."""
        reached = threading.Event()
        self._inbox.put(lambda _: self._barriers.append(reached))
        return lambda: reached.is_set() or not self._in_loop.is_set()

    def are_noticed(self, jobs: Sequence[Outcome] | Sequence[StoredJob]) -> bool:
        """Whether handlers of this worker have asked for notices of all these jobs, since the last suspension."""
        return all(job.id in self._noticed for job in jobs)

    def close(self, timeout: float) -> None:
        """Ends the loop once it holds no job, and waits up to `timeout` for that."""
        self._closing.set()
        self.stop_claiming()
        self._thread.join(timeout)

    # As an `OutcomeSink`

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        self.all_finished([outcome], {key_of(outcome): confirm} if confirm else None)

    def all_finished(self, outcomes: Sequence[Outcome], confirms: Mapping[AttemptKey, Confirm] | None) -> None:
        """Does what `finished` does for many outcomes, in one message."""
        self._inbox.put(lambda state: state.add_outcomes(outcomes, confirms))

    def progressed(self, progress: Progress) -> None:
        self.lease.add_progress(progress)

    def timing(self, key: AttemptKey) -> None:
        """Does nothing: only a supervisor can enforce a timeout from outside."""

    def completing(self, key: AttemptKey) -> None:
        """Does nothing: only a supervisor would kill a job that seems lost."""

    def lend(self, loan: Loan, on_answer: Callable[[LoanAnswer], object]) -> None:
        self._inbox.put(lambda state: state.lend(loan, on_answer))

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        self._inbox.put(lambda state: state.retake(key, on_slot))

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        self._noticed.extendleft(ids)
        self._inbox.put(lambda state: state.ask_for_notices(ids, on_notice))

    # On the claim thread

    def _run(self, executor: Executor) -> None:
        if not (listener := self._register()):
            return
        store = self._context.store
        pipelining = store if executor.is_remote and isinstance(store, PipeliningStore) else None
        senders = DaemonThreadPool(MAX_IN_FLIGHT, "treadle-exchange")
        for pool in self._callbacks, senders:
            pool.start()
        self._in_loop.set()
        self.tried_store.set()
        try:
            state = ClaimState(self._context, self._settings, executor, self._deliver, self.history)
            self._loop(state, listener, senders, pipelining)
        finally:
            self._in_loop.clear()
            self._callbacks.close()
            senders.close()
            listener.close()
            self.lease.close()
        if not self.status.fault:
            with suppress(StoreUnavailable):  # the lease then runs out by itself
                leave_roster(self._context.store, self.lease.owner.id)
                self.lease.give_up()

    def _loop(
        self, state: ClaimState, listener: WorkListener, senders: DaemonThreadPool, pipelining: PipeliningStore | None
    ) -> None:
        wake_at = 0.0
        while True:
            try:
                self._apply_messages(state, wake_at)
                if isinstance(state.fault, IncompatibleStore) or (self._closing.is_set() and state.can_close()):
                    last = state.status()  # no reply will be read, so the shutdown must not wait for one
                    self._publish(last._replace(claim_in_flight=False, has_outcomes=False, is_idle=not last.held))
                    return
                exchange = state.next_exchange()
                self._publish(state.status())
                overlaps = exchange and exchange.outcomes and pipelining and state.is_busy and pipelining.pipelines()
                if exchange and (exchange.is_in_background or overlaps):
                    # The worker is busy. This thread stays free to start jobs, or to make the next exchange.
                    senders.submit([partial(self._send_and_post, exchange)])
                elif exchange:
                    apply_answer = self._send(exchange)
                    apply_answer(state)
                    wake_at = 0
                    continue
                has_room = state.has_room()
                listener.set_wanted(has_room)
                wake_at = state.next_wakeup(has_room=has_room)
            except Exception as error:  # such as an executor that cannot start a thread
                self._report(error)
                wake_at = time.monotonic() + RETRY_SECONDS

    def _apply_messages(self, state: ClaimState, wake_at: float) -> None:
        """Sleeps until there is a message or it is `wake_at`, and then applies all that have been posted."""
        try:
            first = self._inbox.get(timeout=min(max(wake_at - time.monotonic(), 0), _LONGEST_SLEEP))
        except queue.Empty:
            return
        first(state)
        for _ in range(self._inbox.qsize()):
            self._inbox.get()(state)

    def _publish(self, status: ClaimStatus) -> None:
        self.status = status
        if status.is_idle or status.fault or self._barriers:
            while self._barriers:
                self._barriers.pop().set()
            self.changed.set()

    def _register(self) -> WorkListener | None:
        """Stores the app's declarations and begins the lease. It keeps trying through an outage."""
        while not self._closing.is_set():
            try:
                self._held_names = self.declarer.declare()
                scheduler = Scheduler(self._context, self._declarations.manifests, threads=_TICK_THREADS)
                about = {"host": socket.gethostname(), "pid": os.getpid(), "queues": self._settings.queues}
                times = {"since": scheduler.up_since, "lease": self.lease.owner.lease}
                code = {"tasks": self.stored_names, "cursors": scheduler.cursor_ids, "slots": self._settings.slots}
                limits = self._declarations.record_name
                self.lease.begin(json.dumps({**about, **code, **times, "limits": limits}), limits)
                self.declarer.confirm()
                join_roster(self._context.store, self.lease.owner.id)
                listener = WorkListener(self._context, self.nudge)
            except Exception as error:
                self._report(error)
                self._publish(ClaimStatus(fault=error))
                self.tried_store.set()
                if isinstance(error, IncompatibleStore):
                    break
                self._closing.wait(RETRY_SECONDS)
            else:
                self.lease.keep_renewing()
                self.status, self.scheduler = ClaimStatus(), scheduler
                return listener
        return None

    def _deliver(self, receipts: list[Receipt]) -> None:
        self._callbacks.submit([partial(self._run_callbacks, receipts)])

    # On the claim thread, or on a sender thread

    def _send_and_post(self, exchange: Exchange) -> None:
        self._inbox.put(self._send(exchange))

    def _send(self, exchange: Exchange) -> Message:
        """Calls the store, and returns a message with its reply or its failure."""
        try:
            self.lease.flush_progress(exchange.keys)  # the store would refuse a job's progress after its outcome
            outcomes = write_pauses(self._context, exchange.outcomes)
            store = self._context.store
            reply = self._context.aliases.exchange(
                store, self.lease.owner, exchange.number, outcomes, exchange.requests
            )
            if (claims := self._held_names.adopt(reply.claims)) is not reply.claims:
                reply = reply._replace(claims=claims)
        except Exception as error:
            self._report(error)
            return partial(ClaimState.exchange_failed, exchange=exchange, error=error)
        if reply.needs_followup:
            self.needs_followup.set()
            if self._noticed and any(each.state == "waiting" for each in outcomes):
                self._noticed.clear()  # a gatherer may have given up its wait in place, and now needs the follow-up
            if not self.are_noticed(outcomes):
                self.followup_is_urgent.set()
        return lambda state: state.apply_reply(exchange, reply)

    # On the thread that called the store

    def _on_heartbeat(self, stops: Mapping[AttemptKey, StopReason], unexpected: Collection[AttemptKey]) -> None:
        def apply(state: ClaimState) -> None:
            state.apply_heartbeat(stops)
            if forgotten := state.find_forgotten(unexpected):
                self._callbacks.submit([partial(self._recover, forgotten)])

        self._inbox.put(apply)

    def _on_round_trip(self, seconds: float) -> None:
        if self._context.store.shared:  # any other store is near, however slow
            self._inbox.put(lambda state: state.note_round_trip(seconds))

    def _on_heartbeat_fault(self, error: Exception) -> None:
        self._inbox.put(lambda state: state.heartbeat_failed(error))
        self._report(error)

    def _report(self, error: Exception) -> None:
        """Logs a fault and tells listeners of it, on a new thread, where their slowness costs no lease."""
        self.lease.note_interruption()
        if not isinstance(error, IncompatibleStore):  # the `WorkerRun` raises that one
            with suppress(RuntimeError):  # the system allows no more threads
                start_thread("treadle-fault", partial(self._context.report, error))

    # On the callback thread

    def _recover(self, forgotten: list[AttemptKey]) -> None:
        try:
            recover_forgotten(self._context, dict(forgotten))
        except Exception as error:  # the next heartbeat finds them again
            self._report(error)

    def _run_callbacks(self, receipts: list[Receipt]) -> None:
        for outcome, state, confirm in receipts:
            if state is None:
                self._context.logger.warning(
                    "The outcome of job %s was refused: its lease was lost", outcome.id, extra={"job_id": outcome.id}
                )
            try:
                if confirm:
                    confirm(key_of(outcome), state)
            except Exception as error:
                self._report(error)
        self._inbox.put(ClaimState.receipts_delivered)
