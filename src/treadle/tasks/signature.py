"""A handler's parameters and result: binding a call to names, and those names to JSON and back."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Never, NoReturn, NotRequired, get_type_hints

from treadle.limits.keys import check_roots
from treadle.model.errors import InvalidArguments, InvalidOption
from treadle.model.stored import to_text
from treadle.tasks.annotations import check_fields, item_type, without_exceptions
from treadle.tasks.manifest import check_parameters

if TYPE_CHECKING:
    from treadle.tasks.values.codec import Codec

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Signature:
    """A handler's parameters and result, with the codecs for them.

    Types are read at first use: they may be defined further down the module, and pydantic is slow to load.
    """

    def __init__(self, fn: Callable[..., Any], task: str) -> None:
        self._fn = fn
        self._task = task
        self._signature = inspect.signature(fn)
        self._scope = _enclosing_scope(fn)
        parameters = self._signature.parameters.values()
        self.names = list(self._signature.parameters)
        self.defaults = {each.name: each.default for each in parameters if each.default is not Parameter.empty}
        self.required = [
            each.name
            for each in parameters
            if each.name not in self.defaults and each.kind in _BY_POSITION + _BY_KEYWORD
        ]
        self._positional = [each.name for each in parameters if each.kind in _BY_POSITION]
        self._simple = all(each.kind in _BY_KEYWORD for each in parameters)
        self._all = frozenset(self.names)
        self.assumed: dict[str, Any] = {}  # types for parameters that have no annotation

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by parameter name. `*args` is a tuple under its own name, and `**kwargs` a dict."""
        if self._simple:
            if not kwargs and len(args) == len(self._positional) == len(self.names):
                return dict(zip(self._positional, args))  # noqa: B905 - `strict` doubles the cost
            values = dict(zip(self._positional, args), **kwargs) if args else kwargs  # noqa: B905
            if len(values) == len(args) + len(kwargs):
                if values.keys() != self._all:
                    check_parameters(self._task, values, self.names, self.required)
                return values
        try:
            return dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidArguments(f"{self._task}({', '.join(self.names)}): {error}.") from None

    def call(self, fn: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """Calls `fn` with arguments that are given by parameter name."""
        if self._simple:
            return fn(**values)
        bound = inspect.BoundArguments(self._signature, dict(values))
        bound.apply_defaults()
        return fn(*bound.args, **bound.kwargs)

    def is_resolved(self) -> bool:
        """Whether all that the annotations name has been defined by now."""
        try:
            _ = self._hints
        except InvalidOption:
            return False
        return True

    def check_paths(self, paths: Sequence[str], *, final: bool) -> None:
        """Refuses a `per` path that leads to no field. Unless `final`, types that are not defined yet pass."""
        check_roots(self._task, paths, self.names)
        for path in paths:
            if "." in path and (final or self.is_resolved()):
                check_fields(path, self._type_of(path.partition(".")[0]))

    def decode(self, text: str) -> dict[str, Any]:
        """Validates stored arguments and adds the defaults, which are not stored, so a job follows the running code."""
        values: dict[str, Any] = self.arguments.decode(text)
        if not self.defaults or len(values) == len(self.names):
            return values
        values = {**self.defaults, **values}
        return {name: values[name] for name in self.names if name in values}

    @cached_property
    def plain_defaults(self) -> Mapping[str, str]:
        """The defaults that have a JSON form, as JSON text."""
        plain = {}
        for name, default in self.defaults.items():
            with suppress(ValueError, KeyError):
                plain[name] = to_text(self.arguments.to_plain({name: default})[name])
        return plain

    @cached_property
    def types(self) -> dict[str, Any]:
        """The type of each parameter."""
        return {name: self._type_of(name) for name in self.names}

    @cached_property
    def arguments(self) -> "Codec":
        """The codec for all the arguments together."""
        from pydantic import with_config
        from typing_extensions import TypedDict

        from treadle.tasks.values.codec import Codec

        fields = {name: hint if name in self.required else NotRequired[hint] for name, hint in self.types.items()}
        shape = with_config(extra="forbid")(TypedDict("Arguments", fields))  # type: ignore[operator]
        # A subscriber whose type is not its topic's has chosen which of the message's fields it reads.
        reads_part = any(self.types[name] != hint for name, hint in self.assumed.items())
        return Codec(shape, f"The arguments of {self._task}()", named=True, reads_part=reads_part)

    @cached_property
    def result(self) -> "Codec":
        """The codec for the result."""
        from treadle.tasks.values.codec import Codec

        return Codec(self.returns, f"The result of {self._task}()")

    @property
    def returns(self) -> Any:
        """The type of one job's result."""
        return self._hints.get("return", Any)

    def _type_of(self, name: str) -> Any:
        hint = self._hints.get(name, self.assumed.get(name, Any))
        kind = self._signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            return tuple[hint, ...]  # type: ignore[valid-type]
        return dict[str, hint] if kind is Parameter.VAR_KEYWORD else hint  # type: ignore[valid-type]

    @cached_property
    def _hints(self) -> dict[str, Any]:
        try:
            hints = get_type_hints(_annotated(self._fn), localns=self._scope or None, include_extras=True)
        except NameError as error:
            raise InvalidOption(
                f"The annotations of {self._task}() cannot be read: {error}. Import it outside `if TYPE_CHECKING`."
            ) from error
        if hints.get("return") in (NoReturn, Never):
            del hints["return"]
        return hints


class BatchSignature(Signature):
    """The signature of one job of a batch handler: an item of the list that it takes, and of the one it returns."""

    def __init__(self, fn: Callable[..., Any], task: str) -> None:
        super().__init__(fn, task)
        if len(self.names) != 1 or self.required != self._positional:
            raise InvalidOption(f"{task}() must take one parameter, the list of items.")

    @property
    def returns(self) -> Any:
        return without_exceptions(item_type(super().returns))

    def _type_of(self, name: str) -> Any:
        return item_type(super()._type_of(name))


def _annotated(fn: Any) -> Any:
    """The function behind a partial or a callable object."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or hasattr(fn, "__wrapped__") else fn.__call__


def return_type(fn: Any) -> Any:
    """What a step's function is declared to return."""
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn, type):
        return fn
    target = _annotated(fn)
    written = getattr(target, "__annotations__", {}).get("return", Any)
    # Only this annotation is read, since the others may name types that are not imported at run time.
    alone = SimpleNamespace(__annotations__={"return": written})
    scope = getattr(inspect.unwrap(target), "__globals__", {})
    try:
        hint = get_type_hints(alone, scope, _enclosing_scope(target) or None, include_extras=True)["return"]
    except NameError as error:
        raise InvalidOption(f"The return annotation of {target!r} cannot be read: {error}.") from error
    return Any if hint in (NoReturn, Never) else hint


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether calling it gives a coroutine."""
    return inspect.iscoroutinefunction(_annotated(fn))


def _enclosing_scope(fn: Callable[..., Any]) -> dict[str, Any]:
    """The locals around a nested function, which its postponed annotations may name."""
    outer = getattr(fn, "__qualname__", "").rpartition(".<locals>.")[0]
    frame: FrameType | None = sys._getframe()
    while outer and frame:
        if frame.f_code.co_qualname == outer:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
