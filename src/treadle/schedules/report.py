"""The state of schedules, for people: when each runs next, how its last run went, and which are overdue."""

import heapq
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

from treadle.context import AppContext
from treadle.jobs.workers import live_workers
from treadle.model.constants import TASKS
from treadle.model.times import to_datetime
from treadle.schedules.added import ADDED, AGENDA, read_added
from treadle.schedules.last_run import LastRun, last_runs
from treadle.schedules.pauses import PAUSES
from treadle.schedules.scheduled_call import CURSORS, ScheduledCall
from treadle.schedules.spec import Cursor
from treadle.schedules.timing import Cron, Every, schedule_of
from treadle.schedules.withdrawal import own_schedules, stored_schedules, take_up
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import SECOND, Micros, State
from treadle.tasks.manifest import TaskManifest

_OVERDUE_AFTER = 15 * SECOND  # a worker makes a tick's job within about a second

_Placed = tuple[ScheduledCall, Cursor]


@dataclass(frozen=True)
class ScheduleInfo:
    """A snapshot of one schedule."""

    name: str
    task: str
    when: Cron | Every
    args: Mapping[str, Any]
    next_at: datetime | None  # None if it has ended or is paused
    ticks: int
    paused: bool = False
    last_at: datetime | None = None  # of the last tick that made a job, or of `run_now`
    last_job: str | None = None
    last_state: State | None = None  # it outlives the job
    overdue: timedelta | None = None  # how long ago `next_at` was, if a worker should have made its job by now

    @property
    def next_local(self) -> datetime | None:
        """`next_at` in the schedule's own time zone, which for `Every` is UTC."""
        zone = self.when.spec.tz
        return self.next_at and self.next_at.astimezone(UTC if zone == "UTC" else ZoneInfo(zone))


def declared_schedules(context: AppContext) -> list[ScheduledCall]:
    """The app's own schedules, and those of other apps and versions that a live worker ticks.

    An app with no tasks, as under `--store`, also gets those last declared on the tasks that have no worker up.
    """
    store, workers = context.store, live_workers(context.store)
    if context.definitions:
        texts = store.lookup([(TASKS, task) for task in {task for worker in workers for task in worker.tasks}])
    else:
        texts = [*all_records(store, TASKS).values()]
    manifests = filter(None, map(TaskManifest.load, texts))
    latest = [each for manifest in manifests for each in ScheduledCall.declared_by(manifest)]
    stored = [each for each in (*latest, *stored_schedules(store)) if any(map(each.is_ticked_by, workers))]
    if not context.definitions:
        cursors = {id: Cursor.load(text) for id, text in all_records(store, CURSORS).items()}
        kept = {id for id, cursor in cursors.items() if cursor and cursor.withdrawn is None}
        served = {task for worker in workers for task in worker.tasks}
        idle = [each for each in latest if served.isdisjoint(each.task_names)]
        stored += [each for each in idle if any(id in kept for _, id in each.cursor_keys)]
    found = own_schedules(context)
    seen = {id for each in found for id in each.cursor_ids}
    for each in stored:
        if seen.isdisjoint(each.cursor_ids):
            found.append(each)
            seen.update(each.cursor_ids)
    return found


def read_schedules(context: AppContext, size: int, prefix: str = "", after: str = "") -> Iterator[list[ScheduleInfo]]:
    """Reads the schedules whose names start with `prefix` and follow `after`, by name, in pages of `size`."""
    store = context.store
    declared = [each for each in declared_schedules(context) if each.name.startswith(prefix) and each.name > after]
    placed = _with_cursors(store, sorted(declared, key=lambda each: each.name))
    merged = heapq.merge(placed, _added(store, size, prefix, after), key=lambda each: each[0].name)
    while page := list(islice(merged, size)):
        yield _describe(store, page)


def overdue_schedules(context: AppContext, most: int) -> list[ScheduleInfo]:
    """Reads up to `most` overdue schedules, the longest overdue first. It reads no added schedule that is on time."""
    store = context.store
    limit = store.now() - _OVERDUE_AFTER
    placed = _with_cursors(store, declared_schedules(context))
    placed = [each for each in placed if (tick := each[0].next_tick(each[1])) is not None and tick < limit]
    if names := list(islice(_added_due_before(store, limit), most)):
        placed += filter(None, map(read_added, names, store.lookup([(ADDED, name) for name in names])))
    found = [each for each in _describe(store, placed) if each.overdue] if placed else []
    return sorted(found, key=lambda each: each.overdue or timedelta(), reverse=True)[:most]


def _added_due_before(store: Store, limit: Micros) -> Iterator[str]:
    """The names of the added schedules that are not paused, and whose next tick is before `limit`."""
    after, end = "", f"{limit:020d}"
    while due := {place: name for place, name in store.records(AGENDA, after=after).items() if place < end}:
        names = list(due.values())
        pauses = store.lookup([(PAUSES, name) for name in names])
        yield from (name for name, pause in zip(names, pauses, strict=True) if pause is None)
        after = max(due)


def _added(store: Store, size: int, prefix: str, after: str) -> Iterator[_Placed]:
    while page := store.records(ADDED, prefix, after, size):
        yield from filter(None, map(read_added, page, page.values()))
        after = max(page)


def _with_cursors(store: Store, declared: Sequence[ScheduledCall]) -> list[_Placed]:
    copies, now = iter(store.lookup([key for each in declared for key in each.cursor_keys])), store.now()
    return [(each, take_up(each, [next(copies) for _ in each.cursor_keys], now)) for each in declared]


def _describe(store: Store, placed: Sequence[_Placed]) -> list[ScheduleInfo]:
    names = [name for schedule, _ in placed for name in schedule.pause_names]
    texts, now = store.lookup([(PAUSES, name) for name in names]), store.now()
    paused = {name for name, text in zip(names, texts, strict=True) if text is not None}
    runs = last_runs(store, [(schedule.names, cursor.last_job) for schedule, cursor in placed])
    return [
        _info(schedule, cursor, run, now, is_paused=not paused.isdisjoint(schedule.pause_names))
        for (schedule, cursor), run in zip(placed, runs, strict=True)
    ]


def _info(schedule: ScheduledCall, cursor: Cursor, run: LastRun | None, now: Micros, is_paused: bool) -> ScheduleInfo:
    tick = None if is_paused else schedule.next_tick(cursor)
    return ScheduleInfo(
        schedule.name,
        schedule.manifest.task,
        schedule_of(schedule.spec),
        json.loads(schedule.args),
        next_at=None if tick is None else to_datetime(tick),
        ticks=cursor.ticks if schedule.spec.times is None else cursor.spent_by(schedule.call),
        paused=is_paused,
        last_at=to_datetime(run.at) if run and run.at else None,
        last_job=run.id if run else None,
        last_state=run.state if run else None,
        overdue=timedelta(microseconds=now - tick) if tick is not None and now - tick > _OVERDUE_AFTER else None,
    )
