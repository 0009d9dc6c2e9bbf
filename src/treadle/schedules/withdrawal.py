"""Tells a declared schedule that a deploy took away from one whose workers are only down.

Each version of an app stores a roster of its tasks and schedules. A worker marks a cursor as withdrawn when it is on
the roster of a version that has a task in common, and neither the worker's app nor any live worker declares it. A
schedule that comes back within its cursor's `grace` keeps its place, and a later one starts afresh.

The grace is there because a second app with a task of the same name looks like a deploy, and its workers may take turns
with this app's. There is none if both versions have the app's name. Nor is there any if the worker's only lacks things,
unless the schedule has come back before.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.context import AppContext
from treadle.jobs.workers import live_workers
from treadle.model.stored import parsed, to_text
from treadle.schedules.overlap import RecentJobs
from treadle.schedules.pauses import PAUSES
from treadle.schedules.scheduled_call import CURSORS, ScheduledCall, fingerprint
from treadle.schedules.spec import Cursor
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import SECOND, Change, Micros, Put
from treadle.tasks.manifest import TaskManifest

_ROSTERS = "rosters"
_GRACE = 25 * 3600 * SECOND  # enough for workers that run once a day
_LONGEST_GRACE = 35 * 86400 * SECOND  # after which a withdrawn cursor is deleted


class _Roster(NamedTuple):
    """What one version of an app declares."""

    app: str | None  # its name
    tasks: set[str]  # with their aliases
    schedules: list[ScheduledCall]
    cursor_ids: set[str]

    def may_replace(self, other: "_Roster") -> bool:
        """Whether the other roster may be that of another version of this app."""
        return bool(self.tasks & other.tasks) and (self.app == other.app or None in (self.app, other.app))

    def least_grace(self, other: "_Roster") -> Micros | None:
        """The least grace for a cursor that only the other roster has. None if it gets none, whatever it had."""
        if self.app is not None and self.app == other.app:
            return None
        return 0 if self.tasks <= other.tasks and self.cursor_ids <= other.cursor_ids else _GRACE


def _roster(found: Any) -> _Roster:
    app, tasks, manifests = found
    schedules = [each for text in manifests for each in ScheduledCall.declared_by(TaskManifest.of(json.loads(text)))]
    return _Roster(app, set(tasks), schedules, {id for each in schedules for id in each.cursor_ids})


def own_schedules(context: AppContext) -> list[ScheduledCall]:
    """The schedules that the app declares, whichever of its tasks this process runs."""
    manifests = [each.manifest for each in context.definitions.values() if each.schedules]
    return [schedule for manifest in manifests for schedule in ScheduledCall.declared_by(manifest)]


def stored_schedules(store: Store) -> list[ScheduledCall]:
    """The schedules on every stored roster."""
    rosters = [parsed(text, _roster) for text in all_records(store, _ROSTERS).values()]
    return [schedule for roster in rosters if roster for schedule in roster.schedules]


def take_up(schedule: ScheduledCall, copies: Sequence[str | None], now: Micros, *, is_running: bool = False) -> Cursor:
    """The cursor that a declared schedule goes on from, given what was read from its `cursor_keys`.

    With `is_running`, this process has declared the schedule all along, so a withdrawal was mistaken.
    """
    spec = schedule.spec
    stored = [cursor for cursor in map(Cursor.load, copies) if cursor]
    fresh = Cursor(spec.timing, now, now, last_job=next((each.last_job for each in stored if each.last_job), None))
    matching = [each for each in stored if each.timing == spec.timing]
    cursor = max(matching, key=lambda each: (each.passed, each.withdrawn is None), default=fresh)
    if cursor.withdrawn is not None:
        away = max(0, now - cursor.withdrawn)
        if away >= cursor.grace and not is_running:
            cursor = replace(fresh, passed=max(now, cursor.passed))
        grace = min(max(2 * away, _GRACE), _LONGEST_GRACE) if away < _LONGEST_GRACE else 0
        cursor = replace(cursor, withdrawn=None, grace=grace)
    return cursor.joined(spec, schedule.call, now)


def review_declared(context: AppContext, since: Micros, now: Micros) -> set[str]:
    """Stores the app's roster, withdraws the cursors that it has dropped, and deletes those withdrawn long ago.

    `since` is when this process last looked. Returns the names of the app's schedules that should read their cursors
    again: those that another process withdrew, or that have a `times`, whose count may have been corrected.
    """
    store, tasks = context.store, sorted(context.aliases.all_names(context.definitions))
    manifests = sorted(each.manifest.dump() for each in context.definitions.values() if each.schedules)
    text = to_text([context.name, tasks, manifests])
    own, own_name = _roster(json.loads(text)), fingerprint(text)
    rosters, cursors = all_records(store, _ROSTERS), all_records(store, CURSORS)
    puts = [Put(_ROSTERS, own_name, text)] if own.schedules and rosters.get(own_name) != text else []
    rosters.pop(own_name, None)
    loaded = {id: cursor for id, stored in cursors.items() if (cursor := Cursor.load(stored))}
    withdrawals: dict[str, Micros | None] = dict(_dropped_from_format_1(own, loaded))
    others = {name: roster for name, stored in rosters.items() if (roster := parsed(stored, _roster))}
    related = {name: roster for name, roster in others.items() if own.may_replace(roster)}
    live = {id for worker in live_workers(store) for id in worker.cursors or ()} if related else set()
    for name, roster in related.items():
        dropped = roster.cursor_ids - own.cursor_ids
        withdrawals |= dict.fromkeys(dropped - live, own.least_grace(roster))
        if dropped.isdisjoint(live):
            puts.append(Put(_ROSTERS, name, None))
    for id, grace in withdrawals.items():
        if (cursor := loaded.get(id)) and cursor.withdrawn is None:
            marked = replace(cursor, withdrawn=since, grace=0 if grace is None else max(grace, cursor.grace))
            puts.append(Put(CURSORS, id, marked.dump(), cursors[id]))
    old = {id for id, each in loaded.items() if each.withdrawn is not None and now - each.withdrawn >= _LONGEST_GRACE}
    old -= own.cursor_ids
    puts += [Put(CURSORS, id, None, cursors[id]) for id in old]
    in_use = {cursor.name or id for id, cursor in loaded.items() if id not in old}
    gone = {loaded[id].name or id for id in old} - in_use
    for name in gone:
        puts += RecentJobs(store, [name]).removing(now)
    puts += [Put(PAUSES, name, None) for name in old | gone]
    if puts and store.apply(Change(puts=puts)) is None:
        return review_declared(context, since, now)
    withdrawn = {id for id, cursor in loaded.items() if cursor.withdrawn is not None}
    return {each.name for each in own.schedules if each.spec.times or withdrawn.intersection(each.cursor_ids)}


def _dropped_from_format_1(own: _Roster, cursors: dict[str, Cursor]) -> Iterator[tuple[str, Micros]]:
    """The cursors that format 1 stored for the app's tasks and the app does not declare, each with its grace.

    Such a cursor is on no roster, and its record has the schedule's name.
    """
    declared = {(name, each.spec.timing) for each in own.schedules for name in each.names}
    scheduled = {task for each in own.schedules for task in each.task_names}
    for name, cursor in cursors.items():
        if cursor.name or (name, cursor.timing) in declared:
            continue
        if tasks := {task for task in own.tasks if name == task or name.startswith(task + ":")}:
            yield name, _GRACE if tasks & scheduled else 0
