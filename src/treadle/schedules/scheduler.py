"""Turns schedules' ticks into jobs. A tick's job lands with its cursor's move, so any number of workers make one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.context import AppContext
from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.schedules.added import ADDED, AGENDA, AddedSchedule, read_added, rewrite_added
from treadle.schedules.agenda import FIRST_PAGE, AgendaTicker, due_places, tick_of
from treadle.schedules.overlap import forget_removed, in_use
from treadle.schedules.scheduled_call import CURSORS, ScheduledCall
from treadle.schedules.spec import Cursor
from treadle.schedules.ticks import Round, Ticked, store_ticks
from treadle.schedules.withdrawal import review_declared, take_up
from treadle.stores.protocol import Reader
from treadle.stores.types import SECOND, Change, Micros, Put
from treadle.tasks.manifest import TaskManifest

_BUSY_SECONDS = 1.0  # a round that takes this long has kept other ticks waiting
_RETRY_DELAY = 60 * SECOND  # for a schedule that failed to tick
_TIDY_INTERVAL = 60 * SECOND  # between looks for schedules that were removed
_REVIEW_PAGE = 200  # added schedules whose cursors one round reviews
# A cron schedule waits out a step back of up to this, so that it runs no time twice. More is taken for a wrong clock.
_LONGEST_CRON_WAIT = 3 * 3600 * SECOND


class _Key(NamedTuple):
    """The record that stands for a schedule: its cursor if it is declared, and its place in the agenda if added."""

    scope: str
    name: str


class Scheduler:
    """Enqueues the jobs of the schedules that the manifests declare, and of all that were added at run time.

    With `latest_tick_only`, a schedule with several ticks due makes one job, for the last, whatever its `missed` says.
    That suits a clock that jumps, where a month's jump must not make a job for each second of the month.
    """

    def __init__(
        self,
        context: AppContext,
        manifests: Sequence[TaskManifest],
        *,
        latest_tick_only: bool = False,
        threads: int = 1,
    ) -> None:
        self._context = context
        self._latest_tick_only = latest_tick_only
        self._threads = threads  # for a backlog of added schedules
        self._declared = [schedule for manifest in manifests for schedule in ScheduledCall.declared_by(manifest)]
        self._next_tick: dict[str, Micros | None] = {}  # of each declared schedule, once its cursor is read
        self._retry_at: dict[_Key, Micros] = {}  # for each schedule that failed to tick
        self._reviewed_to: str | None = None  # during a review, the name of the last added schedule that it has read
        self._tidied_at: Micros | None = None
        self._tidy_due = 0.0  # on the monotonic clock, for a scheduler that has no other need of the store's
        self._has_backlog = False
        self.cursor_ids = [id for schedule in self._declared for id in schedule.cursor_ids]
        self.up_since = context.store.now()

    def add(self, schedule: ScheduledCall) -> None:
        """Stores an added schedule in place of any of its name, whose due ticks first get their own jobs.

        With the same timing it keeps its place, and with the same call also its count, so an app can add it at each
        start.
        """
        store, spec, call = self._context.store, schedule.spec, schedule.call
        while True:
            [old], now = store.lookup([(ADDED, schedule.name)]), store.now()
            change, cursor = Change(), Cursor(spec.timing, now, now)
            if found := read_added(schedule.name, old):
                earlier, kept = found.schedule, found.cursor.joined(found.schedule.spec, found.schedule.call, now)
                is_same_call = earlier.call == call and earlier.manifest.task in schedule.task_names
                if not is_same_call or earlier.spec.timing != spec.timing:
                    change, kept = self._last_ticks(earlier, kept, now)
                if earlier.spec.timing == spec.timing:
                    cursor = kept if is_same_call else replace(kept, spent={call: 0}, ended_by=kept.ended_by and call)
                cursor = replace(cursor, last_job=kept.last_job)
            change.puts += rewrite_added(schedule.name, old, AddedSchedule(schedule, cursor.joined(spec, call, now)))
            if in_use(schedule.name) not in change.puts:
                change.puts.append(in_use(schedule.name))
            if store_ticks(self._context, [Ticked(found.schedule if found else schedule, change)], None):
                return

    def review_cursors(self) -> None:
        """Has the next rounds read every cursor, due or not, since the clock may have gone back behind some."""
        self._next_tick = dict.fromkeys(self._next_tick, 0)
        self._retry_at, self._reviewed_to = {}, ""

    def tick(self) -> float:
        """Enqueues the jobs of the ticks that are due. Returns the seconds until the next tick that it knows of."""
        store = self._context.store
        if self._reviewed_to is not None:
            self._review_added(self._reviewed_to)
        agenda = list(store.records(AGENDA, limit=FIRST_PAGE + len(self._retry_at)))
        if (
            not (agenda or self._declared or self._has_backlog)
            and store.clock is None
            and time.monotonic() < self._tidy_due
        ):
            return float("inf")
        now = store.now()
        self.up_since = min(self.up_since, now)  # after a step back, each tick would otherwise count as missed
        self._retry_at = {key: until for key, until in self._retry_at.items() if until > now}
        if self._tidied_at is None or abs(now - self._tidied_at) >= _TIDY_INTERVAL:
            self._run_guarded(_Key(CURSORS, "the review of removed schedules"), partial(self._tidy, now), now)
        round, began = self._round(now), time.monotonic()
        soonest = min(self._tick_declared(round), self._tick_added(round, agenda))
        if time.monotonic() - began >= _BUSY_SECONDS:
            round.lateness.note_backlog()
            self._has_backlog = True
        elif self._has_backlog and soonest > now:
            round.lateness.end_backlog()
            self._has_backlog = False
        return max(0, soonest - now) / SECOND

    def _round(self, now: Micros) -> Round:
        return Round(self._context, now, self.up_since, latest_tick_only=self._latest_tick_only)

    def _tick_declared(self, round: Round) -> float:
        """Ticks the declared schedules that are due. Returns the time of the first tick, as it was before."""
        soonest = float("inf")
        for schedule in self._declared:
            if (tick := self._next_tick.get(schedule.name, 0)) is not None:
                key = _Key(CURSORS, schedule.name)
                soonest = min(soonest, due := self._retry_at.get(key, tick))
                if due <= round.now:
                    self._run_guarded(key, partial(self._tick_one_declared, round, schedule), round.now)
        return soonest

    def _tick_added(self, round: Round, agenda: Sequence[str]) -> float:
        """As `_tick_declared`, for the added schedules. `agenda` is the first page of their places."""
        failed = {key.name: until for key, until in self._retry_at.items() if key.scope == AGENDA}
        soonest = min((failed.get(place) or tick_of(place) for place in agenda), default=float("inf"))
        if soonest <= round.now:
            ticker = AgendaTicker(
                self._context, round, lambda at, error: self._put_off(_Key(AGENDA, at), round.now, error)
            )
            ticker.tick(due_places(self._context.store, agenda, round.now, failed), self._threads)
        return soonest

    def _run_guarded(self, key: _Key, run: Callable[[], None], now: Micros) -> None:
        """Ticks one schedule, so that its fault holds up no other."""
        try:
            run()
        except (StoreUnavailable, IncompatibleStore):
            raise
        except Exception as error:
            self._put_off(key, now, error)

    def _put_off(self, key: _Key, now: Micros, error: Exception) -> None:
        """Has a schedule that failed tried again later, since somebody may mend it."""
        self._retry_at[key] = now + _RETRY_DELAY
        self._context.logger.error("A schedule cannot tick: %s", key.name, exc_info=error)

    def _last_ticks(self, schedule: ScheduledCall, cursor: Cursor, now: Micros) -> tuple[Change, Cursor]:
        """Advances a schedule that is being replaced. A fault in it must not keep out the mended one."""
        try:
            return self._round(now).advance(schedule, cursor, self._context.store)
        except (StoreUnavailable, IncompatibleStore):
            raise
        except Exception as error:
            self._context.logger.error("A schedule cannot tick: %s", schedule.name, exc_info=error)
            return Change(), cursor

    def _tidy(self, now: Micros) -> None:
        """Deals with the schedules that were removed, and has the declared ones read their cursors again."""
        since = now if self._tidied_at is None else min(now, self._tidied_at)
        self._tidied_at, self._tidy_due = now, time.monotonic() + _TIDY_INTERVAL / SECOND
        for name in review_declared(self._context, since, now) & self._next_tick.keys():
            self._next_tick[name] = 0
        forget_removed(self._context.store, now)

    def _tick_one_declared(self, round: Round, schedule: ScheduledCall) -> None:
        store = self._context.store
        copies = store.lookup(schedule.cursor_keys)
        cursor = take_up(schedule, copies, round.now, is_running=schedule.name in self._next_tick)
        change, cursor = round.advance(schedule, self._rewound(schedule, cursor, round.now), store)
        puts = schedule.rewrite_cursor(copies, cursor)
        change.puts += puts
        next_tick = schedule.next_tick(cursor)

        def recount(reader: Reader, schedule: ScheduledCall, jobs: int) -> list[Put]:
            nonlocal next_tick
            next_tick = 0  # a schedule that had ended may have ticks to spend again
            copies = reader.lookup(schedule.cursor_keys)
            cursor = take_up(schedule, copies, store.now(), is_running=True)
            return schedule.rewrite_cursor(copies, cursor.counted(schedule.spec, schedule.call, jobs))

        if all(put.value == put.expect for put in puts) or store_ticks(
            self._context, [Ticked(schedule, change)], recount
        ):
            self._next_tick[schedule.name] = next_tick

    def _review_added(self, after: str) -> None:
        """Rewinds the cursors that need it, in one page of the added schedules."""
        store = self._context.store
        page = store.records(ADDED, after=after, limit=_REVIEW_PAGE)
        now = store.now() if page else 0
        for name, old in page.items():
            if (found := read_added(name, old)) and (cursor := self._rewound(*found, now)) != found.cursor:
                store.apply(Change(puts=rewrite_added(name, old, AddedSchedule(found.schedule, cursor))))
        self._reviewed_to = max(page) if len(page) == _REVIEW_PAGE else None

    def _rewound(self, schedule: ScheduledCall, cursor: Cursor, now: Micros) -> Cursor:
        """Returns the cursor, moved back to the present if it is so far ahead that the schedule must not wait."""
        if cursor.passed <= now + SECOND:
            return cursor
        now = self._context.store.now()  # again, since another worker may have moved the cursor after `now`
        if (ahead := cursor.passed - now) <= SECOND:
            return cursor
        waits = ahead <= (schedule.spec.every or _LONGEST_CRON_WAIT)
        self._context.logger.warning(
            "The store's clock is %.0f s behind the last tick of schedule %s, which %s",
            ahead / SECOND,
            schedule.name,
            "waits for it to catch up" if waits else "goes on from the present time",
        )
        return cursor if waits else replace(cursor, passed=now)
