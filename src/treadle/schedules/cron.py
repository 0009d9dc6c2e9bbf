"""Checking a cron expression, and finding when it next fires."""

import re
from calendar import monthrange
from datetime import UTC, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from treadle.model.errors import InvalidOption, suggest
from treadle.model.times import to_datetime, to_moment
from treadle.schedules.cron_fields import DAY, FIELDS, MONTH, WEEKDAY, Field
from treadle.stores.types import Micros

_LEAP_YEAR = 2000
_BOTH_DAYS = "+"  # before the weekday, it says that the day and the weekday must both match
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def check_expression(expression: object) -> str:
    """Checks a cron expression, and returns it as five lower-case fields."""
    if not isinstance(expression, str):
        raise InvalidOption(f"A cron expression must be a string, not {expression!r:.80}.")
    clean = " ".join(expression.lower().split())
    clean = _NICKNAMES.get(clean, clean)
    problem, texts = f"The cron expression {expression!r:.80}", clean.split()
    if len(texts) != len(FIELDS) or len(clean) > 1000:
        raise InvalidOption(f"{problem} must have five fields: minute, hour, day, month and weekday.{_advice(clean)}")
    needs_both_days = texts[4].startswith(_BOTH_DAYS)
    texts[4] = texts[4].removeprefix(_BOTH_DAYS)
    try:
        for field, text in zip(FIELDS, texts, strict=True):
            for term in text.split(","):
                _check_term(field, term)
        _check_months(days=texts[2].split(","), months=texts[3].split(","))
        if needs_both_days and next_firing(clean, "UTC", 0) is None:
            raise InvalidOption("its day never falls on its weekday")
    except InvalidOption as error:
        raise InvalidOption(f"{problem} is not valid: {error}.") from None
    return clean


def _advice(clean: str) -> str:
    """What to write in place of a line that does not have five fields."""
    texts = clean.split()
    if clean.startswith(("tz=", "cron_tz=")):
        return " Give the zone as Cron(…, tz='Europe/Paris')."
    if five := _if_valid(re.sub(r" ?([,/-]) ", r"\1", clean).split()):
        return f" A field has no spaces, so write {five!r:.80}."
    # AWS ends with a year, and Quartz starts with seconds. Each has a `?` in one of its day fields.
    aws = clean.removeprefix("cron(").removesuffix(")").split()
    if len(aws) == 6 and "?" in (aws[2], aws[4]) and (five := _if_valid(aws[:5])):
        return f" If its last is the year, write {five!r:.80}, and check its weekdays: Sunday is 0 here, and 1 in AWS."
    if len(texts) in (6, 7) and texts[0] == "0" and (five := _if_valid(texts[1:6])):
        return (
            f" If its first is seconds, write {five!r:.80}, and check its weekdays: Sunday is 0 here, and 1 in Quartz."
        )
    if re.search(r"[a-z]|\d{4}", " ".join(texts[5:])) and (five := _if_valid(texts[:5])):
        return f" It takes no year or command, so write {five!r:.80}."
    return suggest(clean, _NICKNAMES) or " For a period, or for seconds, use Every."


def _if_valid(texts: list[str]) -> str | None:
    """The line that these fields make, unless it would be refused in its turn."""
    try:
        return check_expression(" ".join(texts).replace("?", "*")) if len(texts) == len(FIELDS) else None
    except InvalidOption:
        return None


def _check_term(field: Field, term: str) -> None:
    """Refuses a term that cannot be read, or whose step is too long ever to be taken."""
    if field.is_special(term):
        return
    values, step, _ = field.read(term)
    is_one_cycle = step == field.cycle and field is not DAY  # `*/60` is indeed every 60 minutes
    if len(values) == 1 and step > 1 and not is_one_cycle:
        period = f"Every(timedelta({field.unit}={step}))" if field.unit else "Every"
        raise InvalidOption(
            f"a step does not carry past the end of its range, so {term!r:.40} would mean only {field.name} "
            f"{values[0]}. Write {values[0]} for that, or use {period:.60} for a fixed period"
        )


def _check_months(days: list[str], months: list[str]) -> None:
    """Refuses days that no month has, or that a month which the line names by itself lacks."""
    if any(map(DAY.is_special, days)):
        return
    earliest = min(value for term in days for value in DAY.read(term).values)
    for term in months:
        values = MONTH.read(term).values
        if all(earliest > monthrange(_LEAP_YEAR, month)[1] for month in values):
            raise InvalidOption(f"day {earliest} never comes in month {term:.40}. Write L for a month's last day")


@lru_cache(maxsize=1024)
def _for_cronsim(expression: str) -> str:
    """The same schedule in the terms that cronsim reads rightly. It judges nothing, so any stored line goes on."""
    texts = []
    for field, text in zip(FIELDS, expression.split(), strict=True):
        terms = []
        for term in text.split(","):
            if "-" in term and (read := field.read(term)).wraps:
                term = ",".join(map(str, read.values))
            elif field in (DAY, WEEKDAY) and term.startswith("*/") and field.read(term).step > 1:
                # cronsim needs both day fields to match if either starts with a star.
                term = f"{field.least}-{field.most}{term[1:]}"
            terms.append(term)
        texts.append(",".join(terms))
    return " ".join(texts)


@lru_cache(maxsize=1024)  # schedules that are due together ask the same
def next_firing(expression: str, tz: str, after: Micros) -> Micros | None:
    """The first time after `after` that the expression names, if any.

    A time that a clock change skips fires at the first moment after, and one that it repeats fires once. An expression
    for every hour just goes on through the change.
    """
    from cronsim import CronSim

    zone = UTC if tz == "UTC" else ZoneInfo(tz)
    start = to_datetime(after).astimezone(zone)
    every_hour = expression.split()[1] in ("*", "*/1")
    moments = CronSim(
        _for_cronsim(expression.replace(_BOTH_DAYS, "")), start if every_hour else start.replace(tzinfo=None)
    )
    moments.day_and |= _BOTH_DAYS in expression
    for moment in moments:
        if not every_hour:
            moment = moment.replace(tzinfo=zone, fold=0)
            while moment.astimezone(UTC).astimezone(zone).replace(tzinfo=None) != moment.replace(tzinfo=None):
                moment += timedelta(minutes=1)
        if (firing := to_moment(moment, "A schedule's next tick")) > after:
            return firing
    return None
