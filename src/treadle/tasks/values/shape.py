"""Looks inside values: how large and deep one is, and where two differ."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime, time, timezone
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from pydantic_core import TzInfo

from treadle.jobs.unstored import refuse_unstored
from treadle.model.constants import MAX_DEPTH
from treadle.model.zones import zone_name

_LEAVES = frozenset({str, int, float, bool, bytes, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, deque)


class TooDeep(Exception):
    """A value is nested past MAX_DEPTH, or contains itself."""


def attributes(value: object) -> Mapping[str, Any] | None:
    """The state of a model or a dataclass, by attribute. None for any other value."""
    if isinstance(value, BaseModel):
        state = {name: value.__dict__.get(name) for name in type(value).model_fields}
        return {**state, **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def least_size(value: object) -> int:
    """A floor on the bytes of a value's JSON. A part that it holds twice is walked once. Raises TooDeep."""
    size, _ = _measure(value, 0, {})
    return size


def _measure(value: object, depth: int, seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The value's least size, and how many levels it has. `seen` remembers both, by id."""
    if id(value) in seen:
        size, height = seen[id(value)]
        if depth + height > MAX_DEPTH:
            raise TooDeep
        return size, height
    parts: Iterable[Any]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, _COLLECTIONS):
        parts = value
    elif isinstance(value, BaseModel):
        parts = [*value.__dict__.values(), *(value.model_extra or {}).values()]
    elif (state := attributes(value)) is not None:
        parts = state.values()
    else:
        refuse_unstored(value)
        return (len(value) if isinstance(value, str | bytes | range) else 1), 0
    if depth >= MAX_DEPTH:
        raise TooDeep
    size, height = 1, 0
    for part in parts:
        kind = type(part)
        if kind in _LEAVES:
            size += len(part) + 2 if kind is str else 2
        else:
            inner_size, inner_height = _measure(part, depth + 1, seen)
            size, height = size + inner_size, max(height, inner_height)
    seen[id(value)] = size, height + 1
    return size, height + 1


def innermost(value: Any, is_faulty: Callable[[Any], bool]) -> tuple[list[object], Any]:
    """The path to the deepest part of a faulty value that is faulty itself, and that part."""
    held = value if isinstance(value, Mapping) else attributes(value)
    parts = held.items() if held is not None else enumerate(value) if isinstance(value, _COLLECTIONS) else ()
    for step, part in parts:
        if is_faulty(part):
            path, culprit = innermost(part, is_faulty)
            return [step, *path], culprit
    return [], value


class Difference(NamedTuple):
    """A place where two values differ, and what each has there."""

    sent: Any
    arrived: Any
    path: tuple[object, ...] = ()
    cause: Literal["value", "keys", "unwritten"] = "value"  # the last is for a field that its class does not write


def difference(sent: Any, arrived: Any) -> Difference | None:
    """The first place where two values differ.

    Equality would be too lax, since it takes 1 for True and one zone for another, and too strict for NaN.
    """
    kind = type(sent)
    if kind is not type(arrived):
        return None if _is_widened(sent, arrived) else Difference(sent, arrived)
    pairs: Iterable[tuple[Any, Any, Any]]
    if kind in _LEAVES:
        return None if sent == arrived or (sent != sent and arrived != arrived) else Difference(sent, arrived)
    if isinstance(sent, list | tuple | deque) and len(sent) == len(arrived):
        pairs = zip(range(len(sent)), sent, arrived, strict=True)
    elif isinstance(sent, Mapping):
        if len(sent) != len(arrived):
            return Difference(sent, arrived, cause="value" if all(type(key) is str for key in sent) else "keys")
        if any(difference(ours, theirs) for ours, theirs in zip(sent, arrived, strict=True)) and not (
            sent.keys() == arrived.keys() and set(map(type, sent)) == set(map(type, arrived))
        ):
            return Difference(sent, arrived, cause="keys")
        pairs = ((key, sent[key], arrived.get(key)) for key in sent)
    elif (state := attributes(sent)) is not None:
        found = difference(state, attributes(arrived))
        if found and found.path and _is_unwritten(sent, found.path[0]):
            return found._replace(path=found.path[:1], cause="unwritten")
        return found
    else:
        return None if _is_same(sent, arrived) else Difference(sent, arrived)
    for step, ours, theirs in pairs:
        if found := difference(ours, theirs):
            return found._replace(path=(step, *found.path))
    return None


def _is_unwritten(holder: object, name: object) -> bool:
    field = getattr(type(holder), "__pydantic_fields__", {}).get(name)
    is_private = name in (getattr(holder, "__pydantic_private__", None) or ())
    return is_private or bool(field and (field.exclude or field.exclude_if))


def _is_widened(sent: object, arrived: object) -> bool:
    """Whether a value arrives as its annotated type, with nothing lost.

    Nothing validates a dataclass's fields or a model's defaults, so an int may still stand for a float there. And
    pydantic leaves a subclass of datetime or date as it is, such as pendulum's.
    """
    if type(arrived) in (datetime, date):
        return isinstance(sent, type(arrived)) and _is_same(sent, arrived)
    return type(sent) is int and type(arrived) is float and sent == arrived


def _is_same(sent: Any, arrived: Any) -> bool:
    if isinstance(sent, datetime | time):
        is_same_time = sent.isoformat() == arrived.isoformat() or _is_normalized(sent, arrived)
        return is_same_time and zone_of(sent) == zone_of(arrived)
    if isinstance(sent, set | frozenset):
        return bool(sent == arrived) and set(map(type, sent)) == set(map(type, arrived))
    return bool(sent == arrived or (sent != sent and arrived != arrived))


def _is_normalized(sent: datetime | time, arrived: Any) -> bool:
    """After arithmetic, a pytz datetime can have an offset that its zone does not. The same instant then arrives."""
    if not isinstance(sent, datetime) or type(arrived) is not datetime:
        return False
    if isinstance(sent.tzinfo, ZoneInfo) or not zone_of(sent):
        return False
    return bool(sent.astimezone(UTC).isoformat() == arrived.astimezone(UTC).isoformat())


def zone_of(moment: datetime | time) -> object:
    """The name of the time's zone, or else the zone. None for a fixed offset, which the ISO form already holds."""
    zone = moment.tzinfo
    if zone is None or isinstance(zone, timezone | TzInfo) or zone.utcoffset(None) is not None:
        return None
    return zone_name(zone) or zone
