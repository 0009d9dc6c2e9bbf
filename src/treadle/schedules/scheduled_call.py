"""A schedule with the call that it makes, and the records that hold a declared one's cursor."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

from treadle.jobs.workers import LiveWorker
from treadle.model.constants import TASKS
from treadle.schedules.spec import Cursor, ScheduleSpec
from treadle.stores.protocol import Reader
from treadle.stores.types import Micros, NewJob, Put
from treadle.tasks.declarations import own_job, stored_rules
from treadle.tasks.manifest import TaskManifest

CURSORS = "cursors"  # the record scope for the cursors of schedules that are declared in code

_load_manifest = lru_cache(maxsize=256)(TaskManifest.load)  # many added schedules have one task


def fingerprint(value: object) -> str:
    """A short name for a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class ScheduledCall:
    """A named schedule, with the task and the arguments that each of its ticks enqueues."""

    name: str
    spec: ScheduleSpec
    manifest: TaskManifest
    args: str
    is_added: bool = False

    @classmethod
    def declared_by(cls, manifest: TaskManifest) -> list[Self]:
        """The schedules that are declared on a task."""
        return [
            cls(name, ScheduleSpec(**each["timetable"]), manifest, each["args"])
            for name, each in manifest.schedules.items()
        ]

    @cached_property
    def call(self) -> str:
        """What `times` is counted under. Jobs that were made with no `times` do not count against a later one."""
        return fingerprint([json.loads(self.args), self.spec.times is None])

    @property
    def task_names(self) -> list[str]:
        """The task's name, and then its aliases."""
        return [self.manifest.task, *self.manifest.aliases]

    @property
    def names(self) -> list[str]:
        """The schedule's name, and for a declared one, its name under each alias."""
        if self.is_added:
            return [self.name]
        key = self.name.removeprefix(self.manifest.task)
        return list(dict.fromkeys((task + key)[:300] for task in self.task_names))

    @cached_property
    def cursor_ids(self) -> list[str]:
        """The records of a declared schedule's cursor. Each alias has a copy, which workers with that name move.

        Each timing has its own cursor. A schedule with no key keeps its cursor when its task gains or loses others.
        """
        has_no_key = self.name == f"{self.manifest.task}:{self.spec.label[:80]}"
        return [fingerprint([name, self.spec.timing]) for name in (self.task_names if has_no_key else self.names)]

    @property
    def cursor_keys(self) -> list[tuple[str, str]]:
        """Where to read the cursor: its copies, and the records under the schedule's names that format 1 has."""
        return [(CURSORS, name) for name in (*self.cursor_ids, *self.names)]

    @property
    def pause_names(self) -> list[str]:
        """What a pause is stored under: its names outlast a change of timing, and its cursors' a change of name."""
        return self.names if self.is_added else [*self.names, *self.cursor_ids]

    def current_manifest(self, store: Reader) -> TaskManifest:
        """The manifest for its next jobs."""
        manifest = self.manifest.using(self.spec.settings)
        if self.is_added and (newer := _load_manifest(store.lookup([(TASKS, manifest.task)])[0])):
            return manifest.with_limits_of(newer)  # an added schedule outlives the code that added it
        return manifest

    def jobs(self, store: Reader, manifest: TaskManifest, ticks: Mapping[str, Micros]) -> list[NewJob]:
        """A job for each id and its tick. Each has follow-up, which notes its outcome."""
        rules = stored_rules(store, manifest.queue)
        jobs = (
            own_job(manifest.using({"at": tick, "tick": tick, "schedule_name": self.name}), rules, id, self.args)
            for id, tick in ticks.items()
        )
        return [job._replace(template=job.template._replace(has_followup=True)) for job in jobs]

    def rewrite_cursor(self, copies: Sequence[str | None], cursor: Cursor) -> list[Put]:
        """The writes that replace what was read from `cursor_keys` with this cursor."""
        count = len(self.cursor_ids)
        puts = [
            Put(CURSORS, id, replace(cursor, name=name).dump(), copy)
            for id, name, copy in zip(self.cursor_ids, self.names, copies, strict=False)
        ]
        for name, copy in zip(self.names, copies[count:], strict=True):
            if (old := Cursor.load(copy)) and old.timing == cursor.timing:
                puts.append(Put(CURSORS, name, None, copy))
        return puts

    def next_tick(self, cursor: Cursor) -> Micros | None:
        """The first tick after the cursor. None if the schedule has ended."""
        return self.spec.next_tick(cursor, self.call)

    def is_ticked_by(self, worker: LiveWorker) -> bool:
        """Whether the worker ticks this schedule. One that does not list its cursors is judged by its tasks."""
        if worker.cursors is None:
            return self.is_added or any(task in worker.tasks for task in self.task_names)
        return self.is_added or any(id in worker.cursors for id in self.cursor_ids)
