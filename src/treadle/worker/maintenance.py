"""The thread that does a worker's maintenance, so that none of it delays a claim."""

import threading
import time

from treadle.context import AppContext
from treadle.jobs.clock_watch import RECOVERY_DELAY, ClockWatch
from treadle.jobs.history_merge import merge_history
from treadle.jobs.maintenance import run_maintenance, shorten_future_leases
from treadle.jobs.roster import RENEWAL_SECONDS, join_roster
from treadle.limits.pauses import delete_ended_pauses
from treadle.stores.types import Micros, SweepResult
from treadle.worker.dispatcher import Dispatcher
from treadle.worker.threads import start_thread

_LONGEST_INTERVAL = 1.0
_ENDED_PAUSES_INTERVAL = 60.0
_HISTORY_INTERVAL = 5.0
_PRUNING_PAUSE = 0.005  # between batches, so that a backlog of old jobs leaves room for new ones
_LONGEST_PAUSE = 0.1  # after a round that found work
_FEW_JOBS = 100


class Maintenance:
    """Runs recovery, expiry, follow-up, pruning and ticks: each second, or at once when an exchange calls for it.

    It also has the worker's declarations checked.
    """

    def __init__(self, context: AppContext, dispatcher: Dispatcher, poll: float) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._interval = min(poll, _LONGEST_INTERVAL)
        self._closing = threading.Event()
        self._recovers_from = time.monotonic() + RECOVERY_DELAY
        self._watch = ClockWatch(context)
        self._steps_back_handled: int | None = None  # None at first: the clock may have gone back before the start
        self._thread = start_thread("treadle-maintenance", self._run)

    def close(self, timeout: float) -> None:
        """Ends the thread, and waits up to `timeout` for it."""
        self._closing.set()
        self._dispatcher.needs_followup.set()
        self._dispatcher.followup_is_urgent.set()
        self._thread.join(timeout)

    def _trusts_leases(self) -> bool:
        return time.monotonic() >= self._recovers_from and self._dispatcher.lease.trusts_others()

    def _handle_step_back(self, now: Micros) -> None:
        """Mends the leases and the schedules that a step back has left in the future. A brief run leaves it out."""
        if self._steps_back_handled != self._watch.steps_back and time.monotonic() >= self._recovers_from:
            shorten_future_leases(self._context, now)
            if self._dispatcher.scheduler:
                self._dispatcher.scheduler.review_cursors()
            self._steps_back_handled = self._watch.steps_back

    def _pause_after(self, swept: SweepResult, until: float) -> None:
        """After a round that found only a few completed jobs, waits for an exchange to call for the next.

        That round seldom leaves a flag, and another would slow the claim of the jobs that it released. Nothing waits
        for the follow-up of children whose gatherer had notices, so many of those share a round.
        """
        dispatcher, jobs = self._dispatcher, swept.needs_followup
        if swept.expired or swept.lost or len(jobs) > _FEW_JOBS or any(job.state != "completed" for job in jobs):
            return
        call = dispatcher.followup_is_urgent if dispatcher.are_noticed(jobs) else dispatcher.needs_followup
        if not self._closing.is_set():
            call.wait(min(_LONGEST_PAUSE, until - time.monotonic()))

    def _run(self) -> None:
        dispatcher = self._dispatcher
        prune_at = pauses_at = next_tick = 0.0
        history_at = 0.0
        roster_at = time.monotonic() + RENEWAL_SECONDS
        while not self._closing.is_set():
            dispatcher.needs_followup.clear()
            dispatcher.followup_is_urgent.clear()
            prune = time.monotonic() >= prune_at
            try:
                swept = run_maintenance(self._context, self._trusts_leases, self._watch, prune=prune)
                self._handle_step_back(swept.now)
                if prune or time.monotonic() >= next_tick:  # so a round for follow-up alone reads no schedules
                    scheduler = dispatcher.scheduler
                    next_tick = time.monotonic() + (scheduler.tick() if scheduler else self._interval)
                if dispatcher.scheduler and dispatcher.declarer.check():
                    dispatcher.scheduler.review_cursors()
                if time.monotonic() >= pauses_at:
                    delete_ended_pauses(self._context.store)
                    pauses_at = time.monotonic() + _ENDED_PAUSES_INTERVAL
                if time.monotonic() >= history_at:
                    history_at = time.monotonic() + _HISTORY_INTERVAL
                    merge_history(self._context.store)
                if time.monotonic() >= roster_at and dispatcher.lease.trusts_others() and not self._closing.is_set():
                    join_roster(self._context.store, dispatcher.lease.owner.id)
                    roster_at = time.monotonic() + RENEWAL_SECONDS
            except Exception as error:
                self._context.report(error)
                time.sleep(self._interval)
                continue
            if prune:
                prune_at = time.monotonic() + (_PRUNING_PAUSE if swept.more else self._interval)
            if swept.needs_followup or swept.expired or swept.lost:
                dispatcher.changed.set()
                self._pause_after(swept, min(prune_at, next_tick))
            elif not self._closing.is_set():
                dispatcher.needs_followup.wait(min(prune_at, next_tick) - time.monotonic())
