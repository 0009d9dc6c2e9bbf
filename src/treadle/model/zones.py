"""Time zones by their names in the tz database, whichever library made them."""

import re
from contextlib import suppress
from datetime import timedelta, tzinfo
from functools import cache
from zoneinfo import available_timezones

from treadle.model.errors import InvalidOption, suggest

# Before version 3, dateutil shows a zone's name only in its repr, as the path of the zone's file.
_DATEUTIL_REPR = re.compile(r"tzfile\('(?:.*/zoneinfo/)?(.*)'\)")
_OFFSET = re.compile(r"(utc|gmt)?_?[+-]_?\d.*")


def zone_name(tz: tzinfo | None) -> str | None:
    """The name of a zoneinfo, pytz, dateutil or pendulum zone, or "UTC". None if it has none, as an offset has not."""
    if tz is None:
        return None
    name = getattr(tz, "key", None) or getattr(tz, "zone", None)
    if name is None and (shown := _DATEUTIL_REPR.fullmatch(repr(tz))):
        name = shown[1]
    if isinstance(name, str) and (known := _names().get(name.casefold())):
        return known
    with suppress(AttributeError, TypeError, NotImplementedError):  # a user's own tzinfo may need a datetime
        if tz.utcoffset(None) == timedelta(0) and tz.tzname(None) == "UTC":
            return "UTC"
    return None


def check_zone(zone: object) -> str:
    """Checks a time zone or its name, and returns the name as the tz database spells it."""
    if isinstance(zone, tzinfo):
        if name := zone_name(zone):
            return name
        raise InvalidOption(f"The time zone {zone!r:.80} has no name. Give a name, such as tz='Europe/Paris'.")
    if not isinstance(zone, str):
        raise InvalidOption(f"A time zone must be a name such as 'Europe/Paris', or a tzinfo, not {zone!r:.80}.")
    folded = "/".join("_".join(part.split()) for part in zone.casefold().split("/"))
    if folded == "utc":
        return "UTC"
    if name := _names().get(folded):
        return name
    raise InvalidOption(f"There is no time zone {zone!r:.80}.{_advice(folded)}")


def _advice(folded: str) -> str:
    if not _names():
        return " This system has no tz database, and the tzdata package is missing. Install tzdata."
    if _OFFSET.fullmatch(folded):
        return " An offset does not follow clock changes. Name a place, such as 'Europe/Paris'."
    if cities := sorted(name for key, name in _names().items() if key.endswith("/" + folded)):
        return f" Did you mean {' or '.join(map(repr, cities))}?"
    places = [name for name in _names().values() if "/" in name]  # "PST" is near "EST", which is no better
    return suggest(folded, places) or " Name a place, such as 'America/Los_Angeles'."


@cache
def _names() -> dict[str, str]:
    return {name.casefold(): name for name in available_timezones()}
