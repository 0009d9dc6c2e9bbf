"""Reads the JSON that people type and save, and loses no digit or key of it."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NoReturn

from treadle import InvalidArguments

_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark between them
_LARGEST_EXPONENT = 4000  # an int parameter would write out every zero


def _number(text: str) -> float | Decimal:
    if repr(number := float(text)) == text:
        return number
    if abs(float(text.lower().partition("e")[2] or 0)) > _LARGEST_EXPONENT:
        raise InvalidArguments(f"A number has an exponent beyond {_LARGEST_EXPONENT}. For text, put it in quotes.")
    return Decimal(text)


def _constant(word: str) -> NoReturn:
    raise InvalidArguments(f'{word} is not a JSON number. Write null for no value, or "{word}" in double quotes.')


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidArguments(f"An object has the key {key!r:.80} twice. Keep one.")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_constant, object_pairs_hook=_object)


def loads(text: str) -> Any:
    """Parses one value. A number that a float would write differently, such as 19.90, is a Decimal."""
    return _DECODER.decode(text)


def read_items(data: bytes) -> Iterator[tuple[str, Any]]:
    """The items of one array, or else the values that follow one another, each after its place, such as "Line 3"."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        raise InvalidArguments("It is not UTF-8 text.") from None
    first = start = _after_gap(text, 0)
    line = 1 + text.count("\n", 0, start)
    while start < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except InvalidArguments as error:
            raise InvalidArguments(f"In the value that starts on line {line}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArguments(f"The value that starts on line {line} is not JSON: {error}.") from None
        end = _after_gap(text, end)
        if isinstance(value, list) and (start, end) == (first, len(text)):
            yield from ((f"Item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"Line {line}", value
        line, start = line + text.count("\n", start, end), end


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def with_numbers(value: Any, convert: Callable[[Decimal], object]) -> Any:
    """The parsed value, with each Decimal in it converted."""
    if isinstance(value, dict):
        return {key: with_numbers(part, convert) for key, part in value.items()}
    if isinstance(value, list):
        return [with_numbers(part, convert) for part in value]
    return convert(value) if isinstance(value, Decimal) else value


def float_if_equal(number: Decimal) -> float | Decimal:
    """The number as a float, unless that would round it."""
    return float(number) if Decimal(repr(float(number))) == number else number
