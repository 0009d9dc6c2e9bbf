"""Finds the fields of a stored value that today's types would drop.

A model ignores unknown keys, which suits JSON from outside. But in a value that a codec wrote from such a model, an
unknown key is a field that has since been renamed or removed. So the codec puts VALIDATED before what it writes, and
reads text that has it by a schema that refuses unknown keys.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from pydantic_core import ErrorDetails, ValidationError, core_schema

from treadle.tasks.values.schema import WITH_FIELDS, rewritten

# White space, which every reader of JSON skips and no JSON string can hold. It stays with its value when that is copied
# into a dependant's arguments, a schedule or an export.
VALIDATED = "\t\r\t"

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_MAY_HAVE_FIELDS = {*WITH_FIELDS, "model", "dataclass", "definition-ref"}

Validate = Callable[..., Any]


def refusing_unknown_keys(schema: Any) -> Any:
    """A copy of the schema in which all that ignored unknown keys refuses them."""
    return rewritten(schema, _refusing)


def lost_fields(text: str, error: ValidationError) -> list[tuple[int | str, ...]]:
    """The paths of the unknown keys that lie in validated parts of the text. `error` is from the refusing schema."""
    unknown = unknown_keys(error)
    if not text.startswith(VALIDATED):
        validated = _validated_items(text)
        unknown = [each for each in unknown if (each["loc"][-1], repr(each["input"])) in validated]
    # Each member of a union reports its own problems. The object with the fewest is most likely the one that was meant.
    by_object: defaultdict[tuple[int | str, ...], list[ErrorDetails]] = defaultdict(list)
    for each in error.errors():
        by_object[each["loc"][:-1]].append(each)
    nearest = min((each["loc"][:-1] for each in unknown), key=lambda path: len(by_object[path]), default=None)
    return [each["loc"] for each in unknown if each["loc"][:-1] == nearest]


def _validated_items(text: str) -> set[tuple[str, str]]:
    """The keys and values of all objects in the validated parts of arguments that were put together from several."""
    items: set[tuple[str, str]] = set()

    def note(found: dict[str, Any]) -> dict[str, Any]:
        items.update((key, repr(value)) for key, value in found.items())
        return found

    decoder = json.JSONDecoder(object_hook=note)
    for start in re.finditer(VALIDATED + r'(?=[{\["])', text):
        decoder.raw_decode(text, start.end())
    return items


def _refusing(node: dict[str, Any]) -> Any:
    kind = node["type"]
    if kind in ("model", "dataclass", "typed-dict") and node["config"].get("extra_fields_behavior") != "allow":
        node["config"] = {**node["config"], "extra_fields_behavior": "forbid"}
    if kind in WITH_FIELDS and node.get("extra_behavior") == "ignore":
        node["extra_behavior"] = "forbid"
    if kind == "dataclass-args" and (
        derived := {each["name"] for each in node["fields"] if not each.get("init", True)}
    ):
        # A field with init=False is written, and is not read.
        return core_schema.no_info_before_validator_function(lambda data: _without(data, derived), node)
    if kind == "model" and node.get("custom_init"):
        return _through_init(node)
    if kind in ("function-before", "function-wrap") and _has_fields(node):
        return _through_validator(node)
    return node


def _has_fields(node: dict[str, Any]) -> bool:
    return node["type"] in _MAY_HAVE_FIELDS or ("schema" in node and _has_fields(node["schema"]))


def _without(data: Any, keys: set[Any]) -> Any:
    return {key: value for key, value in data.items() if key not in keys} if isinstance(data, dict) else data


class _WatchedDict(dict[str, Any]):
    """A stored object that notes which keys a validator reads."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def _through_validator(node: dict[str, Any]) -> dict[str, Any]:
    """Lets a user's validator copy an old key to a new one, and leave the old key where it was."""
    users = node["function"]["function"]

    def validate(data: Any, inner: Validate, *info: Any) -> Any:
        stored = set(data) if isinstance(data, dict) else None
        given = data if stored is None else _WatchedDict(data)

        def validate_changed(changed: Any, *location: Any) -> Any:
            try:
                return inner(changed, *location)
            except ValidationError as error:
                if stored is None or not isinstance(changed, dict):
                    raise
                unknown = {each["loc"][0] for each in unknown_keys(error) if len(each["loc"]) == 1}
                added, removed = changed.keys() - stored, stored - changed.keys()
                # A validator that works on its own copy reads unseen, so each key that it adds may stand for one.
                if not (added and unknown and (unknown <= given.read or len(unknown) <= len(added) - len(removed))):
                    raise
                return inner(_without(changed, unknown), *location)

        if node["type"] == "function-wrap":
            return users(given, validate_changed, *info)
        changed = users(given, *info)
        return validate_changed(dict(changed) if type(changed) is _WatchedDict else changed)

    return {**node, "type": "function-wrap", "function": {**node["function"], "function": validate}}


def _through_init(node: dict[str, Any]) -> Any:
    """A model with its own `__init__` validates by its class's schema, so its keys are checked in a second pass."""
    model, reference = node["cls"], node.pop("ref", None)
    bare = {key: part for key, part in node.items() if key not in ("custom_init", "post_init")}

    def validate(data: Any, inner: Validate) -> Any:
        if not isinstance(data, dict):
            return inner(data)
        made = model(**deepcopy(data))
        try:
            inner(data)
        except ValidationError as error:
            unknown = unknown_keys(error)
            if len(unknown) > len(made.model_fields_set - data.keys()):  # `__init__` may have renamed that many
                raise
        return made

    return core_schema.no_info_wrap_validator_function(validate, bare, ref=reference)


def unknown_keys(error: ValidationError) -> list[ErrorDetails]:
    """Those of the problems that are unknown keys."""
    return [each for each in error.errors() if each["type"] in _UNKNOWN_KEY]
