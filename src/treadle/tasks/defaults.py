"""Defaults that are not plain values: pydantic's and dataclasses' fields, and the markers of other libraries."""

import dataclasses
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from treadle.model.errors import InvalidOption
from treadle.tasks.annotations import choices
from treadle.tasks.functions import is_wrapped
from treadle.tasks.providers import Provider, parameters_of, refuse_annotated

_PLAIN_DEFAULT = "Write a plain default, or pydantic's Field(…)."
# Only their own libraries give these a value. Classes go by name, so that no library is imported to look for them.
_MARKERS = {
    "fastapi.params.Depends": "Use treadle.Depends(…) as the default of a keyword-only parameter.",
    "typer.models.ParameterInfo": _PLAIN_DEFAULT,
    "attr._make._CountingAttr": _PLAIN_DEFAULT,
    "attr._make.Factory": _PLAIN_DEFAULT,
}
_INJECTOR_MARKER = "dependency_injector.wiring._Marker"


class FieldDefault(NamedTuple):
    """A default that a field describes. Python would pass the field itself, so Treadle passes the value."""

    make: Callable[[dict[str, Any]], Any]  # from the other arguments
    constant: Any  # Parameter.empty if a factory makes it


def check_default(task: str, parameter: Parameter, metadata: Sequence[Any], *, is_wrapped: bool) -> None:
    """Refuses a parameter whose default, or whose `Annotated`, would never become the value that it stands for."""
    place = f"{task}(): {parameter.name!r}"
    refuse_annotated(task, parameter.name, metadata)
    for marker in (parameter.default, *metadata):
        for name in _class_names(marker):
            # In an annotation, the others are only notes on a parameter that has its own default or none.
            if name in _MARKERS and (marker is parameter.default or name.startswith("fastapi")):
                library = name.partition(".")[0]
                raise InvalidOption(f"{place} has a default that only {library} can fill in. {_MARKERS[name]}")
    if not is_wrapped and _INJECTOR_MARKER in _class_names(written_default(parameter, metadata)):
        raise InvalidOption(f"{place} has a default that only @inject can fill in. Put @inject below the task's line.")


def check_provider_defaults(provider: Provider) -> None:
    """Refuses a provider with a default that would reach it as a marker or a field, and not as a value."""
    wrapped = is_wrapped(provider.fn)
    for name, parameter in parameters_of(provider.fn).items():
        check_default(provider.name, parameter, provider.metadata[name], is_wrapped=wrapped)
        if is_field(parameter.default) and not wrapped:
            raise InvalidOption(
                f"The provider {provider.name}() has a field as the default of {name!r}, which nothing would fill in. "
                "Write a plain default. A provider finds the job's arguments in current_job().args."
            )


def written_default(parameter: Parameter, metadata: Sequence[Any]) -> Any:
    """The parameter's default. To @inject, a `Provide[…]` in `Annotated` is one too."""
    if parameter.default is not Parameter.empty:
        return parameter.default
    return next((each for each in metadata if _INJECTOR_MARKER in _class_names(each)), Parameter.empty)


def is_field(value: object) -> bool:
    """Whether it is a field of pydantic, FastAPI or dataclasses."""
    return isinstance(value, dataclasses.Field) or _is_pydantic_field(value)


def field_default(parameter: Parameter, metadata: Sequence[Any]) -> FieldDefault | None:
    """The default that a field gives the parameter, if it has no plain default of its own."""
    if parameter.default is not Parameter.empty and not is_field(parameter.default):
        return None
    return next(filter(None, map(_default_of, (parameter.default, *reversed(metadata)))), None)


def with_constraints(hint: Any, default: Any) -> Any:
    """The type with its fields' constraints, and with none of their defaults, which pydantic would store."""
    hint, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    kept = [part for note in notes for part in (note.metadata if _has_pydantic_default(note) else [note])]
    if _is_pydantic_field(default):
        kept += default.metadata
    return Annotated[hint, *kept] if kept else hint


def storable_part(hint: Any) -> Any:
    """The type without its members that have no JSON form, such as a sentinel's class. None if no value is left."""
    if _is_storable(hint):
        return hint
    kept = [each for each in choices(hint) if _is_storable(each)]
    if not kept or kept == [type(None)]:
        return None
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return Annotated[Union[*kept], *notes] if notes else Union[*kept]


def only_the_default() -> Any:
    """The type of a parameter that can only be left to its default."""
    from pydantic import AfterValidator

    def refuse(value: object) -> None:
        if value is not None:
            raise ValueError("its type cannot travel as JSON, so leave it to its default, or pass an id instead")

    return Annotated[Any, AfterValidator(refuse)]


def _is_storable(hint: Any) -> bool:
    from pydantic import PydanticSchemaGenerationError

    from treadle.tasks.values.codec import Codec

    try:
        Codec(hint, "")
    except InvalidOption as error:  # a model that is not fully defined yet is another matter
        return not isinstance(error.__cause__, PydanticSchemaGenerationError)
    return True


def _default_of(field: Any) -> FieldDefault | None:
    if _has_pydantic_default(field):
        constant = Parameter.empty if field.default_factory else field.default
        return FieldDefault(
            lambda others: field.get_default(call_default_factory=True, validated_data=others), constant
        )
    if isinstance(field, dataclasses.Field):
        if (factory := field.default_factory) is not dataclasses.MISSING:
            return FieldDefault(lambda others: factory(), Parameter.empty)
        if field.default is not dataclasses.MISSING:
            return FieldDefault(lambda others: field.default, field.default)
    return None


def _has_pydantic_default(value: Any) -> bool:
    return _is_pydantic_field(value) and not value.is_required()


def _is_pydantic_field(value: object) -> bool:
    return "pydantic.fields.FieldInfo" in _class_names(value)


def _class_names(value: object) -> list[str]:
    return [f"{each.__module__}.{each.__name__}" for each in type(value).__mro__]
