"""Follows a `per` path through the JSON that a type is stored as."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

from treadle.model.errors import InvalidOption, suggest
from treadle.tasks.values.schema import CONFIG, WITH_FIELDS

Node = Mapping[str, Any]  # of a pydantic schema

_WRAPPERS = {
    "model",
    "dataclass",
    "nullable",
    "default",
    "function-before",
    "function-after",
    "function-wrap",
    "definitions",
}
_NO_OBJECT = {
    *("none", "bool", "int", "float", "decimal", "complex", "str", "bytes", "uuid", "url", "multi-host-url"),
    *("date", "time", "datetime", "timedelta", "list", "tuple", "set", "frozenset", "call", "named-tuple"),
    *("enum", "literal"),
}
_WHAT_IS_STORED = (
    " A path follows the stored JSON, which has no property, computed or excluded field, no name for an item of a "
    "list or a tuple, and no `root` of a RootModel."
)


def check_fields(path: str, schema: Node) -> None:
    """Refuses a dotted path that no value of a type can have. `schema` is that of the path's first step."""
    list(_steps(path, schema))


def field_defaults(path: str, schema: Node) -> dict[str, str]:
    """The JSON of the default of each field on a path, by the field's own path. All a union's members must share it."""
    found, place = {}, path.partition(".")[0]
    for step, shapes in _steps(path, schema):
        place = f"{place}.{step}"
        texts = {_default_text(shape, step, schema) for shape in shapes if shape["type"] not in _NO_OBJECT}
        if len(texts) == 1 and (text := texts.pop()):
            found[place] = text
    return found


def _default_text(shape: Node, name: str, schema: Node) -> str | None:
    """A field's fixed default. None also if it has an alias, under which a caller may have given a value."""
    field = _stored_fields(shape).get(name)
    if not field or "default" not in field["schema"] or field.get("validation_alias", name) != name:
        return None
    whole = core_schema.definitions_schema(field["schema"], schema.get("definitions", []))
    try:
        serializer = SchemaSerializer(whole, CONFIG, _use_prebuilt=False)
        return serializer.to_json(field["schema"]["default"], round_trip=True, warnings=False).decode()
    except ValueError:
        return None


def _steps(path: str, schema: Node) -> Iterator[tuple[str, list[Node]]]:
    """Each step after the first, with the nodes that it is looked up in. Raises InvalidOption if none can have it."""
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    nodes = [schema]
    for step in path.split(".")[1:]:
        shapes = [shape for node in nodes for shape in _shapes(node, definitions)]
        yield step, shapes
        nodes, known = [], list[str]()
        for shape in shapes:
            fields = _stored_fields(shape)
            known += fields
            if step in fields:
                if (key := fields[step]["serialization_alias"]) != step:
                    raise InvalidOption(
                        f"per names {path!r}, but the field {step!r} is stored as {key!r}, since an alias in its type "
                        "is another field's name. Rename that alias, or pass the value as a parameter of its own."
                    )
                nodes.append(fields[step]["schema"])
            elif shape["type"] not in _NO_OBJECT and (shape["type"] not in WITH_FIELDS or _allows_extra(shape)):
                nodes.append(shape.get("values_schema", {"type": "any"}))
        if not nodes:
            advice = suggest(step, known) or _WHAT_IS_STORED
            raise InvalidOption(f"per names {path!r}, but there is no field {step!r} there.{advice}")


def _shapes(node: Node, definitions: Mapping[str, Node], config: Node | None = None) -> Iterator[Node]:
    """The nodes that may write a value: a union's members, with nothing around them."""
    kind = node["type"]
    if kind == "json-or-python" and node["python_schema"]["type"] == "datetime":
        yield node["python_schema"]
    elif "serialization" in node and kind not in ("set", "frozenset"):
        yield {"type": "any"}  # a serializer may write anything
    elif kind == "definition-ref":
        yield from _shapes(definitions[node["schema_ref"]], definitions)
    elif kind in _WRAPPERS:
        yield from _shapes(node["schema"], definitions, node.get("config", config))
    elif kind in ("union", "tagged-union"):
        choices = node["choices"]
        for choice in choices.values() if isinstance(choices, dict) else choices:
            yield from _shapes(choice[0] if isinstance(choice, tuple) else choice, definitions)
    else:
        yield {"config": config or {}, **node}


def _stored_fields(shape: Node) -> dict[str, Node]:
    fields = shape["fields"] if shape["type"] in WITH_FIELDS else {}
    named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
    return {name: each for name, each in named.items() if not each.get("serialization_exclude")}


def _allows_extra(shape: Node) -> bool:
    return "allow" in (shape.get("extra_behavior"), shape["config"].get("extra_fields_behavior"))
