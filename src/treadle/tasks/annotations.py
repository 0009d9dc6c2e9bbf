"""Reading a handler's annotations: the fields of a type, and the items of a list."""

import dataclasses
import operator
from collections.abc import Mapping
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints


def choices(hint: Any) -> list[Any]:
    """The members of a union, with no `Annotated` around them."""
    if get_origin(hint) is Annotated:
        return choices(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [choice for member in get_args(hint) for choice in choices(member)]
    return [hint]


def fields_of(hint: Any) -> Mapping[str, Any] | None:
    """The types of a type's fields, by name. None if it may have any field."""
    kind = get_origin(hint) or hint
    if hasattr(kind, "model_fields"):
        from pydantic import RootModel

        open_ended = kind.model_config.get("extra") == "allow" or issubclass(kind, RootModel)
        return None if open_ended else {name: each.annotation for name, each in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__total__"):
        try:
            return get_type_hints(kind)
        except NameError:
            return None
    return None if kind is Any or not isinstance(kind, type) or issubclass(kind, Mapping) else {}


def item_type(hint: Any) -> Any:
    """The T of `list[T]`, or of a union that has such a list. An array's type arguments are not its items'."""
    generic = [each for each in choices(hint) if get_args(each) and not hasattr(get_origin(each), "tolist")]
    listed = [get_args(each)[0] for each in generic]
    return listed[0] if listed else Any


def without_exceptions(hint: Any) -> Any:
    """Turns a batch item's `T | Exception` into `T | None`, where None stands for no result."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    kept = [each for each in members if not (isinstance(each, type) and issubclass(each, BaseException))]
    return Any if Any in kept else reduce(operator.or_, kept, NoneType)
