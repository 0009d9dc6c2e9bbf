"""Making the jobs of a schedule's due ticks, and storing them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from treadle.context import AppContext
from treadle.model.names import new_id
from treadle.schedules.last_run import follow
from treadle.schedules.lateness import Lateness
from treadle.schedules.overlap import JOBS, RecentJobs, TickMade, in_use
from treadle.schedules.pauses import PAUSES
from treadle.schedules.read_ahead import ReadAhead
from treadle.schedules.scheduled_call import ScheduledCall, fingerprint
from treadle.schedules.spec import Cursor, DueTicks
from treadle.stores.protocol import Reader
from treadle.stores.types import Change, Enqueued, Micros, Put

Recount = Callable[[Reader, ScheduledCall, int], list[Put]]  # gives the writes that add to a schedule's count of jobs

_timing_fingerprint = lru_cache(maxsize=256)(fingerprint)


class Ticked(NamedTuple):
    """A schedule, and the write that stores its ticks."""

    schedule: ScheduledCall
    change: Change


class Round:
    """The ticks that are due at one moment. `Scheduler` says what `latest_tick_only` means."""

    def __init__(self, context: AppContext, now: Micros, up_since: Micros, *, latest_tick_only: bool) -> None:
        self.now = now
        self.lateness = Lateness(context.store, now, up_since)
        self.declarations = ReadAhead(context.store)  # of tasks and queues, which many schedules share
        self._context = context
        self._latest_tick_only = latest_tick_only

    def advance(
        self, schedule: ScheduledCall, cursor: Cursor, reader: Reader, recent: RecentJobs | None = None
    ) -> tuple[Change, Cursor]:
        """Returns the change that enqueues a schedule's due jobs, and the cursor to store with it."""
        spec = schedule.spec
        ticks, passed = self._due(schedule, cursor)
        cursor = replace(cursor, passed=passed)
        if not ticks:
            return Change(), cursor
        texts, count = reader.lookup(keys_to_advance(schedule.names, schedule.pause_names)), len(schedule.names)
        recent = recent or RecentJobs(reader, schedule.names, cursor.last_job, texts[:count])
        if any(texts[count:]):  # it is paused
            return Change(), cursor
        if spec.overlap == "skip":
            if recent.unfinished(self.now):
                return Change(), cursor
            ticks = ticks[-1:]
        manifest = schedule.current_manifest(self.declarations)
        work = fingerprint([manifest.oldest_name, manifest.queue, json.loads(schedule.args)])
        timing = _timing_fingerprint(spec.timing)
        new = {new_id(): made for tick in ticks if not recent.has_twin(made := TickMade(tick, work, timing))}
        jobs = schedule.jobs(self.declarations, manifest, {id: made.tick for id, made in new.items()})
        cursor = replace(cursor.counted(spec, schedule.call, len(ticks)), last_job=None)
        puts = recent.adding(new)
        if schedule.is_added:  # `add` has made that write
            puts.remove(in_use(schedule.name))
        return Change(puts=puts, jobs=jobs), cursor

    def _due(self, schedule: ScheduledCall, cursor: Cursor) -> DueTicks:
        now = self.now
        if self._latest_tick_only:
            return replace(schedule.spec, missed="run").due(cursor, schedule.call, now, lambda: now + 1)
        return schedule.spec.due(cursor, schedule.call, now, partial(self.lateness.served_since, schedule))


def keys_to_advance(names: Sequence[str], pause_names: Sequence[str]) -> list[tuple[str, str]]:
    """The records of a schedule's jobs, and then of its pause."""
    return [*((JOBS, name) for name in names), *((PAUSES, name) for name in pause_names)]


def store_ticks(context: AppContext, ticked: Sequence[Ticked], recount: Recount | None) -> bool:
    """Stores the schedules' changes in one write. Returns False if that was stale."""
    puts = [put for each in ticked for put in each.change.puts]
    jobs = [job for each in ticked for job in each.change.jobs]
    if (made := context.store.apply(Change(puts=puts, jobs=jobs))) is None:
        return False
    context.announce("enqueued", [each.id for each in made if each.created])
    _note_absorbed(context, ticked, dict(zip((job.id for job in jobs), made, strict=True)), recount)
    return True


def _note_absorbed(
    context: AppContext, ticked: Sequence[Ticked], made: dict[str, Enqueued], recount: Recount | None
) -> None:
    """Takes the ticks that dedupe absorbed off their counts, and notes the jobs that absorbed them.

    This is a second write, since only the first one's reply says what was absorbed.
    """
    groups = [[each for each in ticked if not all(made[job.id].created for job in each.change.jobs)]]
    while groups and (group := groups.pop()):
        reader, puts, others = ReadAhead(context.store), [], dict[str, str]()
        reader.lookup([(put.scope, put.name) for each in group for put in each.change.puts])
        for schedule, change in group:
            absorbed = {job.id: made[job.id].id for job in change.jobs if not made[job.id].created}
            recent = RecentJobs(reader, schedule.names)
            puts += recent.replacing(absorbed) + (recount(reader, schedule, -len(absorbed)) if recount else [])
            others |= {id: schedule.name for id in absorbed.values() if id not in recent and id not in others}
        if context.store.apply(Change(puts=puts)) is None:
            groups += filter(None, (group[len(group) // 2 :], group[: len(group) // 2]))
        elif others:
            follow(context, others)
