"""An outline of a type: JSON by which a process that lacks the type's code can refuse a value that cannot fit.

It is a pydantic schema with only the parts that run no code of the user's. So it never refuses what the type takes.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import SchemaValidator, ValidationError

from treadle.model.errors import InvalidArguments

_ANY = {"type": "any"}
_SCALARS = {"bool", "int", "float", "str", "none", "uuid", "date", "time"}
_WRAPPERS = {"default", "function-after", "model", "dataclass"}
_DEPTH = 6


def outline(node: Mapping[str, Any], named: Mapping[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
    """The outline of a schema. `named` has the schemas that it may refer to."""
    kind = node["type"]
    if not depth or node.get("custom_init") or node.get("on_error", "raise") != "raise":
        return _ANY
    if kind == "definitions":
        return outline(node["schema"], {each["ref"]: each for each in node["definitions"]}, depth)
    if kind == "definition-ref":
        return outline(named.get(node["schema_ref"], _ANY), named, depth - 1)
    if kind in _WRAPPERS:
        # Such a model takes a number for a string.
        return _ANY if node.get("config", {}).get("coerce_numbers_to_str") else outline(node["schema"], named, depth)
    if kind in _SCALARS and not node.get("coerce_numbers_to_str"):
        return {"type": kind}
    if kind == "literal" and all(type(each) is str for each in node["expected"]):
        return {"type": kind, "expected": list(node["expected"])}
    if kind == "nullable":
        return {"type": kind, "schema": outline(node["schema"], named, depth)}
    if kind in ("list", "set", "frozenset"):
        return {"type": "list", "items_schema": outline(node.get("items_schema", _ANY), named, depth - 1)}
    if kind == "dict":
        return {"type": kind}
    if kind in ("model-fields", "dataclass-args", "typed-dict"):
        return _with_fields(node, named, depth)
    return _ANY


def _with_fields(node: Mapping[str, Any], named: Mapping[str, Any], depth: int) -> dict[str, Any]:
    found = node["fields"]
    fields = {
        name: {
            "type": "typed-dict-field",
            "schema": outline(field["schema"], named, depth - 1),
            "required": field.get("required", node.get("total", True)) and field["schema"]["type"] != "default",
        }
        for name, field in (found.items() if isinstance(found, dict) else ((each["name"], each) for each in found))
        if "validation_alias" not in field and field.get("init", True)
    }
    is_plain = not node.get("config", {}).get("coerce_numbers_to_str")
    return {"type": "typed-dict", "fields": fields if is_plain else {}}


def check_against(schema: Any, text: str, subject: str) -> None:
    """Raises InvalidArguments if the JSON cannot be of the type that has this outline."""
    try:
        SchemaValidator(schema).validate_json(text)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}.".removeprefix(": ") for each in error.errors()[:5]
        )
        raise InvalidArguments(f"{subject} does not fit. {' '.join(problems)}") from None
