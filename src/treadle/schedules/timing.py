"""Cron and Every: the two kinds of schedule, as users write them."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, Literal, Unpack, cast

from treadle.model.errors import InvalidOption
from treadle.model.names import check_choice, check_count, check_name
from treadle.model.times import Duration, to_micros, to_moment
from treadle.model.zones import check_zone
from treadle.schedules.cron import check_expression
from treadle.schedules.spec import ScheduleSpec
from treadle.stores.types import SECOND
from treadle.tasks.definition import ScheduleSetting
from treadle.tasks.options import JOB_CHECKS, Check, check_arguments, check_options, optional
from treadle.tasks.settings import Settings
from treadle.tasks.task import JobOptions


class ScheduleOptions(JobOptions, total=False):
    """Options for a schedule: those for its jobs, and its own."""

    args: Mapping[str, Any]
    key: str  # tells a task's schedules apart
    start: datetime
    times: int  # ticks in all
    missed: Literal["run", "skip"]  # "run": one job for the latest of the ticks that passed with no worker up
    overlap: Literal["allow", "skip"]  # "allow"; "skip" drops a tick while an earlier one's job is unfinished


_TIMING: dict[str, Check] = {
    "start": optional(to_moment),
    "times": optional(check_count),
    "missed": partial(check_choice, choices=("run", "skip")),
    "overlap": partial(check_choice, choices=("allow", "skip")),
}
_CHECKS = JOB_CHECKS | _TIMING | {"args": check_arguments, "key": check_name}


class Schedule:
    """When a task's jobs are made, and with which arguments and options."""

    def __init__(self, spec: ScheduleSpec, options: Mapping[str, Any]) -> None:
        checked = check_options(options, _CHECKS, type(self).__name__)
        self.args: Mapping[str, Any] = checked.get("args", {})
        self.key: str | None = checked.get("key")
        settings = cast(Settings, {name: value for name, value in checked.items() if name in JOB_CHECKS})
        self.spec = replace(spec, settings=settings, **{name: checked[name] for name in _TIMING if name in checked})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec.timing)

    def __str__(self) -> str:
        return self.spec.label

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"


class Cron(Schedule):
    """A schedule by a cron expression: minute, hour, day, month and weekday, or a nickname such as "@daily"."""

    def __init__(self, expression: str, *, tz: str | tzinfo = "UTC", **options: Unpack[ScheduleOptions]) -> None:
        super().__init__(ScheduleSpec(cron=check_expression(expression), tz=check_zone(tz)), options)

    @property
    def expression(self) -> str:
        """The five fields, in lower case."""
        return str(self.spec.cron)

    @property
    def tz(self) -> str:
        """The name of the time zone that the expression is read in."""
        return self.spec.tz


class Every(Schedule):
    """A schedule at a fixed period. Its first tick is at `start`, or else one period after it is first seen."""

    def __init__(self, period: Duration, **options: Unpack[ScheduleOptions]) -> None:
        every = to_micros(period, "Every's period", positive=True)
        if every < SECOND // 1000:
            raise InvalidOption(f"Every's period must be a millisecond or more, not {period!r}.")
        super().__init__(ScheduleSpec(every=every), options)

    @property
    def period(self) -> timedelta:
        """The time between two ticks."""
        return timedelta(microseconds=self.spec.every or 0)


def check_schedule(value: object, what: str) -> Cron | Every:
    """The schedule that a value stands for, where a string is a cron expression."""
    if isinstance(value, str):
        return Cron(value)
    if not isinstance(value, Cron | Every):
        raise InvalidOption(f"{what} must be a cron expression, Cron(…) or Every(…), not {value!r:.80}.")
    return value


def check_schedules(value: object, what: str) -> list[ScheduleSetting]:
    """The check for a task's `schedule` option. Among several, a schedule with no key is told apart by its timing."""
    given = [] if value is None else value if isinstance(value, list | tuple) else [value]
    schedules = [check_schedule(each, what) for each in given]
    return [
        ScheduleSetting(each.spec, each.args, each.key or (str(each)[:80] if len(schedules) > 1 else None))
        for each in schedules
    ]


def schedule_of(spec: ScheduleSpec) -> Cron | Every:
    """A stored spec in the form that users write."""
    schedule = Every(1) if spec.cron is None else Cron("@daily")  # not its own line, which a check may now refuse
    schedule.spec = spec
    return schedule
