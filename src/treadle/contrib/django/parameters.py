"""A Django task's arguments by parameter name, which is how a job stores them and how `per` finds them."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter, Signature
from itertools import takewhile
from typing import Any, NamedTuple

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature_of = inspect.signature

_BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_BY_KEYWORD = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY


class _OwnDefault:
    """Stands for a default that only the function knows."""

    def __repr__(self) -> str:
        return "<the function's default>"


class Layout(NamedTuple):
    """The names under which a call's arguments were stored. A job keeps them, since the function's may change."""

    positional: list[str]
    rest: str  # of *args
    extra: str  # of **kwargs

    def as_call(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The args and kwargs that `Parameters.by_name` was given."""
        kwargs = dict(values)
        args = [kwargs.pop(name) for name in takewhile(values.__contains__, self.positional)]
        rest, extra = kwargs.pop(self.rest, ()), kwargs.pop(self.extra, {})
        return [*args, *rest], kwargs | extra


class Parameters:
    """The parameters that a call of a Django task fills, which leaves out its context."""

    def __init__(self, task: Any) -> None:
        own = list(_signature_of(task.func).parameters.values())[task.takes_context :]
        if hasattr(task.func, "__wrapped__"):
            own = _for_any_call(own)
        self._signature = Signature(own, __validate_parameters__=False)
        self._is_wrapped = hasattr(task.func, "__wrapped__")
        self._own = own
        self._positional = [each.name for each in own if each.kind in _BY_POSITION]
        self._keywords = {each.name for each in own if each.kind in _BY_KEYWORD}
        self._rest = next((each.name for each in own if each.kind is Parameter.VAR_POSITIONAL), "*")
        self._extra = next((each.name for each in own if each.kind is Parameter.VAR_KEYWORD), "**")

    def for_handler(self) -> Signature:
        """The signature of a native handler that takes each by keyword, with no annotation: Django reads none."""
        return Signature([Parameter(each.name, Parameter.KEYWORD_ONLY, default=_default(each)) for each in self._own])

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call. Raises TypeError for one that the function cannot take."""
        if not self._is_wrapped:
            self._signature.bind(*args, **kwargs)
        values = dict(zip(self._positional, args, strict=False))
        if rest := list(args[len(self._positional) :]):
            values[self._rest] = rest
        for name, value in kwargs.items():
            if name in self._keywords and name not in values:
                values[name] = value
            else:
                values.setdefault(self._extra, {})[name] = value
        return values

    def layout(self, positional: int) -> Layout:
        """The layout of a call with this many args."""
        return Layout(self._positional[:positional], self._rest, self._extra)

    def layout_for(self, values: Mapping[str, Any]) -> Layout:
        """The layout for arguments that were given by name: by position only where Python needs that."""
        given = takewhile(values.__contains__, self._positional)
        names = [name for name in given if values.get(self._rest) or name not in self._keywords]
        return self.layout(len(names))


def _for_any_call(parameters: list[Parameter]) -> list[Parameter]:
    """The parameters under a decorator, which may fill some of them in, and take others of its own."""
    kinds, names = {each.kind for each in parameters}, {each.name for each in parameters}
    widened = [
        each.replace(default=_OwnDefault()) if _default(each) is Parameter.empty else each for each in parameters
    ]
    for name, kind in ("args", Parameter.VAR_POSITIONAL), ("kwargs", Parameter.VAR_KEYWORD):
        if kind not in kinds:
            widened.append(Parameter(f"other_{name}" if name in names else name, kind))
    return widened


def _default(parameter: Parameter) -> Any:
    """A plain default stays, so that leaving it out and passing it give the same key for limits and dedupe."""
    if parameter.kind not in _BY_POSITION + _BY_KEYWORD:
        return _OwnDefault()
    default = parameter.default
    return default if default is Parameter.empty or isinstance(default, str | int | float | None) else _OwnDefault()
