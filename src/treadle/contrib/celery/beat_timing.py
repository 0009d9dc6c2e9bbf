"""Celery's kinds of schedule as Treadle's."""

from calendar import monthrange
from collections.abc import Set
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from celery.schedules import crontab, schedule
from celery.utils.time import LocalTimezone

from treadle import Cron, Every

_LEAP_YEAR = 2000
_DAY, _HOUR, _MINUTE = timedelta(days=1), timedelta(hours=1), timedelta(minutes=1)


def timing_of(when: Any, **options: Any) -> Cron | Every | None:
    """The schedule that ticks when Celery's would. None if only Celery's own code can say when that is."""
    if type(when) not in (crontab, schedule) or when.nowfun:
        return None
    if type(when) is crontab:
        return Cron(_expression(when), tz=_zone(when), **options)
    period: timedelta = when.run_every
    if not when.relative or period < _MINUTE:
        return Every(period, **options)
    # A relative schedule rounds each run down to its period's largest unit, so the period is a whole number of those.
    if period < _DAY:
        unit = _HOUR if period >= _HOUR else _MINUTE
        return Every(period // unit * unit, start=datetime(2020, 1, 1, tzinfo=when.tz), **options)
    return Cron("@daily", tz=_zone(when), **options) if period.days == 1 else None


def _zone(when: Any) -> Any:
    if isinstance(when.tz, LocalTimezone):  # which has no name
        from tzlocal import get_localzone

        return get_localzone()
    return when.tz


def _expression(when: Any) -> str:
    """The cron line for a crontab's expanded sets, since its own text has other rules for steps and names."""
    # Cron refuses a month that has none of the days.
    months = {month for month in when.month_of_year if monthrange(_LEAP_YEAR, month)[1] >= min(when.day_of_month)}
    day, weekday = _field(when.day_of_month, 31), _field(when.day_of_week, 7)
    both = "" if "*" in (day, weekday) else "+"
    return f"{_field(when.minute, 60)} {_field(when.hour, 24)} {day} {_field(months, 12)} {both}{weekday}"


def _field(values: Set[int], size: int) -> str:
    if len(values) == size:
        return "*"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(sorted(values)), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
