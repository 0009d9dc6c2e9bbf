"""Parses what people type for times, lists and pairs. A function that takes `ctx` is a click callback."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from treadle import InvalidArguments
from treadle.cli import exact_json
from treadle.jobs.terms import Terms

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def names(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str] | None:
    """Parses a repeatable option of comma-separated names."""
    found = [name.strip() for each in given for name in each.split(",") if name.strip()]
    if given and not found:
        raise click.BadParameter("It is empty. Give a name, or leave the option out.")
    return found or None


def _seconds(text: str) -> float | None:
    found = re.fullmatch(r"(?P<number>\d{1,9}(?:\.\d+)?) *(?P<unit>s|min|m|h|d|)", text.strip().lower())
    if found and found["unit"] == "m" and "M" in text:
        write = f"{found['number']}m for minutes, or days, such as {float(found['number']) * 30:g}d"
        raise click.BadParameter(f"{text!r} could be minutes or months. Write {write}.")
    return float(found["number"]) * _UNITS[found["unit"]] if found else None


def duration(ctx: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
    """Parses a duration, such as 90s or 2h, into seconds."""
    if given is not None and _seconds(given) is None:
        raise click.BadParameter(f"{given!r} is not a duration, such as 30, 90s, 15m, 2h or 7d.")
    return None if given is None else _seconds(given)


def to_moment(text: str) -> datetime:
    """Parses an ISO 8601 time, which must have a time zone."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time, such as 2030-01-31T09:00Z.") from None
    if moment.tzinfo is None:
        raise click.BadParameter(f"{text!r} has no time zone. Write it as {moment:%Y-%m-%dT%H:%M}Z, or with an offset.")
    return moment


def moment(ctx: click.Context, parameter: click.Parameter, given: str | None) -> datetime | None:
    """Parses an option that is a time."""
    return None if given is None else to_moment(given)


def moment_or_age(ctx: click.Context, parameter: click.Parameter, given: str | None) -> datetime | None:
    """Parses a time, or an age such as 2h, which means that long ago."""
    if given is not None and (age := _seconds(given)) is not None:
        if (number := given.strip())[-1].isdigit():
            raise click.BadParameter(f"{given!r} has no unit. Write {number}h, {number}d or 2030-01-31T09:00Z, say.")
        return datetime.now(UTC) - timedelta(seconds=min(age, 3e9))
    if given is not None and re.fullmatch(r"[\d.]+ *[a-z]+", given.strip().lower()):
        raise click.BadParameter(f"{given!r} is not an age. Write it in s, m (minutes), h or d, such as 180d.")
    return moment(ctx, parameter, given)


def pairs(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str] | None:
    """Parses a repeatable NAME=VALUE option."""
    found: dict[str, str] = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            raise click.BadParameter(f"{each!r} is not NAME=VALUE.")
        if found.setdefault(name.strip(), value.strip()) != value.strip():
            raise click.BadParameter(f"{name.strip()!r} is given twice, with different values.")
    return found or None


def terms(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> Terms | None:
    """Parses a repeatable filter, of which each is NAME=VALUE or a JSON object."""
    objects = [each for each in given if each.lstrip().startswith("{")]
    typed = Terms.of(pairs(ctx, parameter, [each for each in given if each not in objects]) or {})
    wanted = dict(typed.wanted)
    for each in objects:
        for name, values in Terms.parse(each, parameter.opts[0]).wanted.items():
            if wanted.setdefault(name, values) != values:
                raise click.BadParameter(f"{name!r} is given twice, with different values.")
    return Terms(wanted, typed.in_lists) if wanted else None


def json_pairs(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any] | None:
    """Parses as `pairs` does, and reads each value as JSON if it can."""
    return {name: _json_or_text(text) for name, text in (pairs(ctx, parameter, given) or {}).items()} or None


def _json_or_text(text: str) -> Any:
    try:
        return exact_json.loads(text)
    except InvalidArguments as error:
        raise click.BadParameter(str(error)) from None
    except (ValueError, RecursionError):
        return text
