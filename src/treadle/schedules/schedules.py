"""An app's schedules."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from treadle.context import AppContext
from treadle.enqueue.call import Call, reusable
from treadle.jobs.workers import live_workers
from treadle.model.asynchronous import Stream, async_version
from treadle.model.constants import TASKS
from treadle.model.errors import InvalidOption
from treadle.model.names import check_name
from treadle.model.times import to_datetime
from treadle.schedules.added import ADDED, read_added, remove_added
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.schedules.scheduler import Scheduler
from treadle.schedules.spec import Cursor
from treadle.schedules.timing import Cron, Every, check_schedule, schedule_of
from treadle.schedules.withdrawal import own_schedules, stored_schedules, take_up
from treadle.stores.records import all_records
from treadle.tasks.definition import storable_spec
from treadle.tasks.manifest import TaskManifest


@dataclass(frozen=True)
class ScheduleInfo:
    """A snapshot of one schedule."""

    name: str
    task: str
    when: Cron | Every
    args: Mapping[str, Any]
    next_at: datetime | None
    ticks: int


class Schedules(Stream[ScheduleInfo]):
    """An app's schedules. Those declared on a task follow the code, and those added here stay until removed."""

    def __init__(self, context: AppContext) -> None:
        self._context = context

    def add(self, name: str, call: Call[Any], when: str | Cron | Every) -> None:
        """Stores a schedule that makes a job of the call at each tick. It replaces any of that name."""
        name, timing = check_name(name, "A schedule's name"), check_schedule(when, "when")
        if not isinstance(call, Call):
            raise InvalidOption(f"A schedule needs a call made by task.prepare(), not {call!r:.80}.")
        if timing.args or timing.key:
            raise InvalidOption("An added schedule takes its arguments from its call, and its name stands for a key.")
        self._refuse_declared(name)
        manifest, args = reusable(call, "A schedule's call")
        manifest.using(timing.spec.settings).check_keys(args)
        Scheduler(self._context, []).add(ScheduledCall(name, storable_spec(timing.spec), manifest, args, is_added=True))

    def remove(self, name: str) -> bool:
        """Deletes an added schedule, and returns whether there was one."""
        name = check_name(name, "A schedule's name")
        if remove_added(self._context.store, name):
            return True
        self._refuse_declared(name)
        return False

    aadd = async_version(add)
    aremove = async_version(remove)

    def _refuse_declared(self, name: str) -> None:
        for definition in self._context.definitions.values():
            if name in definition.schedules:
                raise InvalidOption(f"The schedule {name!r} is declared on task {definition.name}. Change it there.")

    def _declared(self) -> list[ScheduledCall]:
        """The app's own schedules, and those of other apps and versions that a live worker ticks."""
        store, workers = self._context.store, live_workers(self._context.store)
        texts = store.lookup([(TASKS, task) for task in {task for worker in workers for task in worker.tasks}])
        latest = [
            each
            for manifest in map(TaskManifest.load, texts)
            if manifest
            for each in ScheduledCall.declared_by(manifest)
        ]
        found = own_schedules(self._context)
        seen = {id for each in found for id in each.cursor_ids}
        for each in *latest, *stored_schedules(store):
            if seen.isdisjoint(each.cursor_ids) and any(map(each.is_ticked_by, workers)):
                found.append(each)
                seen.update(each.cursor_ids)
        return found

    def _chunks(self) -> Iterator[Sequence[ScheduleInfo]]:
        store, declared = self._context.store, self._declared()
        copies, now = iter(store.lookup([key for each in declared for key in each.cursor_keys])), store.now()
        found = [(each, take_up(each, [next(copies) for _ in each.cursor_keys], now)) for each in declared]
        found += filter(None, (read_added(*each) for each in all_records(store, ADDED).items()))
        yield sorted((_described(*each) for each in found), key=lambda info: info.name)


def _described(schedule: ScheduledCall, cursor: Cursor) -> ScheduleInfo:
    tick = schedule.next_tick(cursor)
    next_at = None if tick is None else to_datetime(tick)
    ticks = cursor.ticks if schedule.spec.times is None else cursor.spent_by(schedule.call)
    when = schedule_of(schedule.spec)
    return ScheduleInfo(schedule.name, schedule.manifest.task, when, json.loads(schedule.args), next_at, ticks)
