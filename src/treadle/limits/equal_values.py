"""Gives equal datetimes, and equal Decimals, one spelling in keys. equal_values.sql does the same for callers in SQL.

An aware datetime is spelt in UTC with a Z, and a Decimal with no trailing zeros. Both are how the commonest values are
stored. A value that cannot be read is left as it is: its job will fail for it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from treadle.limits.keys import canonical
from treadle.model.constants import DATETIME_PATTERN, DECIMAL_PATTERN, LARGEST_UNIX_SECONDS, LONGEST_PLAIN_DECIMAL

# Where a task's arguments have such values. Each entry describes an object or an array, the first the arguments
# themselves. It maps a field, a position or EACH to "datetime", "decimal" or the number of another entry.
KeyTypes = Sequence[Mapping[str, str | int]]
EACH = "*"  # every item of an array, or every value of an object
IS_SET = "*set"  # present if an array's order means nothing

_DATETIME, _DECIMAL = re.compile(DATETIME_PATTERN), re.compile(DECIMAL_PATTERN)
_EPOCH = datetime(1970, 1, 1)


def respelt(value: Any, types: KeyTypes, kind: str | int | None = 0) -> Any:
    """Parsed JSON with one spelling for each value that `types` points to. `kind` is what it says of `value`."""
    if isinstance(kind, str):
        if type(value) not in (str, int, Decimal):
            return value
        return (datetime_key if kind == "datetime" else decimal_key)(str(value)) or value
    if kind is None or not types:
        return value
    entry = types[kind]
    if isinstance(value, dict):
        return {name: respelt(part, types, entry.get(name, entry.get(EACH))) for name, part in value.items()}
    if isinstance(value, list):
        items = [respelt(item, types, entry.get(str(at), entry.get(EACH))) for at, item in enumerate(value)]
        return sorted(items, key=canonical) if IS_SET in entry else items
    return value


def datetime_key(text: str) -> str | None:
    """The one spelling of a time in ISO 8601, or of a Unix time. None if the text is neither."""
    with suppress(ValueError, ArithmeticError):
        if parts := _DATETIME.fullmatch(text):
            *fields, fraction, zone, sign, hours, minutes, seconds = parts.groups("")
            year, month, day, hour, minute, second = (int(each or 0) for each in fields)
            moment = datetime(year, month, day, hour, minute, second, int(fraction[:6].ljust(6, "0")))
            offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0), seconds=int(seconds or 0))
            return (moment + offset if sign == "-" else moment - offset).isoformat() + ("Z" if zone else "")
        if (digits := decimal_key(text)) and "E" not in digits:
            number = Decimal(digits)
            micros = number * (1000 if abs(number) > LARGEST_UNIX_SECONDS else 10**6)
            return (_EPOCH + timedelta(microseconds=int(micros.to_integral_value(ROUND_HALF_UP)))).isoformat() + "Z"
    return None


def decimal_key(text: str) -> str | None:
    """The one spelling of a number, which has an exponent only if it would be long without. None if it is no number."""
    if not (parts := _DECIMAL.fullmatch(text)):
        return None
    sign, whole, fraction, power = parts.groups("")
    if not (digits := (whole + fraction).strip("0")):
        return "0" if whole or fraction else None
    exponent = int(power or 0) + len(whole) - len((whole + fraction).rstrip("0"))
    number = f"{sign}{digits}E{exponent}"
    return number if abs(exponent) > LONGEST_PLAIN_DECIMAL else f"{Decimal(number):f}"
