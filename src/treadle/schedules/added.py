"""The records of the schedules that were added at run time."""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from treadle.model.stored import parsed, to_text
from treadle.schedules.overlap import RecentJobs
from treadle.schedules.pauses import PAUSES
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.schedules.spec import Cursor, ScheduleSpec
from treadle.stores.protocol import Store
from treadle.stores.types import Change, Put
from treadle.tasks.manifest import TaskManifest

ADDED = "schedules"  # the record scope for the added schedules, each with its cursor
AGENDA = "agenda"  # an index of the added schedules: each has a place, "NEXT_TICK NAME", so the soonest is first


class AddedSchedule(NamedTuple):
    """A schedule that was added at run time, with its cursor. The two are stored in one record."""

    schedule: ScheduledCall
    cursor: Cursor


def read_added(name: str, text: str | None) -> AddedSchedule | None:
    """Parses the record of an added schedule. None if it is absent or corrupt."""

    def build(found: Any) -> AddedSchedule | None:
        spec, manifest, args, cursor_text = found
        schedule = ScheduledCall(name, ScheduleSpec(**spec), TaskManifest.of(manifest), args, is_added=True)
        if not (cursor := Cursor.load(cursor_text)) or cursor.timing != schedule.spec.timing:
            return None
        return AddedSchedule(schedule, cursor) if isinstance(json.loads(args), dict) else None

    return parsed(text, build)


def rewrite_added(name: str, old: str | None, new: AddedSchedule | None) -> list[Put]:
    """The writes that replace an added schedule's record, which must still be `old`, and move it in the agenda."""
    text = None
    if new:
        schedule, cursor = new
        text = to_text([asdict(schedule.spec), schedule.manifest.without_schedules(), schedule.args, cursor.dump()])
    return [Put(ADDED, name, text, old), *_moving_in_agenda(name, read_added(name, old), new)]


def move_cursor(found: AddedSchedule, old: str, cursor: Cursor) -> list[Put]:
    """As `rewrite_added`, where only the cursor changes. `found` is what was read from `old`."""
    name, text = found.schedule.name, to_text([*json.loads(old)[:-1], cursor.dump()])
    return [Put(ADDED, name, text, old), *_moving_in_agenda(name, found, AddedSchedule(found.schedule, cursor))]


def _moving_in_agenda(name: str, old: AddedSchedule | None, new: AddedSchedule | None) -> list[Put]:
    places: dict[str, str | None] = {}
    for entry, value in (old, None), (new, name):
        if entry and (tick := entry.schedule.next_tick(entry.cursor)) is not None:
            places[f"{tick:020d} {name}"] = value
    return [Put(AGENDA, place, value) for place, value in places.items()]


def remove_added(store: Store, name: str) -> bool:
    """Deletes an added schedule. Returns whether there was one."""
    while (old := store.lookup([(ADDED, name)])[0]) is not None:
        found = read_added(name, old)
        recent = RecentJobs(store, [name], found.cursor.last_job if found else None)
        puts = rewrite_added(name, old, None) + recent.removing(store.now()) + [Put(PAUSES, name, None)]
        if store.apply(Change(puts=puts)) is not None:
            return True
    return False
