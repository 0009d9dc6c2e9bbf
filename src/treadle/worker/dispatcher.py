"""The thread that claims jobs, records their outcomes and renews the lease. It runs no user's code."""

import json
import os
import socket
import threading
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import NamedTuple

from treadle.client.hub import Hub
from treadle.lifecycle.declarations import declare
from treadle.lifecycle.schedules import Ticker
from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.model.names import new_id
from treadle.model.outcomes import StopReason, unstarted
from treadle.model.records import FULL_LOAD, SECOND, Claim, Demand, Exchanged, Holder, Outcome, Progress
from treadle.worker.batches import Batches
from treadle.worker.crew import Confirm, Crew, Key, Riders, key_of
from treadle.worker.lease import Lease
from treadle.worker.settings import WorkerSettings
from treadle.worker.waker import Waker
from treadle.worker.wakeup import Wakeup

_result = attrgetter("result")

_PAUSE_AFTER_FAULT = 0.25
_WORTH_HALVING = 32  # slots; with fewer, the second exchange costs more than the overlap gains


class _Exchange(NamedTuple):
    number: int
    outcomes: list[Outcome]
    demands: list[Demand]


class Dispatcher:
    crew: Crew  # set before it starts

    def __init__(self, hub: Hub, settings: WorkerSettings) -> None:
        self.tasks = settings.task_names(hub)
        self.lease = Lease(hub, Holder(new_id(), round(settings.lease * SECOND)), settings.lease)
        self.ticker: Ticker | None = None  # once it has reached the store
        self.held: set[Key] = set()  # claimed, with no outcome recorded yet
        self.claimed = 0
        self.is_watched = True  # someone waits for it to hold nothing
        self.fault: Exception | None = None  # of the latest call to the store
        self.tried = threading.Event()  # it has reached the store, or failed to
        self.changed = threading.Event()  # it holds nothing, or met a fault
        self.attention = threading.Event()  # the store has jobs that need it
        self._hub = hub
        self._settings = settings
        self._declarations = hub.declarations(self.tasks)
        self._batches = Batches({name: each for name in self.tasks if (each := hub.definitions[name].batching)})
        self._outcomes: list[Outcome] = []
        self._confirms: dict[Key, Confirm] = {}
        self._unanswered: _Exchange | None = None
        self._number = self._turn = self._last_full_look = self._looks_before = 0
        self._claiming = self._one_round = self._closing = self._nudged = False
        self._look_at = 0.0
        self._wake = Wakeup()
        self._exchanging = threading.RLock()
        self._waker: Waker | None = None
        self._thread = threading.Thread(target=self._run, name="treadle-dispatcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def claim(self, *, one_round: bool = False) -> None:
        self._claiming, self._one_round = True, one_round
        self.nudge()

    def stop_claiming(self, *, wait: bool) -> None:
        """With `wait`, it outlasts a claim that is under way, which could take a job enqueued after this returns."""
        self._claiming = False
        self._wake.set()
        if wait:
            with self._exchanging:
                pass

    def nudge(self) -> None:
        self._nudged = True
        self._wake.set()

    def look_again(self) -> None:
        self._looks_before = self._number
        self.nudge()

    @property
    def has_looked(self) -> bool:
        """Whether a claim that began after `look_again`, or the start, has reached the end of the due jobs."""
        return self._last_full_look > self._looks_before

    @property
    def is_idle(self) -> bool:
        return not self._unanswered and not self.held

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes or (self._unanswered and self._unanswered.outcomes))

    @property
    def round_is_over(self) -> bool:
        return self._one_round and not self._claiming and self.is_idle

    def close(self, timeout: float) -> None:
        """It goes on in the background for as long as it holds a job."""
        self._claiming, self._closing = False, True
        self._wake.set()
        self._thread.join(timeout)

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        if confirm:
            self._confirms[outcome[:2]] = confirm
        self._outcomes.append(outcome)
        self._wake.set()

    def all_finished(self, outcomes: Sequence[Outcome], confirms: Mapping[Key, Confirm]) -> None:
        self._confirms.update(confirms)
        self._outcomes.extend(outcomes)
        self._wake.set()

    def progressed(self, progress: Progress) -> None:
        if self.lease.note(progress):
            self._wake.set()

    def timing(self, key: Key, timeout: float) -> None:
        """Only a supervisor can act on this, and on the next."""

    def completing(self, key: Key) -> None:
        pass

    def _run(self) -> None:
        while not (self._closing and self._holds_nothing()):
            self._wake.clear()
            try:
                pause = self._step()
            except Exception as error:
                self._fail(error)
                if isinstance(error, IncompatibleStore):
                    break
                time.sleep(_PAUSE_AFTER_FAULT)
                continue
            self.fault = None
            if not self.held and self.is_watched:
                self.changed.set()
            if pause > 0 and not (self._closing and not self.held):
                self._wake.wait(pause)
        if self._waker:
            self._waker.close()
        if not self.fault:
            with suppress(StoreUnavailable):  # the lease then runs out by itself
                self.lease.give_up()

    def _holds_nothing(self) -> bool:
        with self._exchanging:
            return not self.held and bool(self.fault or not self._unanswered)

    def _fail(self, error: Exception) -> None:
        self.fault = error
        self.lease.interrupted()
        if not isinstance(error, IncompatibleStore):
            # On another thread, where a slow listener costs no lease.
            threading.Thread(target=self._hub.report, args=[error], name="treadle-fault", daemon=True).start()
        self.tried.set()
        self.changed.set()

    def _step(self) -> float:
        """Returns how long there is nothing more to do."""
        if self._waker is None:
            self._waker = self._report_for_duty()
            self.tried.set()
        with self._exchanging:
            if time.monotonic() >= self.lease.next_beat(busy=bool(self.held)):
                self._beat()
            self._trade()
            closes_at = self._batches.closes_at if self._batches.in_use else inf
            hungry = self._free(0) > 0 or closes_at < inf
        if hungry != self._waker.hungry.is_set():
            (self._waker.hungry.set if hungry else self._waker.hungry.clear)()
        due = min(self.lease.next_beat(busy=bool(self.held)), closes_at)
        return (min(due, self._look_at) if hungry else due) - time.monotonic()

    def _look_now(self) -> None:
        """The waker's thread claims for an idle worker, which is sooner than waking this one's."""
        self._nudged = True
        if not self.fault and self._exchanging.acquire(blocking=False):
            try:
                self._trade()
            except Exception as error:
                self._fail(error)
            finally:
                self._exchanging.release()
        self._wake.set()

    def _trade(self) -> None:
        # One with no reply is sent again as it was, so that the store repeats its claims.
        self._unanswered = self._unanswered or self._compose()
        if self._unanswered:
            self._exchange(self._unanswered)
        elif self._batches.in_use:
            self._start([], [])

    def _report_for_duty(self) -> Waker:
        declare(self._hub.store, self._declarations)
        ticker = Ticker(self._hub, self._declarations.recipes)
        about = {"host": socket.gethostname(), "pid": os.getpid(), "queues": self._settings.queues, "tasks": self.tasks}
        self.lease.holder = self.lease.holder._replace(about=json.dumps(about | {"since": ticker.up_since}))
        self._beat()
        self.ticker = ticker
        return Waker(self._hub, self._look_now)

    def _free(self, leaving: int) -> int:
        return self.crew.capacity() - len(self.held) + self._batches.riding + leaving if self._claiming else 0

    def _largest_claim(self) -> int:
        """Half of the slots at a time, so that other processes run one half while the store deals with the other."""
        capacity = self.crew.capacity()
        return (capacity + 1) // 2 if self.crew.is_remote and capacity >= _WORTH_HALVING else capacity

    def _next_outcomes(self) -> list[Outcome]:
        outcomes = self._outcomes[:]  # other threads only append
        if sum(map(len, filter(None, map(_result, outcomes)))) >= FULL_LOAD:
            sizes = list(accumulate(len(outcome.result or "") for outcome in outcomes))
            del outcomes[bisect_left(sizes, FULL_LOAD) + 1 :]
            self._wake.set()  # for the rest
        del self._outcomes[: len(outcomes)]
        return outcomes

    def _compose(self) -> _Exchange | None:
        outcomes = self._next_outcomes()
        demands = []
        if self._batches.in_use:
            self._batches.leave(list(map(key_of, outcomes)))
            demands = self._batches.top_ups(self._settings.queues, self._turn) if self._may_top_up else []
        is_time = self._nudged or time.monotonic() >= self._look_at or (demands and not self._batches.closes_at)
        if (wanted := min(self._free(len(outcomes)), self._largest_claim())) > 0:
            demands.append(Demand(self.tasks, self._settings.queues, wanted, self._turn))
        if not outcomes and not (demands and is_time):
            return None
        self._nudged = False
        self._number += 1
        return _Exchange(self._number, outcomes, demands)

    @property
    def _may_top_up(self) -> bool:
        return self._claiming or self._one_round

    def _start(self, claims: list[Claim], topped_up: list[str]) -> None:
        riders: Riders = {}
        if self._batches.in_use:
            claims, riders = self._batches.sort(claims, topped_up, hurry=self._one_round, more=self._may_top_up)
        if claims:
            self.crew.start(claims, riders)

    def _exchange(self, exchange: _Exchange) -> None:
        keys = list(map(key_of, exchange.outcomes))
        if self.lease.has_progress_of(keys):
            self._beat()  # a job's last report would be refused after its outcome
        reply = self._hub.store.exchange(self.lease.holder, *exchange)
        self.held.update(map(key_of, reply.claims))
        self._unanswered = None  # now, so that no fault below can start these jobs twice
        self.claimed += len(reply.claims)
        self._turn += bool(reply.claims)
        cut_short = reply.next_at is not None and reply.next_at <= reply.now
        top_ups = [] if cut_short else [each.tasks[0] for each in exchange.demands if each.tasks is not self.tasks]
        self._start(reply.claims, top_ups)
        if reply.overruled or self._confirms:
            self._confirm(exchange.outcomes, reply)
        self.held.difference_update(keys)
        if reply.attention:
            self.attention.set()
        self._plan_next_look(exchange, reply)

    def _confirm(self, outcomes: list[Outcome], reply: Exchanged) -> None:
        for outcome in outcomes:
            state = reply.overruled.get(outcome.id, outcome.state)
            if state is None:
                self._hub.logger.warning(
                    "The outcome of job %s was refused: its lease was lost", outcome.id, extra={"job_id": outcome.id}
                )
            if confirm := self._confirms.pop(outcome[:2], None):
                confirm(outcome[:2], state)

    def _plan_next_look(self, exchange: _Exchange, reply: Exchanged) -> None:
        short = len(reply.claims) < sum(demand.limit for demand in exchange.demands)
        wait = 0.0
        if short:
            due = inf if reply.next_at is None else (reply.next_at - reply.now) / SECOND
            wait = min(self._settings.poll, due)
        self._look_at = time.monotonic() + wait
        if wait > 0:
            self._last_full_look = exchange.number
        if self._one_round and exchange.demands and (reply.claims or wait > 0):
            self._claiming = False

    def _beat(self) -> None:
        requests = {held[:2]: held.request for held in self.lease.beat()}
        stopping: dict[Key, StopReason] = {
            key: "cancel" if key in requests else "lost" for key in self.held if requests.get(key, "lost")
        }
        for claim in self._batches.withdraw(stopping):
            self.finished(unstarted(claim), None)
        for key in stopping.keys() - self._batches.needed(stopping):
            self.crew.stop(key, stopping[key])
