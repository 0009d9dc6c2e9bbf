"""Turns schedules' ticks into jobs. A tick's job lands with its cursor's move, so any number of workers make one."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from treadle.context import AppContext
from treadle.jobs.updates import apply_and_announce
from treadle.jobs.workers import live_workers
from treadle.model.constants import TASKS
from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.model.names import new_id
from treadle.model.stored import parsed, to_text
from treadle.schedules.spec import Cursor, DueTicks, ScheduleSpec
from treadle.stores.protocol import Store
from treadle.stores.types import FINISHED, SECOND, Change, Micros, Put
from treadle.tasks.declarations import own_job, stored_rules
from treadle.tasks.manifest import TaskManifest

CURSORS = "cursors"  # the record scope for the cursors of schedules that are declared in code
ADDED = "schedules"  # for the schedules added at run time, each with its cursor
_AGENDA = "agenda"  # an index of the added schedules: each has a place, "NEXT_TICK NAME", so the soonest is first

_MAX_LATENESS = 60 * SECOND  # a tick that is older than this was missed, even if a worker was up
_RETRY_DELAY = 60 * SECOND  # for a schedule that failed to tick
_REVIEW_PAGE = 200  # added schedules whose cursors one round reviews
# A cron schedule waits out a step back of up to this, so that it runs no time twice. More is taken for a wrong clock.
_LONGEST_CRON_WAIT = 3 * 3600 * SECOND


@dataclass(frozen=True)
class ScheduledCall:
    """A named schedule, with the task and the arguments that each of its ticks enqueues."""

    name: str
    spec: ScheduleSpec
    manifest: TaskManifest
    args: str

    @classmethod
    def declared_by(cls, manifest: TaskManifest) -> list[Self]:
        """The schedules that are declared on a task."""
        return [
            cls(name, ScheduleSpec(**each["timetable"]), manifest, each["args"])
            for name, each in manifest.schedules.items()
        ]

    @property
    def cursor_keys(self) -> list[tuple[str, str]]:
        """The records of a declared schedule's cursor. Each alias has a copy, which workers with that name move."""
        key = self.name.removeprefix(self.manifest.task)
        return [(CURSORS, self.name), *((CURSORS, (alias + key)[:300]) for alias in self.manifest.aliases)]


class AddedSchedule(NamedTuple):
    """A schedule that was added at run time, with its cursor. The two are stored in one record."""

    schedule: ScheduledCall
    cursor: Cursor


class _Key(NamedTuple):
    """The record that stands for a schedule: its cursor if it is declared, and its place in the agenda if added."""

    scope: str
    name: str


def furthest(cursors: Iterable[str | None]) -> str | None:
    """Of the stored copies of a cursor, the one that has got furthest."""
    return max(cursors, key=lambda text: cursor.passed if (cursor := Cursor.load(text)) else -1)


def read_added(name: str, text: str | None) -> AddedSchedule | None:
    """Parses the record of an added schedule. None if it is absent or corrupt."""

    def build(found: Any) -> AddedSchedule | None:
        spec, manifest, args, cursor_text = found
        schedule = ScheduledCall(name, ScheduleSpec(**spec), TaskManifest.of(manifest), args)
        if not (cursor := Cursor.load(cursor_text)) or cursor.timing != schedule.spec.timing:
            return None
        return AddedSchedule(schedule, cursor) if isinstance(json.loads(args), dict) else None

    return parsed(text, build)


def _rewrite_added(name: str, old: str | None, new: AddedSchedule | None) -> list[Put]:
    """The writes that replace an added schedule's record, which must still be `old`, and move it in the agenda."""
    text = None
    if new:
        schedule, cursor = new
        text = to_text([asdict(schedule.spec), schedule.manifest.without_schedules(), schedule.args, cursor.dump()])
    places: dict[str, str | None] = {}
    for entry, value in (read_added(name, old), None), (new, name):
        if entry and (tick := entry.schedule.spec.next_tick(entry.cursor)) is not None:
            places[f"{tick:020d} {name}"] = value
    return [Put(ADDED, name, text, old), *(Put(_AGENDA, place, value) for place, value in places.items())]


def add(store: Store, schedule: ScheduledCall) -> None:
    """Stores a schedule, in place of any of its name.

    With the same timing it keeps its cursor, so an app can add it at each start.
    """
    while True:
        [old] = store.lookup([(ADDED, schedule.name)])
        kept = found.cursor.dump() if (found := read_added(schedule.name, old)) else None
        cursor = Cursor.resumed(kept, schedule.spec, store.now())
        if store.apply(Change(puts=_rewrite_added(schedule.name, old, AddedSchedule(schedule, cursor)))) is not None:
            return


def remove(store: Store, name: str) -> bool:
    """Deletes an added schedule. Returns whether there was one."""
    while (old := store.lookup([(ADDED, name)])[0]) is not None:
        if store.apply(Change(puts=_rewrite_added(name, old, None))) is not None:
            return True
    return False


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
        self.up_since = context.store.now()

    def review_cursors(self) -> None:
        """Has the next rounds read every cursor, due or not, since the clock may have gone back behind some."""
        self._next_tick = dict.fromkeys(self._next_tick, 0)
        self._retry_at, self._reviewed_to = {}, ""

    def tick(self) -> float:
        """Enqueues the jobs of the ticks that are due. Returns the seconds until the next tick that it knows of."""
        store = self._context.store
        if self._reviewed_to is not None:
            self._review_added(self._reviewed_to)
        agenda = store.records(_AGENDA, limit=100 + len(self._retry_at))
        if not agenda and not self._declared:
            return float("inf")
        now = store.now()
        self.up_since = min(self.up_since, now)  # after a step back, each tick would otherwise count as missed
        self._retry_at = {key: until for key, until in self._retry_at.items() if until > now}
        work: dict[_Key, tuple[Micros, Callable[[Micros], None]]] = {
            _Key(_AGENDA, place): (int(place.partition(" ")[0]), partial(self._tick_added, place)) for place in agenda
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

    def _tick_declared(self, schedule: ScheduledCall, now: Micros) -> None:
        copies = self._context.store.lookup(keys := schedule.cursor_keys)
        old = furthest(copies)
        # A scheduler restarts a changed schedule only at its first read of the cursor. Otherwise two versions of the
        # code would restart it in turn during a rolling deploy.
        known = Cursor.load(old) if schedule.name in self._next_tick else None
        cursor = self._rewound(schedule, known or Cursor.resumed(old, schedule.spec, now), now)
        change, cursor = self._advance(schedule, cursor, now, schedule.manifest.task)
        change.puts += [Put(*key, cursor.dump(), copy) for key, copy in zip(keys, copies, strict=True)]
        if set(copies) == {cursor.dump()} or apply_and_announce(self._context, change):
            self._next_tick[schedule.name] = schedule.spec.next_tick(cursor)

    def _tick_added(self, place: str, now: Micros) -> None:
        name = place.partition(" ")[2]
        [old] = self._context.store.lookup([(ADDED, name)])
        change, new = Change(), None
        if found := read_added(name, old):
            change, cursor = self._advance(found.schedule, found.cursor, now, None)
            new = AddedSchedule(found.schedule, cursor)
        elif old is not None:
            raise TreadleError(f"The stored schedule {name!r} is corrupt. Add it again, or remove it.")
        change.puts += _rewrite_added(name, old, new)
        if all((put.scope, put.name) != (_AGENDA, place) for put in change.puts):
            change.puts.append(Put(_AGENDA, place, None))  # left by a corrupt record, which could not name its place
        apply_and_announce(self._context, change)

    def _review_added(self, after: str) -> None:
        """Rewinds the cursors that need it, in one page of the added schedules."""
        store = self._context.store
        page = store.records(ADDED, after=after, limit=_REVIEW_PAGE)
        now = store.now() if page else 0
        for name, old in page.items():
            if (found := read_added(name, old)) and (cursor := self._rewound(*found, now)) != found.cursor:
                store.apply(Change(puts=_rewrite_added(name, old, AddedSchedule(found.schedule, cursor))))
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

    def _advance(self, schedule: ScheduledCall, cursor: Cursor, now: Micros, task: str | None) -> tuple[Change, Cursor]:
        """Returns the change that enqueues a schedule's due jobs, and the cursor to store with it.

        `task` is None for an added schedule, which any worker ticks.
        """
        store, spec = self._context.store, schedule.spec
        ticks, passed = self._due_ticks(spec, cursor, now, task)
        if ticks and spec.overlap == "skip":
            last = store.get([cursor.last_job], payloads=False).values() if cursor.last_job else ()
            ticks = ticks[-1:] if all(job.state in FINISHED for job in last) else []
        if not ticks:
            return Change(), replace(cursor, passed=passed)
        manifest = schedule.manifest.using(spec.settings)
        if task is None and (newer := TaskManifest.load(store.lookup([(TASKS, manifest.task)])[0])):
            manifest = manifest.with_limits_of(newer)  # an added schedule outlives the code that added it
        rules = stored_rules(store, manifest.queue)
        jobs = [own_job(manifest.using({"at": tick, "tick": tick}), rules, new_id(), schedule.args) for tick in ticks]
        return Change(jobs=jobs), replace(cursor, passed=passed, ticks=cursor.ticks + len(jobs), last_job=jobs[-1].id)

    def _due_ticks(self, spec: ScheduleSpec, cursor: Cursor, now: Micros, task: str | None) -> DueTicks:
        if self._latest_tick_only:
            return replace(spec, missed="run").due(cursor, now, lambda: now + 1)
        return spec.due(cursor, now, partial(self._served_since, task, now))

    def _served_since(self, task: str | None, now: Micros) -> Micros:
        """Since when a worker has been up that ticks this task's schedules, or with no task, any worker."""
        workers, current = live_workers(self._context.store), self._context.aliases.current
        starts = [worker.since for worker in workers if task is None or task in map(current, worker.tasks)]
        return max(min([self.up_since, *starts]), now - _MAX_LATENESS)
