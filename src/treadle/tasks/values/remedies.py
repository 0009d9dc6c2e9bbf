"""What to tell a user whose value cannot be stored. In code that a remedy quotes, `x` is that value."""

import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from treadle.tasks.values.shape import Difference, zone_of

Survives = Callable[[Any, Any], bool]  # whether a value would arrive unchanged under an annotation

_JSON_TYPES = (str, int, float, bool, NoneType, list, dict)
_ITEMS_SAMPLED = 50
_TO_PLAIN: list[tuple[type | UnionType, str]] = [
    (Enum, "x.value"),
    (str, "str.__str__(x)"),  # str(x) gives a SafeString back
    (int, "int(x)"),
    (float, "float(x)"),
    (bytes | bytearray | memoryview, "x.hex()"),
    (date | time, "x.isoformat()"),
    (timedelta, "x.total_seconds()"),
    (PurePath | UUID | Decimal | complex, "str(x)"),
    (BaseModel, "x.model_dump(mode='json')"),
    (Mapping, "dict(x)"),
    (list | tuple | set | frozenset | deque | range | MappingView, "list(x)"),
]
REPLACE = "Replace it with its id, or with a dict of the plain values that are needed."


def for_change(found: Difference, survives: Survives, *, is_nested: bool) -> str:
    """Says how a value would change, and what to do. `is_nested` says that it is a part of an argument or a result."""
    sent, arrived = found.sent, found.arrived
    ours, theirs = type(sent).__name__, type(arrived).__name__
    if found.cause == "unwritten":
        return "The field is excluded or private, so it is not stored. Make it an ordinary field, or leave it unset."
    if isinstance(sent, SecretStr | SecretBytes | Secret):
        return (
            f"A {ours} is written as stars. Annotate it with a plain type, such as str, and give a reference to the "
            "secret. Or give `x.get_secret_value()` there, which the store then holds in the clear."
        )
    if found.cause == "keys":
        key = next((key for key in sent if type(key) is not str), "")
        fault = f"Its keys of type {type(key).__name__} would change."
        conversion: str | None = "{str.__str__(str(key)): item for key, item in x.items()}"
    elif type(sent) is not type(arrived):
        fault, conversion = f"Its type is {ours} and would become {theirs}.", _conversion(sent, arrived)
    elif isinstance(sent, set | frozenset):
        fault, conversion = "Its members would change.", None
    elif isinstance(sent, datetime | time) and zone_of(sent) != zone_of(arrived):
        if isinstance(sent, time):
            return "A time's zone is not stored. Remove it with `x.replace(tzinfo=None)`, and give its name apart."
        return "Its time zone has no name to store. Convert it with `x.astimezone(UTC)`, or to a zoneinfo.ZoneInfo."
    else:
        return "A validator or a serializer changes it on the way. Make each leave a valid value as it is."
    return f"{fault} {_advice(sent, conversion, survives, is_nested)}"


def for_unwritable(value: object, survives: Survives, *, is_nested: bool) -> str:
    """Says what to do with a value for which there is no JSON."""
    if isinstance(value, str):
        return "It holds a lone surrogate. Convert it with `x.encode(errors='backslashreplace').decode()`."
    if type(value).__name__ in ("NaTType", "NAType"):
        return "It is a missing value of pandas. Replace it with None, under an annotation that allows None."
    conversion = "{str(key): item for key, item in x.items()}" if type(value) is dict else _to_plain(value)
    return f"Its type is {type(value).__name__}. {_advice(value, conversion, survives, is_nested)}"


def for_invalid_on_arrival(problem: str) -> str:
    """Says what to do with a value whose own JSON fails validation. `problem` is pydantic's type of error."""
    if problem == "json_invalid":
        return "Give so long a number as a string."
    if problem == "set_item_not_hashable":
        return "Annotate the set's members too, as in set[tuple[int, int]]."
    return "Make its fields fit their annotations, exclude none, and have its validators accept their output."


def _advice(value: object, conversion: str | None, survives: Survives, is_nested: bool) -> str:
    """Names an annotation only after trying it."""
    annotation = _annotation_of(value)
    if not survives(annotation, value):
        return f"Convert it with `{conversion}`." if conversion else REPLACE
    where = (
        ", within the type that holds it (for a dict of mixed values, a TypedDict from typing_extensions)"
        if is_nested
        else ""
    )
    return f"Annotate it as {_written(annotation)}{where}" + (
        f", or convert it with `{conversion}`." if conversion else "."
    )


def _conversion(sent: object, arrived: object) -> str | None:
    """Code that turns the value into one that the present annotation keeps."""
    if isinstance(arrived, datetime) and hasattr(sent, "to_pydatetime"):
        return "x.to_pydatetime()"
    if isinstance(arrived, timedelta) and isinstance(sent, timedelta):
        return "timedelta(seconds=x.total_seconds())"
    if type(arrived) in (tuple, set, frozenset):
        return f"{type(arrived).__name__}(x)"
    return _to_plain(sent) if type(arrived) in _JSON_TYPES and type(sent) not in _JSON_TYPES else None


def _to_plain(value: object) -> str | None:
    """Code that turns the value into a JSON type. What it holds may then need a remedy of its own."""
    kind = type(value)
    if known := next((code for base, code in _TO_PLAIN if issubclass(kind, base)), None):
        return known
    if dataclasses.is_dataclass(kind):
        return "dataclasses.asdict(x)"
    if hasattr(kind, "__attrs_attrs__"):
        return "attrs.asdict(x)"
    if kind.__module__ == "django.utils.functional" and kind.__name__ == "__proxy__":  # a lazy translation
        return "str(x)"
    if hasattr(kind, "tolist"):  # numpy, and a pandas Series
        return "x.tolist()"
    if kind.__module__.partition(".")[0] == "pandas" and hasattr(kind, "to_dict"):
        return "x.to_dict('records')"
    return "list(x)" if is_lazy_list(value) else None


def is_lazy_list(value: object) -> bool:
    """Whether the value is an iterator that is nothing but its items, as a generator is and a file is not."""
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _annotation_of(value: Any) -> Any:
    kind: Any = type(value)
    if kind.__module__ not in ("builtins", "collections") or not isinstance(value, Collection) or not value:
        return kind
    if isinstance(value, dict):
        return kind[_union(value)] if kind.__name__ == "Counter" else kind[_union(value), _union(value.values())]
    if kind is tuple:
        return kind[tuple(map(_annotation_of, value))] if len(value) <= 5 else kind[_union(value), ...]
    return kind[_union(value)] if kind in (list, set, frozenset, deque) else kind


def _union(values: Iterable[Any]) -> Any:
    kinds = dict.fromkeys(_annotation_of(each) for each, _ in zip(values, range(_ITEMS_SAMPLED), strict=False))
    return reduce(operator.or_, kinds)


def _written(annotation: Any) -> str:
    """An annotation as a user would write it, with no module names."""
    origin, parts = get_origin(annotation), map(_written, get_args(annotation))
    if origin is UnionType:
        return " | ".join(parts)
    if origin:
        return f"{origin.__name__}[{', '.join(parts)}]"
    return "..." if annotation is ... else "None" if annotation is NoneType else str(annotation.__name__)
