"""An app on an empty store of its own, with a clock that moves only on request."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import count
from typing import Any, cast

from treadle.app import App
from treadle.client.info import JobFailed, JobInfo
from treadle.client.task import Task
from treadle.lifecycle.declarations import declare
from treadle.lifecycle.schedules import Ticker
from treadle.lifecycle.upkeep import catch_up
from treadle.model.outcomes import Retry
from treadle.model.records import FINISHED, SECOND, STATES, Claim, Demand, Enqueued, Holder, Micros, NewJob, Outcome
from treadle.model.times import Duration, to_datetime, to_micros
from treadle.model.timetable import Cursor, Timetable
from treadle.stores.protocol import UserTransaction
from treadle.stores.sqlite import SqliteStore
from treadle.testing.inline import InlineRunner, Reports, run_on_new_loop
from treadle.worker.runner import open_runner

_HOLDER = Holder("sandbox", 50 * 365 * 86_400 * SECOND)


@contextmanager
def isolate(app: App) -> Iterator["Sandbox"]:
    """Gives the app an empty memory store and a still clock for the block. It accepts any `tx=`."""
    real, app._hub.store = app._hub.store, _Store.memory("treadle")
    try:
        yield Sandbox(app)
    finally:
        app._hub.store = real


class _Store(SqliteStore):
    ignores_transactions = True

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        return self.enqueue(jobs)

    def settle_in(self, tx: UserTransaction, outcome: Outcome) -> bool:
        return not self.exchange(_HOLDER, 0, [outcome], []).overruled


class _Ticker(Ticker):
    def _due(self, timetable: Timetable, cursor: Cursor, now: Micros, task: str | None) -> tuple[list[Micros], Micros]:
        """One job for the latest tick, so that a jump of a month does not make one for each second of it."""
        return replace(timetable, missed="run").due(cursor, now, lambda: now + 1)


class Sandbox:
    def __init__(self, app: App) -> None:
        self._app = app
        self._hub = app._hub
        self._now = time.time_ns() // 1000
        self._numbers = count(1)
        app.store.clock = lambda: self._now

    @property
    def now(self) -> datetime:
        return to_datetime(self._now)

    def enqueued(self, task: Task[..., Any] | None = None) -> list[JobInfo[Any]]:
        """The unfinished jobs, oldest first."""
        jobs = self._app.jobs if task is None else task.jobs
        return list(jobs.filter(state=[state for state in STATES if state not in FINISHED]))[::-1]

    def advance(self, duration: Duration) -> None:
        """Moves the clock, and enqueues for the schedules that fall due. It runs nothing."""
        micros, ticker = to_micros(duration, "The duration"), self._ticker()
        ticker.tick()  # a schedule begins before the time passes
        self._now += micros
        catch_up(self._hub, ticker)

    def drain(self, *, raises: bool = True) -> int:
        """Runs all that is due, and what that makes due, in this thread. Returns the number of attempts.

        With `raises`, the first error of a handler is raised here, once its job has recorded it.
        """
        return cast(int, run_on_new_loop(self.adrain(raises=raises)))

    async def adrain(self, *, raises: bool = True) -> int:
        """As `drain`, with async handlers on this loop."""
        hub, ticker, attempts = self._hub, self._ticker(), 0
        reports = Reports(partial(hub.store.heartbeat, _HOLDER))
        declare(hub.store, hub.declarations(hub.definitions))
        async with open_runner(hub, reports, 1, InlineRunner) as runner:
            while claims := self._claim(attempts) or self._claim_after_upkeep(attempts, ticker):
                runner.start(claims[:1], {claims[0][:2]: claims[1:]})
                ended = [await reports.outcomes.get() for _ in claims]
                attempts += len(claims)
                overruled = hub.store.exchange(_HOLDER, 0, [outcome for outcome, _ in ended], []).overruled
                for outcome, confirm in ended:
                    if confirm:
                        confirm(outcome[:2], overruled.get(outcome.id, outcome.state))
                for outcome, _ in ended:
                    error = runner.errors.pop(outcome.id, None)
                    if raises and outcome.errors and outcome.id not in overruled:
                        self._raise(outcome, error)
        return attempts

    def _raise(self, outcome: Outcome, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, Retry):
            raise error
        if outcome.state == "failed":
            raise JobFailed(self._app.job(outcome.id).info())

    def _ticker(self) -> Ticker:
        return _Ticker(self._hub, [each.recipe for each in self._hub.definitions.values() if each.schedules])

    def _claim_after_upkeep(self, turn: int, ticker: Ticker) -> list[Claim]:
        catch_up(self._hub, ticker)
        return self._claim(turn)

    def _claim(self, turn: int) -> list[Claim]:
        """One job, or one batch."""
        claims = self._take(Demand(list(self._hub.definitions), None, 1, turn))
        if claims and (batching := self._hub.definitions[claims[0].task].batching) and batching.size > 1:
            claims += self._take(Demand([claims[0].task], None, batching.size - 1))
        return claims

    def _take(self, demand: Demand) -> list[Claim]:
        while True:
            reply = self._hub.store.exchange(_HOLDER, next(self._numbers), [], [demand])
            if reply.claims or reply.next_at is None or reply.next_at > reply.now:
                return reply.claims
