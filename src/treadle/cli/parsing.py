"""What people type for times, lists and pairs."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def names(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str] | None:
    return [name.strip() for each in given for name in each.split(",") if name.strip()] if given else None


def _seconds(text: str) -> float | None:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(s|min|m|h|d|)", text.strip().lower())
    return float(found[1]) * _UNITS[found[2]] if found else None


def duration(ctx: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
    if given is not None and _seconds(given) is None:
        raise click.BadParameter(f"{given!r} is not a duration, such as 30, 90s, 15m, 2h or 7d.")
    return None if given is None else _seconds(given)


def to_moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time, such as 2030-01-31T09:00Z.") from None
    if moment.tzinfo is None:
        raise click.BadParameter(f"{text!r} has no time zone. Write it as {moment:%Y-%m-%dT%H:%M}Z, or with an offset.")
    return moment


def moment(ctx: click.Context, parameter: click.Parameter, given: str | None) -> datetime | None:
    return None if given is None else to_moment(given)


def moment_or_age(ctx: click.Context, parameter: click.Parameter, given: str | None) -> datetime | None:
    if given is not None and not given.strip().isdigit() and (age := _seconds(given)) is not None:
        return datetime.now(UTC) - timedelta(seconds=min(age, 3e9))
    return moment(ctx, parameter, given)


def pairs(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str] | None:
    found = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            raise click.BadParameter(f"{each!r} is not NAME=VALUE.")
        found[name.strip()] = value.strip()
    return found or None


def json_pairs(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any] | None:
    """A value is JSON if it can be read as that, and otherwise a string."""
    return {name: _json_or_text(text) for name, text in (pairs(ctx, parameter, given) or {}).items()} or None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
