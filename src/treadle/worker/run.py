"""One run of a worker, from its first claim to its last outcome."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs.backlog import is_empty
from treadle.jobs.maintenance import run_maintenance, run_maintenance_until_idle
from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.stores.protocol import DEADLINE
from treadle.worker.dispatcher import Dispatcher
from treadle.worker.executor import Executor
from treadle.worker.history_writer import HistoryWriter
from treadle.worker.left_out import unserved
from treadle.worker.maintenance import Maintenance
from treadle.worker.settings import STOP_PATIENCE, WorkerSettings

_POLL_SECONDS = 0.05


class StopCondition(NamedTuple):
    """When a run ends by itself. By default it goes on until it is stopped."""

    until_empty: bool = False
    one_round: bool = False
    max_time: float | None = None


class WorkerRun:
    """Starts a worker's threads, waits for a stop or for its `StopCondition`, and then shuts down.

    One thread calls `run`. Any thread may call the other methods.
    """

    def __init__(
        self,
        context: AppContext,
        settings: WorkerSettings,
        until: StopCondition,
        *,
        paused: bool = False,
        left_out: Sequence[str] = (),
    ) -> None:
        self.dispatcher = Dispatcher(context, settings)
        self.started = threading.Event()
        self.emptied = False  # it ended with nothing left to run
        self._context = context
        self._settings = settings
        self._until = until
        self._left_out = left_out  # the isolated tasks, if the worker is embedded
        self._lock = threading.Lock()  # keeps a stop, a pause and a resume in order
        self._paused = paused
        self._grace_ends: float | None = None
        self._aborted_at = inf

    def run(self, executor: Executor) -> None:
        """Blocks until the run is over."""
        self.dispatcher.start(executor)
        maintenance = history = None
        try:
            history = HistoryWriter(self._context, self.dispatcher.history)
            ends = time.monotonic() + (inf if self._until.max_time is None else self._until.max_time)
            self._begin(ends)
            maintenance = Maintenance(self._context, self.dispatcher, self._settings.poll)
            self._wait_until(lambda: self._is_over(ends), 1 if self._until == StopCondition() else _POLL_SECONDS)
        finally:
            try:
                self._shut_down(executor, maintenance)
            finally:
                if history:
                    history.close(0 if self._is_out_of_time() or self.dispatcher.status.fault else STOP_PATIENCE * 2)
        if self._until.until_empty and not self.emptied and self._can_use_store():
            self.emptied = self._has_no_backlog()  # the grace may have been enough

    @property
    def is_stopping(self) -> bool:
        """Whether `stop` has been called."""
        return self._grace_ends is not None

    def stop(self, grace: float | None = None) -> None:
        """Stops claiming, and gives running jobs `grace` seconds. A second call can only shorten the grace."""
        ends = time.monotonic() + (self._settings.grace if grace is None else grace)
        with self._lock:
            self._grace_ends = min(ends, self._grace_ends or ends)
            self.dispatcher.stop_claiming()
        self.dispatcher.changed.set()

    def abort(self) -> None:
        """Stops with no grace, and with no waiting for a store that is out of reach."""
        self._aborted_at = min(self._aborted_at, time.monotonic())
        self.stop(0)

    def pause(self) -> None:
        """Stops claiming. It waits for a claim in flight, which could take a job that is enqueued after this call."""
        with self._lock:
            self._paused = True
            self.dispatcher.stop_claiming()
            caught_up = self.dispatcher.barrier()
        while not caught_up() or self.dispatcher.status.claim_in_flight:
            time.sleep(0.001)

    def resume(self) -> None:
        """Claims again, unless the run is stopping."""
        with self._lock:
            self._paused = False
            self._start_claiming()

    def is_empty(self, since: float = -inf) -> bool:
        """Whether nothing is left to run, as found by a claim that began after `since`, by `perf_counter`."""
        # A job that has fallen due shows as scheduled until an exchange makes it ready, so the store alone cannot say.
        status = self.dispatcher.status
        if not status.is_idle or not (self._paused or status.drained_at > since):
            return False
        return self._has_no_backlog() and self.dispatcher.status.is_idle

    def _begin(self, ends: float) -> None:
        dispatcher = self.dispatcher
        while not dispatcher.tried_store.wait(_POLL_SECONDS) and not self.is_stopping and time.monotonic() < ends:
            pass
        if (fault := dispatcher.status.fault) and (self._until.one_round or isinstance(fault, IncompatibleStore)):
            raise fault
        if dispatcher.scheduler and not fault:
            try:
                if self._until.until_empty or self._until.one_round:
                    run_maintenance_until_idle(self._context, dispatcher.scheduler, dispatcher.lease.trusts_others)
                else:
                    dispatcher.scheduler.tick()  # so that a new schedule has begun by the time that the worker has
            except Exception as error:
                self._context.report(error)
        with self._lock:
            self.started.set()
            self._start_claiming()

    def _start_claiming(self) -> None:
        if self.started.is_set() and not self._paused and not self.is_stopping:
            self.dispatcher.start_claiming(one_round=self._until.one_round)

    def _is_over(self, ends: float) -> bool:
        status = self.dispatcher.status
        if isinstance(status.fault, IncompatibleStore):
            raise status.fault
        if self.is_stopping or time.monotonic() >= ends:
            return True
        if self._until.one_round:
            return self._paused or status.round_is_over
        self.emptied = self._until.until_empty and self.is_empty()
        return self.emptied

    def _shut_down(self, executor: Executor, maintenance: Maintenance | None) -> None:
        dispatcher = self.dispatcher
        # A store that refuses this worker can record no outcome, and may be handing its jobs to others already.
        is_refused = isinstance(dispatcher.status.fault, IncompatibleStore)
        self.stop(0 if is_refused else None)
        caught_up = dispatcher.barrier()
        self._wait_until(lambda: (caught_up() and dispatcher.status.is_idle) or self._grace_is_over())
        self._stop_running_jobs(executor)
        if not is_refused:
            self._wait_for_outcomes()
        if maintenance:
            maintenance.close(0 if self._is_out_of_time() else STOP_PATIENCE)
            if dispatcher.status.claimed and self._can_use_store():
                with suppress(StoreUnavailable):  # the follow-up that its last outcomes call for
                    run_maintenance(self._context, lambda: False, prune=False)
        dispatcher.close(STOP_PATIENCE * 2 if dispatcher.status.is_idle and not self._is_out_of_time() else 0)

    def _stop_running_jobs(self, executor: Executor) -> None:
        """A supervisor kills within this wait what does not stop. An embedded worker holds it in the background."""
        ends = time.monotonic() + STOP_PATIENCE * 2
        caught_up = self.dispatcher.barrier()

        def all_stopped() -> bool:
            # Not through the claim thread, which may be waiting for a store that is out of reach.
            for key in self.dispatcher.status.held:
                executor.stop(key, "shutdown")
            return (caught_up() and self.dispatcher.status.is_idle) or time.monotonic() >= ends

        self._wait_until(all_stopped)

    def _wait_for_outcomes(self) -> None:
        """Gives the store as long as one call may take, to record the last outcomes."""
        dispatcher, ends = self.dispatcher, time.monotonic() + DEADLINE
        if dispatcher.status.held:
            caught_up = dispatcher.barrier()
            self._wait_until(lambda: (caught_up() and not dispatcher.status.has_outcomes) or time.monotonic() >= ends)

    def _has_no_backlog(self) -> bool:
        with suppress(StoreUnavailable):
            nobody_runs = unserved(self._context, self._left_out)
            return is_empty(self._context.store, self.dispatcher.stored_names, self._settings.queues, nobody_runs)
        return False

    def _can_use_store(self) -> bool:
        """Whether the shutdown has gone well enough to make one more call of the store."""
        status = self.dispatcher.status
        return status.is_idle and not status.fault and not self._is_out_of_time()

    def _grace_is_over(self) -> bool:
        return self._grace_ends is not None and time.monotonic() >= self._grace_ends

    def _is_out_of_time(self) -> bool:
        return time.monotonic() >= self._aborted_at + STOP_PATIENCE

    def _wait_until(self, done: Callable[[], bool], poll: float = _POLL_SECONDS) -> None:
        while not done() and not self._is_out_of_time():
            self.dispatcher.changed.wait(poll)
            self.dispatcher.changed.clear()
