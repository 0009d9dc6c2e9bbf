"""A schedule as the store keeps it, and which of its ticks are due."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from treadle.model.stored import parsed, shaped, to_text
from treadle.schedules.cron import next_firing
from treadle.stores.types import SECOND, Micros
from treadle.tasks.settings import Settings

_MAX_TICKS = 200  # in one round
_MAX_CALLS = 20  # whose counts a cursor keeps
_CURSOR = {
    **dict.fromkeys(("timing", "name"), str),
    **dict.fromkeys(("began", "passed", "ticks", "grace"), int),
    **dict.fromkeys(("last_job", "ended_by"), str | None),
    "spent": dict,
    "withdrawn": int | None,
}


class DueTicks(NamedTuple):
    """The ticks to make jobs for, and the time that they bring the cursor to."""

    ticks: list[Micros]
    passed: Micros


@dataclass(frozen=True)
class ScheduleSpec:
    """When a schedule ticks, by `cron` or by `every`, and what it does about missed and overlapping ticks."""

    cron: str | None = None
    tz: str = "UTC"
    every: Micros | None = None
    start: Micros | None = None
    times: int | None = None
    missed: str = "run"
    overlap: str = "allow"
    settings: Settings = field(default_factory=Settings)  # job options

    @cached_property
    def timing(self) -> str:
        """The fields that decide the ticks, as text. A schedule in which this changes begins again."""
        return to_text([self.cron, self.tz, self.every, self.start])

    @property
    def label(self) -> str:
        """The timing, for people to read."""
        return f"{self.cron} {self.tz}" if self.every is None else f"every {self.every / SECOND:.10g} s"

    def has_ended(self, cursor: "Cursor", call: str) -> bool:
        """Whether the call has made all the jobs that `times` allows."""
        return self.times is not None and cursor.spent_by(call) >= self.times

    def next_tick(self, cursor: "Cursor", call: str) -> Micros | None:
        """The first tick after the cursor. None if the schedule has ended."""
        return None if self.has_ended(cursor, call) else self._after(cursor, cursor.passed)

    def due(self, cursor: "Cursor", call: str, now: Micros, up_since: Callable[[], Micros]) -> DueTicks:
        """Finds the ticks between the cursor and `now` that get a job.

        Ticks from before `up_since` were missed. Later ones were only served late, and each gets its job.
        """
        tick = self.next_tick(cursor, call)
        if tick is None or tick > now:
            return DueTicks([], cursor.passed)
        ticks, passed = [], cursor.passed
        if tick < (since := up_since()):
            passed = self._last_before(cursor, tick, since)
            ticks = [passed] if self.missed == "run" else []
        most = _MAX_TICKS if self.times is None else min(_MAX_TICKS, self.times - cursor.spent_by(call))
        while len(ticks) < most and (tick := self._after(cursor, passed)) is not None and tick <= now:
            ticks.append(passed := tick)
        return DueTicks(ticks, passed)

    def _after(self, cursor: "Cursor", moment: Micros) -> Micros | None:
        if self.start is not None:
            moment = max(moment, self.start - 1)
        if self.every is None:
            return next_firing(str(self.cron), self.tz, moment)
        origin = cursor.began if self.start is None else self.start
        return origin + ((moment - origin) // self.every + 1) * self.every

    def _last_before(self, cursor: "Cursor", first: Micros, end: Micros) -> Micros:
        """The last tick before `end`. It looks back in widening steps, so a year's ticks are not walked one by one."""
        span = self.every or 60 * SECOND
        while (tick := self._after(cursor, max(first, end - span) - 1)) is None or tick >= end:
            span *= 4
        while (following := self._after(cursor, tick)) is not None and following < end:
            tick = following
        return tick


@dataclass(frozen=True)
class Cursor:
    """How far a schedule has got under one timing.

    Versions that differ only in their call share a cursor, so that each tick makes one job. Each call has its own
    count against `times`.
    """

    timing: str
    began: Micros
    passed: Micros  # every tick up to this time has been dealt with
    ticks: int = 0  # that made a job
    last_job: str | None = None  # from format 1, until the next job is noted in `overlap.py`
    spent: Mapping[str, int] = field(default_factory=dict)  # the jobs of each call, with the latest call last
    ended_by: str | None = None  # the call that last moved the cursor, if that was its final tick
    # Only a declared schedule's cursor has these three, which `withdrawal.py` uses.
    name: str = ""  # of the schedule
    withdrawn: Micros | None = None  # since when workers have run without the schedule
    grace: Micros = 0  # how long the schedule may stay withdrawn and keep its place

    def spent_by(self, call: str) -> int:
        """The jobs that a call has made. A cursor that names no call, as in format 1, has had only one."""
        return self.spent.get(call, 0) if self.spent else self.ticks

    def counted(self, spec: ScheduleSpec, call: str, jobs: int) -> Self:
        """The cursor with this many more jobs of the call, or fewer if the number is negative."""
        others = [each for each in self.spent.items() if each[0] != call][-_MAX_CALLS:]
        spent = dict([*others, (call, max(0, self.spent_by(call) + jobs))])
        cursor = replace(self, ticks=max(0, self.ticks + jobs), spent=spent)
        return replace(cursor, ended_by=call if spec.has_ended(cursor, call) else None)

    def joined(self, spec: ScheduleSpec, call: str, now: Micros) -> Self:
        """The cursor as a version takes it up. No tick is owed for the time since the schedule ended."""
        is_known = call in self.spent
        if is_known and (self.ended_by != call or spec.has_ended(self, call)):
            return self
        return replace(self.counted(spec, call, 0), passed=max(self.passed, now) if self.ended_by else self.passed)

    def dump(self) -> str:
        """The cursor as the store keeps it."""
        return to_text(vars(self))

    @classmethod
    def load(cls, text: str | None) -> Self | None:
        """Parses a stored cursor. A corrupt cursor gives None, so its schedule begins again."""
        cursor = parsed(text, lambda fields: cls(**shaped(fields, _CURSOR)))
        return cursor if cursor and all(isinstance(count, int) for count in cursor.spent.values()) else None
