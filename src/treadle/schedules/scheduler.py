"""Turns schedules' ticks into jobs. A tick's job lands with its cursor's move, so any number of workers make one."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs.workers import live_workers
from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.model.names import new_id
from treadle.schedules.added import ADDED, AGENDA, AddedSchedule, read_added, rewrite_added
from treadle.schedules.last_run import follow
from treadle.schedules.overlap import JOBS, RecentJobs, TickMade, forget_removed, in_use
from treadle.schedules.pauses import PAUSES
from treadle.schedules.scheduled_call import CURSORS, ScheduledCall, fingerprint
from treadle.schedules.spec import Cursor, DueTicks
from treadle.schedules.withdrawal import review_declared, take_up
from treadle.stores.types import SECOND, Change, Enqueued, Micros, NewJob, Put
from treadle.tasks.manifest import TaskManifest

_MAX_LATENESS = 60 * SECOND  # a tick that is older than this was missed, even if a worker was up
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
        self, context: AppContext, manifests: Sequence[TaskManifest], *, latest_tick_only: bool = False
    ) -> None:
        self._context = context
        self._latest_tick_only = latest_tick_only
        self._declared = [schedule for manifest in manifests for schedule in ScheduledCall.declared_by(manifest)]
        self._next_tick: dict[str, Micros | None] = {}  # of each declared schedule, once its cursor is read
        self._retry_at: dict[_Key, Micros] = {}  # for each schedule that failed to tick
        self._reviewed_to: str | None = None  # during a review, the name of the last added schedule that it has read
        self._tidied_at: Micros | None = None
        self._tidy_due = 0.0  # on the monotonic clock, for a scheduler that has no other need of the store's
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
            if (made := self._apply(change)) is not None:
                if found:
                    self._note_absorbed(found.schedule, change.jobs, made, None)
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
        agenda = store.records(AGENDA, limit=100 + len(self._retry_at))
        if not agenda and not self._declared and store.clock is None and time.monotonic() < self._tidy_due:
            return float("inf")
        now = store.now()
        self.up_since = min(self.up_since, now)  # after a step back, each tick would otherwise count as missed
        self._retry_at = {key: until for key, until in self._retry_at.items() if until > now}
        if self._tidied_at is None or abs(now - self._tidied_at) >= _TIDY_INTERVAL:
            self._run_guarded(_Key(CURSORS, "the review of removed schedules"), self._tidy, now)
        work: dict[_Key, tuple[Micros, Callable[[Micros], None]]] = {
            _Key(AGENDA, place): (int(place.partition(" ")[0]), partial(self._tick_added, place)) for place in agenda
        }
        for schedule in self._declared:
            if (tick := self._next_tick.get(schedule.name, 0)) is not None:
                work[_Key(CURSORS, schedule.name)] = tick, partial(self._tick_declared, schedule)
        soonest = float("inf")
        for key, (tick, run) in work.items():
            soonest = min(soonest, due := self._retry_at.get(key, tick))
            if due <= now:
                self._run_guarded(key, run, now)
        return max(0, soonest - now) / SECOND

    def _run_guarded(self, key: _Key, run: Callable[[Micros], None], now: Micros) -> None:
        """Ticks one schedule, so that its fault holds up no other.

        A schedule that fails is tried again later, since somebody may mend it.
        """
        try:
            run(now)
        except (StoreUnavailable, IncompatibleStore):
            raise
        except Exception as error:
            self._retry_at[key] = now + _RETRY_DELAY
            self._context.logger.error("A schedule cannot tick: %s", key.name, exc_info=error)

    def _last_ticks(self, schedule: ScheduledCall, cursor: Cursor, now: Micros) -> tuple[Change, Cursor]:
        """As `_advance`, for a schedule that is being replaced. A fault in it must not keep out the mended one."""
        try:
            return self._advance(schedule, cursor, now)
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

    def _tick_declared(self, schedule: ScheduledCall, now: Micros) -> None:
        copies = self._context.store.lookup(schedule.cursor_keys)
        cursor = take_up(schedule, copies, now, is_running=schedule.name in self._next_tick)
        change, cursor = self._advance(schedule, self._rewound(schedule, cursor, now), now)
        puts = schedule.rewrite_cursor(copies, cursor)
        change.puts += puts
        made = [] if all(put.value == put.expect for put in puts) else self._apply(change)
        if made is not None:
            was_recounted = self._note_absorbed(schedule, change.jobs, made, self._recount_declared)
            self._next_tick[schedule.name] = 0 if was_recounted else schedule.next_tick(cursor)

    def _tick_added(self, place: str, now: Micros) -> None:
        name = place.partition(" ")[2]
        [old] = self._context.store.lookup([(ADDED, name)])
        change, new = Change(), None
        if found := read_added(name, old):
            change, cursor = self._advance(found.schedule, found.cursor, now)
            new = AddedSchedule(found.schedule, cursor)
        elif old is not None:
            raise TreadleError(f"The stored schedule {name!r} is corrupt. Add it again, or remove it.")
        change.puts += rewrite_added(name, old, new)
        if all((put.scope, put.name) != (AGENDA, place) for put in change.puts):
            change.puts.append(Put(AGENDA, place, None))  # left by a corrupt record, which could not name its place
        if (made := self._apply(change)) and found:
            self._note_absorbed(found.schedule, change.jobs, made, self._recount_added)

    def _apply(self, change: Change) -> list[Enqueued] | None:
        made = self._context.store.apply(change)
        self._context.announce("enqueued", [each.id for each in made or () if each.created])
        return made

    def _note_absorbed(
        self,
        schedule: ScheduledCall,
        jobs: Sequence[NewJob],
        made: Sequence[Enqueued],
        recount: Callable[[ScheduledCall, int], list[Put]] | None,
    ) -> bool:
        """Takes the ticks that dedupe absorbed off the count, and notes the jobs that absorbed them. False if none.

        This is a second write, since only the first one's reply says what was absorbed.
        """
        store = self._context.store
        absorbed = {job.id: each.id for job, each in zip(jobs, made, strict=True) if not each.created}
        while absorbed:
            recent = RecentJobs(store, schedule.names)
            puts = recent.replacing(absorbed)
            if store.apply(Change(puts=puts + (recount(schedule, -len(absorbed)) if recount else []))) is not None:
                if others := [id for id in absorbed.values() if id not in recent]:
                    follow(self._context, schedule.name, others)
                return True
        return False

    def _recount_declared(self, schedule: ScheduledCall, jobs: int) -> list[Put]:
        copies = self._context.store.lookup(schedule.cursor_keys)
        cursor = take_up(schedule, copies, self._context.store.now(), is_running=True)
        return schedule.rewrite_cursor(copies, cursor.counted(schedule.spec, schedule.call, jobs))

    def _recount_added(self, schedule: ScheduledCall, jobs: int) -> list[Put]:
        [old] = self._context.store.lookup([(ADDED, schedule.name)])
        found = read_added(schedule.name, old)
        if not found or (found.cursor.timing, found.schedule.call) != (schedule.spec.timing, schedule.call):
            return []
        cursor = found.cursor.counted(found.schedule.spec, schedule.call, jobs)
        return rewrite_added(schedule.name, old, AddedSchedule(found.schedule, cursor))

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

    def _advance(self, schedule: ScheduledCall, cursor: Cursor, now: Micros) -> tuple[Change, Cursor]:
        """Returns the change that enqueues a schedule's due jobs, and the cursor to store with it."""
        store, spec = self._context.store, schedule.spec
        ticks, passed = self._due_ticks(schedule, cursor, now)
        cursor = replace(cursor, passed=passed)
        if not ticks:
            return Change(), cursor
        keys = [*((JOBS, name) for name in schedule.names), *((PAUSES, name) for name in schedule.pause_names)]
        texts, count = store.lookup(keys), len(schedule.names)
        recent = RecentJobs(store, schedule.names, cursor.last_job, texts[:count])
        if any(texts[count:]):  # it is paused
            return Change(), cursor
        if spec.overlap == "skip":
            if recent.unfinished(now):
                return Change(), cursor
            ticks = ticks[-1:]
        manifest = schedule.current_manifest(store)
        work = fingerprint([manifest.oldest_name, manifest.queue, json.loads(schedule.args)])
        timing = fingerprint(spec.timing)
        new = {new_id(): made for tick in ticks if not recent.has_twin(made := TickMade(tick, work, timing))}
        jobs = schedule.jobs(store, manifest, {id: made.tick for id, made in new.items()})
        cursor = replace(cursor.counted(spec, schedule.call, len(ticks)), last_job=None)
        return Change(puts=recent.adding(new), jobs=jobs), cursor

    def _due_ticks(self, schedule: ScheduledCall, cursor: Cursor, now: Micros) -> DueTicks:
        if self._latest_tick_only:
            return replace(schedule.spec, missed="run").due(cursor, schedule.call, now, lambda: now + 1)
        return schedule.spec.due(cursor, schedule.call, now, partial(self._served_since, schedule, now))

    def _served_since(self, schedule: ScheduledCall, now: Micros) -> Micros:
        """Since when a worker has been up that ticks this schedule."""
        starts = [each.since for each in live_workers(self._context.store) if schedule.is_ticked_by(each)]
        return max(min([self.up_since, *starts]), now - _MAX_LATENESS)
