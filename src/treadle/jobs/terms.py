"""Searches as people type them, such as `customer=4711 address.city=New York`."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from treadle.model.errors import InvalidOption

_NAME = r'[^\s=,"{}\[\]]+'
_TERM = re.compile(rf'({_NAME})\s*=\s*("(?:[^"\\]|\\.)*"|.*?)(?:[\s,]++(?={_NAME}\s*=)|$)', re.DOTALL)
_LONGEST = 4000
_KEYWORD_HOLDERS = "kwargs", "**"  # where Django's and Celery's tasks keep keywords that have no parameter


@dataclass(frozen=True)
class Terms:
    """Values to look for, each at a dotted path. `filter` takes them for `args` and `meta`."""

    wanted: Mapping[str, list[Any]]  # for each path, the values of which any will do
    in_lists: frozenset[str] = frozenset()  # the paths at which an item of a list will do too

    @classmethod
    def of(cls, pairs: Mapping[str, str]) -> Self:
        """Terms from paths and typed values. A value matches as text or as JSON, and in double quotes only as text."""
        return cls({path: _readings(text) for path, text in pairs.items()}, frozenset(pairs))

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        """Terms from `name=value` pairs, or from a JSON object. Raises InvalidOption."""
        text = text.strip()
        if len(text) > _LONGEST:
            raise InvalidOption(f"{what} must have at most {_LONGEST:,} characters.")
        if text.startswith("{") and isinstance(whole := _readings(text)[0], dict):
            return cls({name: [value] for name, value in whole.items()})
        pairs: dict[str, str] = {}
        start = 0
        while start < len(text) or not pairs:
            if not (term := _TERM.match(text, start)):
                raise InvalidOption(f"{what} must be like customer=4711, or a JSON object, not {text!r:.80}.")
            if pairs.setdefault(term[1], term[2]) != term[2]:
                raise InvalidOption(f"{what} has {term[1]!r:.80} twice, with different values.")
            start = term.end()
        return cls.of(pairs)

    def match(self, values: Mapping[str, Any]) -> bool:
        """Whether the values hold every term."""
        from treadle.tasks.values.plain import contains  # imported late, since it loads the codecs

        places = [values, *(values[name] for name in _KEYWORD_HOLDERS if name in values)]
        return all(
            any(
                contains(found, each)
                for place in places
                for found in self._candidates(place, path)
                for each in readings
            )
            for path, readings in self.wanted.items()
        )

    def _candidates(self, place: Any, path: str) -> Iterator[Any]:
        for found in _at(place, path):
            yield found
            if path in self.in_lists and isinstance(found, list):
                yield from found


def _readings(text: str) -> list[Any]:
    try:
        value = json.loads(text, parse_float=_number)
    except (ValueError, ArithmeticError, RecursionError):
        return [text]
    if isinstance(value, float):
        return [value, Decimal(text), text]
    return [value] if isinstance(value, str) else [value, text]


def _number(text: str) -> float | Decimal:
    """A float, unless that would round the number and so match another."""
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


def _at(value: Any, path: str) -> Iterator[Any]:
    """The values at a path. A key may hold dots. In a list, a number is a position; a name tries each item."""
    if isinstance(value, list):
        if not path.partition(".")[0].isdecimal():
            for item in value:
                yield from _at(item, path)
            return
        value = {str(position): item for position, item in enumerate(value)}
    if isinstance(value, Mapping):
        if path in value:
            yield value[path]
        head, dot, rest = path.partition(".")
        if dot and head in value:
            yield from _at(value[head], rest)
