"""Validates a value against its type, and writes it as JSON only if it would be read back unchanged."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import islice
from types import AsyncGeneratorType, CoroutineType
from typing import Any, Self

from pydantic import ConfigDict, PydanticUserError, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, ValidationError, from_json, to_json

from treadle.jobs.unstored import ResultNotStored, refuse_unstored, unstored_text
from treadle.limits.equal_values import KeyTypes
from treadle.model.constants import LARGEST_PAYLOAD, MAX_DEPTH
from treadle.model.errors import InvalidArguments, InvalidOption, PayloadTooLarge
from treadle.tasks.values import remedies
from treadle.tasks.values.field_order import FieldOrder
from treadle.tasks.values.lost_fields import VALIDATED, lost_fields, refusing_unknown_keys, unknown_keys
from treadle.tasks.values.outline import outline
from treadle.tasks.values.paths import check_fields, encode_at, field_defaults, key_types, may_be_integer, type_at
from treadle.tasks.values.schema import CONFIG, WITH_FIELDS, for_the_wire, is_exact, kinds_in
from treadle.tasks.values.shape import TooDeep, attributes, difference, innermost, least_size

# Shorter text cannot hold an integer that is too long for the parser.
_SURELY_READABLE = 4000
_COMMON = frozenset({str, int, float, bool, list, dict})  # spared the slow test for an iterator
_DEFINE_IT = "Define that name first, and not under `if TYPE_CHECKING`."
_ADVICE = {  # by pydantic's code for what is wrong with an annotation; its other errors have advice of their own
    "undefined-annotation": _DEFINE_IT,
    "class-not-fully-defined": _DEFINE_IT,
    "schema-for-unknown-type": "Annotate it with the standard type that it extends, such as str or datetime. "
    "If it has none, use its id, or a model or a dataclass of its plain values.",
}


class Codec:
    """Turns values of one type into JSON text and back. With `named`, the type is a TypedDict of parameters.

    With `reads_part`, the type is meant to have only some of the fields that were stored. Without `can_annotate`,
    the user has nowhere to put an annotation, so no error advises one.
    Errors name places and types, and never values, since they reach logs.
    """

    def __init__(
        self, annotation: Any, subject: str, *, named: bool = False, reads_part: bool = False, can_annotate: bool = True
    ) -> None:
        self._survives: remedies.Survives = _survives if can_annotate else lambda annotation, value: False
        self._subject = subject
        self._named = named
        try:
            # The list carries the config down to types that have none of their own.
            outer: Any = TypeAdapter(list[annotation], config=ConfigDict(defer_build=False)).core_schema
            if outer["type"] == "definitions":
                schema = for_the_wire({**outer, "schema": outer["schema"]["items_schema"]})
            else:
                schema = for_the_wire(outer["items_schema"])
        except (PydanticUserError, NameError) as error:
            reason = str(error).partition(". Set `")[0].splitlines()[0]
            advice = _ADVICE.get(getattr(error, "code", None) or "undefined-annotation", "")
            raise InvalidOption(f"{subject} cannot travel as JSON. {reason.rstrip('.')}. {advice}".rstrip()) from error
        # A model's own validator and serializer would bring back its own config. pydantic has no public switch
        # for this, so pyproject.toml bounds its version and a test pins the effect.
        self._validator = SchemaValidator(schema, CONFIG, _use_prebuilt=False)
        self._serializer = SchemaSerializer(schema, CONFIG, _use_prebuilt=False)
        parts = [each["schema"] for each in schema.get("fields", {}).values()] if named else [schema]
        self._exact = schema["type"] != "definitions" and all(map(is_exact, parts))
        self._flat = self._exact and all(part.get("schema", part)["type"] != "list" for part in parts)
        self._schema = schema
        kinds = kinds_in(schema)
        self._has_fields = not reads_part and sum(kind in WITH_FIELDS for kind in kinds) > named
        self._has_any = "any" in kinds
        self._none_is_null = schema["type"] == "any" or (schema["type"] == "none" and self._exact)
        self._order = FieldOrder(schema) if "named-tuple" in kinds else None

    def with_subject(self, subject: str) -> Self:
        """A codec for the same type, whose errors name another subject. It costs far less than a new one."""
        other = copy(self)
        other._subject = subject
        return other

    def encode(self, value: Any, limit: int) -> str:
        """Validates a value and writes it in at most `limit` bytes. Raises InvalidArguments."""
        if not self._flat:
            value = self._bounded(value, limit)
        try:
            valid = self._validator.validate_python(value)
        except ValidationError as error:
            raise self._invalid(error) from None
        try:
            data = self._serializer.to_json(valid, round_trip=True, warnings=False)
        except ValueError as error:
            raise self._unwritable(valid, error) from None
        if len(data) > limit:
            raise self._too_large(limit)
        text = data.decode()
        if self._order and "[" in text:
            text += self._order.stamp
        if (not self._exact or len(data) > _SURELY_READABLE) and self._check_round_trip(valid, data):
            return VALIDATED + text
        return text

    def encode_result(self, value: Any, limit: int) -> str:
        """Encodes what a handler or a step returned.

        Its work is done, so where the type allows any value, one that cannot be stored gives text that says why.
        A value that its annotation rules out raises InvalidArguments.
        """
        if value is None and self._none_is_null and (self._has_any or limit >= len("null")):
            return "null"
        if not self._has_any:
            return self.encode(value, limit)
        if type(value) in (CoroutineType, AsyncGeneratorType):  # its work is not done
            raise InvalidArguments(f"{self._subject} is async code that has not run. Await it, and return its value.")
        if type(value) not in _COMMON and isinstance(value, Iterator):
            if self._schema["type"] == "any" and not remedies.is_lazy_list(value):  # a file or a cursor, say
                return unstored_text(str(self._no_json_form([], value)))
            value = _listed(value, limit)  # this runs the user's code, whose errors are the handler's
        try:
            return self.encode(value, limit)
        except (InvalidArguments, ResultNotStored) as error:
            if isinstance(error.__context__, ValidationError) and not self._is_valid(value):
                raise
            return unstored_text(str(error))
        except Exception as error:  # from the value's own methods
            return unstored_text(f"{self._subject} raised {type(error).__name__} when it was read. {remedies.REPLACE}")

    def decode(self, text: str) -> Any:
        """Reads and validates a value. Raises InvalidArguments, also if a validated field would be dropped or moved."""
        if self._order and (moved := self._order.moved_field(text)):
            raise InvalidArguments(
                f"{self._subject}: {moved} A NamedTuple is stored by position, so keep its order while stored values "
                "have it, and add a field at its end."
            )
        if self._has_fields and VALIDATED in text:
            return self._decode_whole(text)
        try:
            return self._validator.validate_json(text)
        except ValidationError as error:
            raise self._invalid(error) from None

    @cached_property
    def _whole_validator(self) -> SchemaValidator:
        """The validator that drops no field."""
        return SchemaValidator(refusing_unknown_keys(self._schema), CONFIG, _use_prebuilt=False)

    def _decode_whole(self, text: str) -> Any:
        try:
            return self._whole_validator.validate_json(text)
        except ValidationError as error:
            lost = lost_fields(text, error)
        try:
            value = self._validator.validate_json(text)
        except ValidationError as error:
            if not lost or len(unknown_keys(error)) < error.error_count():
                raise self._invalid(error) from None
        if lost:
            raise InvalidArguments(
                " ".join(f"{self._place(*path)} was stored, and this code has no such field." for path in lost[:5])
                + " Keep the field while stored values have it, or rename or remove its key in a pydantic "
                "model_validator(mode='before')."
            )
        return value

    def _is_valid(self, value: Any) -> bool:
        try:
            self._validator.validate_python(value)
        except ValidationError:
            return False
        return True

    def _bounded(self, value: Any, limit: int) -> Any:
        """Refuses what is too large before pydantic expands it, and ends an endless iterator."""
        if self._named:
            value = {name: _listed(part, limit) for name, part in value.items()}
            parts = value.items()
        else:
            value = _listed(value, limit)
            parts = [("", value)]
        size = 0
        for name, part in parts:
            try:
                size += least_size(part)
            except TooDeep:
                raise PayloadTooLarge(
                    f"{self._place(name)} is nested more than {MAX_DEPTH} levels deep, or contains itself."
                ) from None
        if size > limit:
            raise self._too_large(limit)
        return value

    def _check_round_trip(self, valid: Any, data: bytes) -> bool:
        """Raises unless the value arrives unchanged. Returns whether it has fields, and each key in `data` is one."""
        if self._has_fields:
            try:
                if not difference(valid, self._whole_validator.validate_json(data)):
                    return True
            except ValidationError:
                pass  # a serializer may write keys that its own model ignores
        try:
            arrived = self._validator.validate_json(data)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            advice = remedies.for_invalid_on_arrival(problem["type"])
            raise InvalidArguments(
                f"{self._place(*problem['loc'])} would not be valid on arrival: {problem['msg']}. {advice}"
            ) from None
        if found := difference(valid, arrived):
            remedy = remedies.for_change(found, self._survives, is_nested=len(found.path) > self._named)
            raise InvalidArguments(f"{self._place(*found.path)} would arrive changed. {remedy}")
        return False

    @cached_property
    def outline(self) -> dict[str, Any]:
        """What a process without the type's code can check of a value."""
        return outline(self._schema, {})

    def check_path(self, path: str) -> None:
        """Refuses a `per` path that no value can have. The path's first step stands for the value itself."""
        check_fields(path, self._schema)

    def may_be_integer(self, path: str) -> bool:
        """Whether some value has an integer at a path, whose first step stands for the value itself."""
        return may_be_integer(path, self._schema)

    def type_at(self, path: str) -> str | None:
        """The one basic type at a path, if there is one."""
        return type_at(path, self._schema)

    def encode_at(self, path: str, value: Any) -> str:
        """Validates and writes a value as if it were at this path. Raises ValueError."""
        return encode_at(path, self._schema, value)

    def key_types(self) -> KeyTypes:
        """Where the values have a datetime or a Decimal."""
        return key_types(self._schema)

    def defaults_on(self, path: str) -> dict[str, str]:
        """The JSON of the default of each field on a `per` path, by the field's own path."""
        return field_defaults(path, self._schema)

    def carries(self, value: Any) -> bool:
        """Whether the value would arrive unchanged, with no conversion on the way in. Raises ValueError if invalid."""
        data = self._serializer.to_json(value, round_trip=True, warnings=False)
        return not difference(value, self._validator.validate_json(data))

    def _place(self, *path: object) -> str:
        dotted = ".".join(map(str, path))[:200]
        return f"{self._subject}: {dotted!r}" if dotted else self._subject

    def _invalid(self, error: ValidationError) -> InvalidArguments:
        for each in error.errors():
            refuse_unstored(each["input"])
        problems = [
            f"{self._place(*each['loc'])} is invalid. {each['msg']}"
            + ("." if each["type"] in ("missing", "json_invalid") else f" (got {type(each['input']).__name__}).")
            for each in error.errors(include_url=False, include_context=False)[:5]
        ]
        return InvalidArguments(" ".join(problems))

    def _unwritable(self, valid: Any, error: ValueError) -> InvalidArguments:
        names = [name for name in valid if not self._writes({name: valid[name]})][:1] if self._named else []
        value = valid[names[0]] if names else valid
        if not _has_no_json(value):
            return InvalidArguments(f"{self._place(*names)} has no JSON form. {error}. Mend its serializer.")
        path, culprit = innermost(value, _has_no_json)
        return self._no_json_form([*names, *path], culprit)

    def _no_json_form(self, path: list[object], value: object) -> InvalidArguments:
        remedy = remedies.for_unwritable(value, self._survives, is_nested=len(path) > self._named)
        return InvalidArguments(f"{self._place(*path)} has no JSON form. {remedy}")

    def _writes(self, value: Any) -> bool:
        try:
            self._serializer.to_json(value, round_trip=True, warnings=False)
        except ValueError:
            return False
        return True

    def _too_large(self, limit: int) -> PayloadTooLarge:
        return PayloadTooLarge(
            f"{self._subject} would take more than max_payload, which is {limit} bytes. "
            "Store the data elsewhere and pass a reference"
            + (f", or raise App(max_payload=…), up to {LARGEST_PAYLOAD}." if limit < LARGEST_PAYLOAD else ".")
        )

    def to_plain(self, value: Any) -> Any:
        """The value as JSON values, with no validation. Raises ValueError if it has no such form."""
        return from_json(self._serializer.to_json(value, round_trip=True, warnings=False))


def _listed(value: Any, limit: int) -> Any:
    # Each item takes two bytes or more, so this many are already too large.
    return list(islice(value, limit // 2 + 1)) if isinstance(value, Iterator) else value


def _has_no_json(value: object) -> bool:
    try:
        to_json(value, bytes_mode="base64")
    except ValueError:
        return True
    return False


def _survives(annotation: Any, value: Any) -> bool:
    """Whether annotating the value so is a remedy. A model's fields have annotations, and so remedies, of their own."""
    try:
        codec = Codec(annotation, "")
        return attributes(value) is not None or codec.carries(value)
    except (ValueError, TypeError):
        return False
