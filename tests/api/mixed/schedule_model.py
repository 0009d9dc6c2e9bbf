"""Which ticks become calls: the rules of schedules.md, for one declared schedule and one added."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from .job_model import Job, JobModel
from .steps import LONG_WAIT, Count, Message, Schedule, Version


@dataclass
class Place:
    """How far one timing of a schedule has got."""

    began: int
    passed: int
    spent: Counter[Count] = field(default_factory=Counter)
    ended_by: Count | None = None  # the call that ticked last, if that spent its `times`
    withdrawn_at: int | None = None
    starts_afresh: bool = False
    has_come_back: bool = False


class Ticker:
    """Makes the jobs of one schedule's name, through all its versions."""

    def __init__(self, model: JobModel) -> None:
        self.model = model
        self.jobs: list[Job] = []  # with those that absorbed a tick
        self.made: set[tuple[int, Message]] = set()

    def new_place(self) -> Place:
        return Place(self.model.now, self.model.now)

    def due(self, schedule: Schedule, place: Place) -> list[int]:
        """No worker is up while the clock moves, so each tick before now was missed."""
        now, period = self.model.now, schedule.period
        latest_missed = now - 1 - (now - 1 - place.began) % period
        ticks = [latest_missed] if schedule.missed == "run" else []
        ticks += [now] if (now - place.began) % period == 0 else []
        return [tick for tick in ticks if tick > place.passed]

    def times_left(self, schedule: Schedule, place: Place) -> int:
        return (schedule.times or sys.maxsize) - place.spent[schedule.count]

    def join(self, schedule: Schedule, place: Place) -> None:
        """A new call, or a higher `times`, is owed no tick for the time since the schedule ended."""
        is_extended = place.ended_by == schedule.count and self.times_left(schedule, place) > 0
        if place.ended_by and (is_extended or schedule.count not in place.spent):
            place.passed, place.ended_by = self.model.now, None
        place.spent.setdefault(schedule.count, 0)

    def tick(self, schedule: Schedule, place: Place) -> None:
        while (left := self.times_left(schedule, place)) > 0 and place.passed < self.model.now:
            ticks = self.due(schedule, place)
            place.passed = ticks[left - 1] if len(ticks) > left else self.model.now
            self.enqueue(schedule, place, ticks[:left])

    def enqueue(self, schedule: Schedule, place: Place, ticks: list[int]) -> None:
        if schedule.overlap == "skip":
            ticks = [] if any(map(self.model.is_unfinished, self.jobs)) else ticks[-1:]
        for tick in ticks:
            if (tick, schedule.message) not in self.made:  # or another timing has made this tick's job
                count = len(self.model.jobs)
                self.jobs.append(self.model.enqueue(schedule.task, schedule.message, schedule.options | {"at": tick}))
                if len(self.model.jobs) == count:
                    continue  # absorbed, so it does not count
                self.made.add((tick, schedule.message))
            place.spent[schedule.count] += 1
        if ticks:
            place.ended_by = schedule.count if place.spent[schedule.count] == schedule.times else None


class DeclaredSchedule(Ticker):
    def __init__(self, model: JobModel) -> None:
        super().__init__(model)
        self.places: dict[int, Place] = {}  # by period

    def start_worker(self, version: Version, beside: Version) -> None:
        schedule = version.schedule
        live = {each.period for each in (schedule, beside.schedule) if each}
        for period, place in self.places.items():
            if period not in live and place.withdrawn_at is None:
                place.withdrawn_at = self.model.now
                place.starts_afresh = bool(version.app_name) or (schedule is None and not place.has_come_back)
        if schedule:
            self.places[schedule.period] = place = self.take_up(self.places.get(schedule.period) or self.new_place())
            self.join(schedule, place)
            self.tick(schedule, place)

    def take_up(self, place: Place) -> Place:
        """An absence here is either under a few minutes, or longer than any that keeps a place."""
        if place.withdrawn_at is None:
            return place
        if self.model.now - place.withdrawn_at >= LONG_WAIT:
            return self.new_place()
        if place.starts_afresh:
            place = self.new_place()
        place.withdrawn_at, place.has_come_back = None, True
        return place


class AddedSchedule(Ticker):
    def __init__(self, model: JobModel) -> None:
        super().__init__(model)
        self.schedule: Schedule | None = None
        self.place = self.new_place()

    def add(self, new: Schedule) -> None:
        old, self.schedule = self.schedule, new
        if old and (old.period, old.count) != (new.period, new.count):
            self.tick(old, self.place)
            self.place.spent.clear()
        if not old or old.period != new.period:
            self.place = self.new_place()
        self.join(new, self.place)

    def start_worker(self) -> None:
        if self.schedule:
            self.tick(self.schedule, self.place)
