"""A handler's parameters and result: binding a call to names, and those names to JSON and back."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from types import NoneType
from typing import TYPE_CHECKING, Any, NotRequired, Union

from treadle.limits.keys import check_roots, is_meta
from treadle.model.errors import InvalidArguments, InvalidOption
from treadle.model.stored import parsed, to_text
from treadle.tasks.annotations import choices, item_type, without_exceptions
from treadle.tasks.defaults import (
    FieldDefault,
    check_default,
    check_provider_defaults,
    field_default,
    is_field,
    only_the_default,
    storable_part,
    with_constraints,
    written_default,
)
from treadle.tasks.functions import Namespace, is_wrapped, signature_of
from treadle.tasks.manifest import check_parameters
from treadle.tasks.providers import all_providers, providers_in

if TYPE_CHECKING:
    from treadle.tasks.values.codec import Codec

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_IF_INJECTED = (
    "If a decorator passes that argument by keyword, give the parameter a default. "
    "If by position, make the task from a plain function that calls the decorated one."
)
_SCALARS = (NoneType, bool, int, float, str)


class _WithDefaults(dict[str, Any]):
    """A job's arguments, which also tell which of them are the function's own defaults."""

    defaulted: Collection[str] = ()


class Signature:
    """A handler's parameters and result, with the codecs for them.

    Types are read at first use: they may be defined further down the module, and pydantic is slow to load.
    """

    _result_subject = "The result"

    def __init__(self, fn: Callable[..., Any], task: str) -> None:
        self._fn = fn
        self._task = task
        self._namespace = Namespace(fn)
        self.is_wrapped = is_wrapped(fn)
        whole = signature_of(fn)
        self.providers = providers_in(whole.parameters)
        self.defaults: dict[str, Any] = {}
        self._fields: dict[str, FieldDefault] = {}
        for each in whole.parameters.values():
            self._read_default(each)
        for provider in all_providers(self.providers):
            check_provider_defaults(provider)
        parameters = self._job_parameters(
            [each for each in whole.parameters.values() if each.name not in self.providers]
        )
        self._signature = whole.replace(parameters=parameters)
        self.names = list(self._signature.parameters)
        self.defaults = {name: each for name, each in self.defaults.items() if name in self.names}
        self._optional = self.defaults.keys() | self._fields.keys()
        self.required = [
            each.name
            for each in parameters
            if each.name not in self._optional and each.kind in _BY_POSITION + _BY_KEYWORD
        ]
        self._object_defaults = [name for name, each in self.defaults.items() if type(each) not in _SCALARS]
        self._positional = [each.name for each in parameters if each.kind in _BY_POSITION]
        self.is_simple = all(each.kind in _BY_KEYWORD for each in parameters)  # every argument can go by keyword
        self._binds_quickly = self.is_simple and not self._object_defaults
        self._all = frozenset(self.names)
        self.assumed: dict[str, Any] = {}  # types for parameters that have no annotation

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by parameter name. `*args` is a tuple under its own name, and `**kwargs` a dict."""
        if self._binds_quickly:
            if not kwargs and len(args) == len(self._positional) == len(self.names):
                return dict(zip(self._positional, args))  # noqa: B905 - `strict` doubles the cost
            values = dict(zip(self._positional, args), **kwargs) if args else kwargs  # noqa: B905
            if len(values) == len(args) + len(kwargs):
                if values.keys() != self._all:
                    self.check_names(values)
                return values
        if self.is_simple and len(args) <= len(self._positional) and kwargs.keys().isdisjoint(self.names[: len(args)]):
            values = dict(zip(self._positional, args, strict=False), **kwargs)
        else:
            self._refuse_provided(kwargs)
            try:
                values = dict(self._signature.bind_partial(*args, **kwargs).arguments)
            except TypeError as error:
                raise InvalidArguments(f"{self._task}({', '.join(self.names)}): {error}.") from None
        self.check_names(values)
        for name in self._object_defaults:
            if name in values and values[name] is self.defaults[name] and name not in self.plain_defaults:
                del values[name]  # passing a sentinel on means the same as leaving it out
        return values

    def check_names(self, given: Collection[str]) -> None:
        """Refuses a call that names a parameter which takes no argument, or leaves out one that is required."""
        try:
            check_parameters(self._task, given, self.names, self.required)
        except InvalidArguments as error:
            self._refuse_provided(given)
            if self.is_wrapped and self._all.issuperset(given):
                raise InvalidArguments(f"{error} {_IF_INJECTED}") from None
            raise

    def arrange(self, values: Mapping[str, Any], positional: int) -> tuple[list[Any], dict[str, Any]]:
        """The args and kwargs for what `decode` gave, with the first `positional` by position where Python allows.

        The function's own defaults are left out, but for one that holds the place of a later positional argument.
        """
        left_out = values.defaulted if isinstance(values, _WithDefaults) else ()
        kwargs = {name: value for name, value in values.items() if name not in left_out}
        rest: Sequence[Any] = ()
        extra: Mapping[str, Any] = {}
        least = 0
        for index, (name, parameter) in enumerate(self._signature.parameters.items()):
            if parameter.kind is Parameter.POSITIONAL_ONLY and name in kwargs:
                least = index + 1
            elif parameter.kind is Parameter.VAR_POSITIONAL and (rest := kwargs.pop(name, ())):
                least = index
            elif parameter.kind is Parameter.VAR_KEYWORD:
                extra = kwargs.pop(name, {})
        args = []
        for index, name in enumerate(self._positional):
            if index >= least and (index >= positional or name not in kwargs):
                break
            args.append(kwargs.pop(name) if name in kwargs else self.defaults[name])
        return [*args, *rest], {**kwargs, **extra}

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
            if "." in path and not is_meta(path) and (final or self.is_resolved()):
                self._check_fields(path)

    def check_cost(self, path: str, *, final: bool) -> None:
        """Refuses a `cost` that names no integer. Unless `final`, types that are not defined yet pass."""
        check_roots(self._task, [path], self.names, "cost")
        self.check_paths([path], final=final)
        if final and not self.arguments.may_be_integer(f"arguments.{path}"):
            raise InvalidOption(f"cost names {path!r}, which {self._task}() does not declare as an int.")

    def decode(self, text: str) -> dict[str, Any]:
        """Validates stored arguments and adds the defaults, which are not stored, so a job follows the running code."""
        try:
            values: dict[str, Any] = self.arguments.decode(text)
        except InvalidArguments:
            if (renamed := self._with_message_renamed(text)) is None:
                raise
            values = self.arguments.decode(renamed)
        if not self._optional or len(values) == len(self.names):
            return values
        given, values = values, {**self.defaults, **values}
        for name, field in self._fields.items():
            if name not in given:
                values[name] = field.make(values)
        ordered = {name: values[name] for name in self.names if name in values}
        if not self.is_wrapped:
            return ordered
        marked = _WithDefaults(ordered)
        marked.defaulted = self.defaults.keys() - given.keys() - self._fields.keys()
        return marked

    @cached_property
    def plain_defaults(self) -> Mapping[str, str]:
        """The defaults that have a JSON form, as JSON text."""
        plain = {}
        for name, default in self.defaults.items():
            if isinstance(default, Iterator):  # writing it would use it up
                continue
            with suppress(ValueError, KeyError):
                plain[name] = to_text(self.arguments.to_plain({name: default})[name])
        return plain

    def defaults_on(self, paths: Sequence[str]) -> dict[str, str]:
        """`plain_defaults`, and those of the fields on these paths, which a caller without the code may leave out."""
        from treadle.tasks.values.plain import codec_for

        defaults = dict(self.plain_defaults)
        for path in paths:
            if "." in path and (root := path.partition(".")[0]) in self.names:
                with suppress(InvalidOption):  # a queue's path need not fit this task
                    defaults |= codec_for(self._type_of(root), "").defaults_on(path)
        return defaults

    def types_at(self, paths: Sequence[str]) -> dict[str, str]:
        """The basic type, such as "int", at each of these paths that has exactly one."""
        found = {}
        for path in paths:
            with suppress(InvalidOption):  # a queue's path need not fit this task
                if not is_meta(path) and (kind := self.arguments.type_at(f"arguments.{path}")):
                    found[path] = kind
        return found

    @property
    def factory_defaults(self) -> list[str]:
        """The parameters whose default a factory makes when the job runs."""
        return [name for name in self.names if name in self._fields and name not in self.defaults]

    @cached_property
    def types(self) -> dict[str, Any]:
        """The type of each parameter."""
        return {name: self._type_of(name) for name in self.names}

    @cached_property
    def arguments(self) -> "Codec":
        """The codec for all the arguments together."""
        with suppress(InvalidOption):
            return self._codec(self.types)
        # A parameter that has a default need not have a type that can be stored.
        types = {
            name: storable_part(hint) or only_the_default() if name in self._optional else hint
            for name, hint in self.types.items()
        }
        try:
            return self._codec(types)
        except InvalidOption as error:
            if not self.is_wrapped:
                raise
            raise InvalidOption(f"{error} {_IF_INJECTED}") from error

    @cached_property
    def result(self) -> "Codec":
        """The codec for the result."""
        from treadle.tasks.values.codec import Codec

        return Codec(self.returns, f"{self._result_subject} of {self._task}()")

    @property
    def returns(self) -> Any:
        """The type of one job's result."""
        return self._hints.get("return", Any)

    def _check_fields(self, path: str) -> None:
        from treadle.tasks.values.plain import codec_for

        hint = self._type_of(path.partition(".")[0])
        try:
            codec = codec_for(hint, "")
        except InvalidOption:
            return  # `arguments` reports a type that cannot be stored
        codec.check_path(path)

    def _with_message_renamed(self, text: str) -> str | None:
        """A subscriber's stored arguments under its parameter's present name, which `publish` never asked for."""
        if not self.assumed or not self.required:
            return None
        stored = parsed(text, lambda values: list(values.keys())) or []
        if len(stored) != 1 or stored[0] in self._all:
            return None
        return text.replace(to_text(stored[0]), to_text(self.names[0]), 1)

    def _codec(self, types: Mapping[str, Any]) -> "Codec":
        from pydantic import with_config
        from typing_extensions import TypedDict

        from treadle.tasks.values.codec import Codec

        fields = {name: hint if name in self.required else NotRequired[hint] for name, hint in types.items()}
        shape = with_config(extra="forbid")(TypedDict("Arguments", fields))  # type: ignore[operator]
        # A subscriber whose type is not its topic's has chosen which of the message's fields it reads.
        reads_part = any(self._hints.get(name, hint) != hint for name, hint in self.assumed.items())
        return Codec(shape, f"The arguments of {self._task}()", named=True, reads_part=reads_part)

    def _job_parameters(self, parameters: list[Parameter]) -> list[Parameter]:
        """Those of the parameters that a job gives arguments for."""
        return parameters

    def _read_default(self, parameter: Parameter) -> None:
        metadata = self._namespace.metadata(parameter.annotation)
        name, default = parameter.name, written_default(parameter, metadata)
        check_default(self._task, parameter, metadata, is_wrapped=self.is_wrapped)
        if name in self.providers:
            if parameter.kind is not Parameter.KEYWORD_ONLY:
                raise InvalidOption(
                    f"{self._task}(): {name!r} has Depends(…), so it must be keyword-only. Put `*,` before it."
                )
            return
        if field := field_default(parameter, metadata):
            self._fields[name], default = field, field.constant
        if default is not Parameter.empty and not is_field(default):
            self.defaults[name] = default

    def _refuse_provided(self, given: Collection[str]) -> None:
        for name, provider in self.providers.items():
            if name in given:
                raise InvalidArguments(
                    f"{self._task}() gets {name!r} from {provider!r} when it runs, so a job cannot be given one. "
                    "In a test, replace the provider with Sandbox.stub()."
                ) from None

    def _type_of(self, name: str) -> Any:
        parameter = self._signature.parameters[name]
        hint, kind = self._hints.get(name, self.assumed.get(name, Any)), parameter.kind
        hint = with_constraints(hint, parameter.default)
        if self.defaults.get(name, ...) is None and not any(each in (Any, NoneType) for each in choices(hint)):
            hint = Union[hint, None]  # noqa: UP007 - not every annotation supports `|`
        if kind is Parameter.VAR_POSITIONAL:
            return tuple[hint, ...]  # type: ignore[valid-type]
        return dict[str, hint] if kind is Parameter.VAR_KEYWORD else hint  # type: ignore[valid-type]

    @cached_property
    def _hints(self) -> dict[str, Any]:
        signature = signature_of(self._fn)  # read again, since from Python 3.14 that evaluates the annotations
        written = {name: signature.parameters[name].annotation for name in self.names}
        try:
            return self._namespace.resolve({**written, "return": signature.return_annotation})
        except NameError as error:
            raise InvalidOption(
                f"The annotations of {self._task}() cannot be read: {error}. Import it outside `if TYPE_CHECKING`."
            ) from error


class BatchSignature(Signature):
    """The signature of one job of a batch handler: an item of the list that it takes, and of the one it returns."""

    _result_subject = "An item in the result"

    def __init__(self, fn: Callable[..., Any], task: str) -> None:
        super().__init__(fn, task)
        if len(self.names) != 1 or self.required != self._positional:
            raise InvalidOption(
                f"{task}() must take one parameter, the list of items. Any other needs a plain default or a Depends(…)."
            )

    @property
    def returns(self) -> Any:
        return without_exceptions(item_type(super().returns))

    def _job_parameters(self, parameters: list[Parameter]) -> list[Parameter]:
        """Leaves the later parameters to their defaults, which a decorator may replace."""
        later = [each for each in parameters[1:] if each.name not in self.defaults or each.name in self._fields]
        return parameters[:1] + later

    def _type_of(self, name: str) -> Any:
        return item_type(super()._type_of(name))
