"""Finds what keys are made from in the JSON that a type is stored as."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from treadle.limits.equal_values import EACH, IS_SET, KeyTypes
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
_NO_TEXT = {"none", "bool", "int", "float"}
_ANY: Node = {"type": "any"}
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


def may_be_integer(path: str, schema: Node) -> bool:
    """Whether some value of a type has an integer at a path."""
    definitions = _definitions(schema)
    kinds = {shape["type"] for node in _ends(path, schema) for shape in _shapes(node, definitions)}
    return bool(kinds - (_NO_OBJECT - {"int", "enum", "literal"}) - WITH_FIELDS - {"dict"})


def type_at(path: str, schema: Node) -> str | None:
    """The type of every value but None at a path, in pydantic's word for it. An enum has the type of its values."""
    kinds = set()
    for shape in (shape for node in _ends(path, schema) for shape in _shapes(node, _definitions(schema))):
        choices = [getattr(each, "value", each) for each in shape.get("members") or shape.get("expected") or ()]
        kinds |= {type(each).__name__ for each in choices} or {shape["type"]}
    kinds -= {"none", "NoneType"}
    return kinds.pop() if len(kinds) == 1 else None


def encode_at(path: str, schema: Node, value: Any) -> str:
    """The JSON that a value is stored as at a path, after any validators of that field. Raises ValueError."""
    options = core_schema.union_schema(list(_ends(path, schema)))
    whole = core_schema.definitions_schema(options, schema.get("definitions", []))
    valid = SchemaValidator(whole, CONFIG, _use_prebuilt=False).validate_python(value, strict=False)
    return SchemaSerializer(whole, CONFIG, _use_prebuilt=False).to_json(valid, round_trip=True, warnings=False).decode()


def key_types(schema: Node) -> KeyTypes:
    """Where a type has a datetime or a Decimal. A place that may hold other text too is left out."""
    definitions, entries = _definitions(schema), list[dict[str, str | int | None]]()
    numbers: dict[frozenset[int], int] = {}  # of the entries, by the nodes that they describe, so that recursion ends

    def kind_of(nodes: list[Node]) -> str | int | None:
        shapes = [shape for node in nodes for shape in _shapes(node, definitions) if shape["type"] not in _NO_TEXT]
        kinds: set[str] = {shape["type"] for shape in shapes}
        if kinds in ({"datetime"}, {"decimal"}):
            return kinds.pop()
        if "any" in kinds or not (parts := _parts(shapes)):
            return None
        if (key := frozenset(map(id, nodes))) not in numbers:
            numbers[key] = len(entries)
            entry: dict[str, str | int | None] = {}
            entries.append(entry)
            entry |= {step: kind_of(inner) for step, inner in parts.items()}
            if kinds <= {"set", "frozenset"}:
                entry[IS_SET] = entry[EACH]
        return numbers[key]

    kind_of([schema])
    useful: set[str | int | None] = {"datetime", "decimal"}
    while more := {at for at, entry in enumerate(entries) if not useful.isdisjoint(entry.values())} - useful:
        useful |= more
    kept = [at for at in range(len(entries)) if at in useful]
    names: dict[Any, str | int] = {"datetime": "datetime", "decimal": "decimal"}
    names |= {old: new for new, old in enumerate(kept)}
    return [{step: names[kind] for step, kind in entries[at].items() if kind in names} for at in kept]


def _parts(shapes: list[Node]) -> dict[str, list[Node]]:
    """The nodes that may write each field or item of these shapes."""
    parts: dict[str, list[Node]] = {}
    for shape in shapes:
        found = [(field["serialization_alias"], field["schema"]) for field in _stored_fields(shape).values()]
        if shape["type"] == "tuple":
            is_fixed = "variadic_item_index" not in shape
            found = [(str(at) if is_fixed else EACH, item) for at, item in enumerate(shape["items_schema"])]
        elif shape["type"] in ("list", "set", "frozenset", "dict"):
            found = [(EACH, shape.get("items_schema") or shape.get("values_schema") or _ANY)]
        for step, node in found:
            parts.setdefault(step, []).append(node)
    return {EACH: [node for nodes in parts.values() for node in nodes]} if EACH in parts else parts


def _definitions(schema: Node) -> dict[str, Node]:
    return {each["ref"]: each for each in schema.get("definitions", ())}


def _ends(path: str, schema: Node) -> list[Node]:
    """The nodes that may write the value at a path."""
    for step, shapes in list(_steps(path, schema))[-1:]:
        fields = [_stored_fields(shape).get(step) for shape in shapes if shape["type"] not in _NO_OBJECT]
        return [field["schema"] if field else _ANY for field in fields]
    return [schema]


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
    definitions = _definitions(schema)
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
