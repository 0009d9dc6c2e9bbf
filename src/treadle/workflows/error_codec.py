"""Turns an exception into JSON and back, so that a replayed step can raise it again.

Stored text never names code to import or call: a class is looked up among those that are loaded, and an exception is
filled in without its `__init__`. An attribute that is not plain data, such as a response or a connection, comes back as
an `UnstoredAttribute`. That also keeps a request's credentials out of the store.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from pathlib import Path
from types import MemberDescriptorType
from typing import Any, cast, get_args
from uuid import UUID

from treadle.model.stand_in import StandIn

Refuse = Callable[[str], Exception]  # gives the error for the use of something that was not stored

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# By tag: a type, how to write a value of it, and how to read one.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (type(Path()), str, Path),
    "date": (date, date.isoformat, date.fromisoformat),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "timedelta": (
        timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
}
_VALIDATION_ERROR = ["pydantic_core._pydantic_core", "ValidationError"]  # native, so its state is in no attribute


class UnstoredAttribute(StandIn):
    """Stands for an object in a replayed error. It has the object's public numbers, such as a `status_code`."""

    __slots__ = ("_error_for", "_kind", "_numbers")

    def __init__(self, kind: str, numbers: dict[str, Any], refuse: Refuse) -> None:
        self._kind = kind
        self._numbers = numbers
        self._error_for = refuse

    def __getattr__(self, name: str) -> Any:
        return self._numbers[name] if name in self._numbers else super().__getattr__(name)

    def _error(self) -> Any:
        return self._error_for(f"the handler uses a {self._kind} in it, which could not be stored")

    def __repr__(self) -> str:
        return f"<a {self._kind} that was not stored>"


def encode_error(error: BaseException, within: tuple[int, ...] = ()) -> dict[str, Any]:
    """The error's class, message, args, attributes and cause. `within` has the ids of the values that hold it."""
    within += (id(error),)
    stored: dict[str, Any] = {"class": _name_of(type(error)), "message": str(error)}
    native: Any = error
    if stored["class"] == _VALIDATION_ERROR:
        return stored | {"title": native.title, "lines": _encode(native.errors(include_url=False), within)}
    if isinstance(error, BaseExceptionGroup):
        stored["group"] = [error.message, [encode_error(each, within) for each in error.exceptions]]
    if error.__cause__ is not None and id(error.__cause__) not in within:
        stored["cause"] = encode_error(error.__cause__, within)
    slots = {}
    for name, slot in _slots(type(error)):
        with suppress(AttributeError):  # the slot is empty
            slots[name] = slot.__get__(error)
    attributes = dict(vars(error))
    with suppress(Exception):  # psycopg, for one, offers plain data here in place of a native object
        attributes |= native.__reduce__()[2]
    parts = {"args": error.args, "slots": slots, "attributes": attributes}
    return stored | {name: _encode(part, within) for name, part in parts.items()}


def decode_error(stored: dict[str, Any], refuse: Refuse) -> BaseException:
    """Rebuilds what `encode_error` was given. Raises if the result would have another class or message."""
    module, class_name = stored["class"]
    kind = _find_class(module, class_name, BaseException)
    if stored["class"] == _VALIDATION_ERROR:
        error = kind.from_exception_data(stored["title"], [*map(_validation_line, _decode(stored["lines"], refuse))])
    else:
        builtin = kind
        while builtin.__module__ != "builtins":
            builtin = builtin.__base__
        if group := stored.get("group"):
            error = builtin.__new__(kind, group[0], [decode_error(each, refuse) for each in group[1]])
        else:
            error = builtin.__new__(kind)
        fields = vars(BaseException)  # these go round a `__setattr__` that refuses, as a frozen dataclass has
        fields["args"].__set__(error, _decode(stored["args"], refuse))
        if "cause" in stored:
            fields["__cause__"].__set__(error, decode_error(stored["cause"], refuse))
        vars(error).update(_decode(stored["attributes"], refuse))
        slots = dict(_slots(kind))
        for name, value in _decode(stored["slots"], refuse).items():
            if value is not None or not hasattr(error, name):  # OSError prints a filename that was set, even to None
                slots[name].__set__(error, value)
    if str(error) != stored["message"]:
        raise ValueError("its message would differ")
    return cast(BaseException, error)


def _slots(kind: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    """The attributes that an exception keeps outside its `__dict__`, such as `errno`."""
    for owner in kind.__mro__:
        if owner not in (BaseException, BaseExceptionGroup):
            for name, slot in vars(owner).items():
                if isinstance(slot, MemberDescriptorType) and name != "__weakref__":
                    yield name, slot


def _validation_line(line: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import PydanticCustomError, core_schema

    if line["type"] in get_args(core_schema.ErrorType):
        return line
    return line | {"type": PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}


def _encode(value: Any, within: tuple[int, ...]) -> Any:
    """JSON's own scalars stand for themselves. Any other value becomes a tag and its content."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    for tag, (scalar, write, _) in _SCALARS.items():
        if kind is scalar:
            return [tag, write(value)]
    if id(value) not in within:
        inside = (*within, id(value))
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [_encode(each, inside) for each in value]]
        if kind is dict:
            return ["dict", [[_encode(key, inside), _encode(each, inside)] for key, each in value.items()]]
        if isinstance(value, Enum) and value.name in kind.__members__:
            return ["enum", [_name_of(kind), value.name]]
        if isinstance(value, BaseException):
            return ["error", encode_error(value, within)]
    public = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return [
        "object",
        [kind.__name__, {name: each for name, each in public.items() if type(each) in (bool, int, float)}],
    ]


def _decode(stored: Any, refuse: Refuse) -> Any:
    if not isinstance(stored, list):
        return stored
    tag, content = stored
    if tag in _SCALARS:
        return _SCALARS[tag][2](content)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_decode(each, refuse) for each in content)
    if tag == "dict":
        return {_decode(key, refuse): _decode(each, refuse) for key, each in content}
    if tag == "enum":
        (module, name), member = content
        return _find_class(module, name, Enum)[member]
    if tag == "error":
        return decode_error(content, refuse)
    return UnstoredAttribute(content[0], content[1], refuse)


def _name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _find_class(module: str, name: str, base: type) -> Any:
    """The loaded subclass of `base` that has this name.

    A function makes its local classes anew in each call, so the one that the calling handler sees goes first.
    """

    def matches(found: Any) -> bool:
        return issubclass(type(found), type) and issubclass(found, base) and _name_of(found) == [module, name]

    with suppress(KeyError):
        if matches(found := reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])):
            return found
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not globals() and (seen := [*filter(matches, list(frame.f_locals.values()))]):
            return seen[0]
    if len(loaded := set(filter(matches, _subclasses(base)))) != 1:
        raise LookupError(
            f"{'several classes are' if loaded else 'no class that is imported is'} named {module}.{name}"
        )
    return loaded.pop()


def _subclasses(base: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(base):
        yield each
        yield from _subclasses(each)
