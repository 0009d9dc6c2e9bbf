"""Rewrites a pydantic schema so that JSON carries what pydantic's defaults would lose."""

from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from typing import Any, get_origin
from zoneinfo import ZoneInfo

from pydantic_core import CoreConfig, core_schema

from treadle.model.zones import zone_name

CONFIG = CoreConfig(
    ser_json_inf_nan="constants",
    ser_json_bytes="base64",
    val_json_bytes="base64",
    validate_by_name=True,
    validate_by_alias=True,
    serialize_by_alias=True,
)
_CONFIGURED = {"model", "dataclass", "typed-dict"}
WITH_FIELDS = {"model-fields", "dataclass-args", "typed-dict"}
_USER_DATA = {"default", "expected", "members", "metadata", "custom_error_context"}
_CONTAINERS = {"list", "set", "frozenset", "dict"}
_EXACT = {"int", "float", "str", "bool", "none", "nullable", "list"}


def for_the_wire(schema: Any) -> Any:
    """A copy of the schema for values that travel as JSON. Models share the original with the rest of the program."""
    return rewritten(schema, _for_the_wire)


def rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy of the schema, with each node replaced by what `rewrite` makes of a copy of it, from the leaves up."""
    if type(schema) in (list, tuple):
        return type(schema)(rewritten(part, rewrite) for part in schema)
    if type(schema) is not dict:
        return schema
    if not isinstance(schema.get("type"), str):  # fields by name, or choices by tag
        return {name: rewritten(part, rewrite) for name, part in schema.items()}
    return rewrite({key: part if key in _USER_DATA else rewritten(part, rewrite) for key, part in schema.items()})


def kinds_in(schema: Any) -> list[str]:
    """The type of each node that validates. A container whose items have no declared type adds an "any"."""
    if type(schema) in (list, tuple):
        return [kind for part in schema for kind in kinds_in(part)]
    if type(schema) is not dict:
        return []
    if not isinstance(kind := schema.get("type"), str):
        return kinds_in(list(schema.values()))
    parts = [part for key, part in schema.items() if key not in _USER_DATA and key != "serialization"]
    is_bare = kind in _CONTAINERS and not schema.keys() & {"items_schema", "values_schema"}
    return [kind, *["any"] * is_bare, *kinds_in(parts)]


def _for_the_wire(node: dict[str, Any]) -> Any:
    kind = node["type"]
    if kind in _CONFIGURED:
        node["config"] = {**node.get("config", {}), **CONFIG}
    if kind in WITH_FIELDS:
        fields = node["fields"]
        _choose_keys(fields if isinstance(fields, dict) else {each["name"]: each for each in fields})
    elif kind == "generator":
        node["type"] = "list"
    elif kind == "json-or-python" and _is_sequence(node["python_schema"]):
        return {**node["json_schema"], **_reference(node)}
    elif kind in ("set", "frozenset") and "serialization" not in node:
        reference = _reference(node)
        writer = core_schema.wrap_serializer_function_ser_schema(_write_sorted, schema=node, when_used="json")
        return {**node, "serialization": writer, **reference}
    elif kind == "datetime" and "serialization" not in node:
        reference = _reference(node)
        writer = core_schema.wrap_serializer_function_ser_schema(_write_zone, schema=node, when_used="json")
        return core_schema.json_or_python_schema(
            core_schema.no_info_before_validator_function(_read_zone, {**node, "strict": False}),
            node,
            serialization=writer,
            **reference,
        )
    return node


def is_exact(schema: Any) -> bool:
    """Whether every valid value is one that JSON carries as it is, so that a round trip would prove nothing."""
    inner = [schema[key] for key in ("schema", "items_schema") if key in schema]
    return (
        schema["type"] in _EXACT
        and "serialization" not in schema
        and (schema["type"] != "list" or bool(inner))
        and all(map(is_exact, inner))
    )


def _choose_keys(fields: dict[str, dict[str, Any]]) -> None:
    """Fields are written by name, unless one's alias is another's name: it would then read the other's value."""
    aliases = {name: _plain_aliases(field.get("validation_alias", name)) for name, field in fields.items()}
    clash = any(alias != name and alias in fields for name in fields for alias in aliases[name])
    for name, field in fields.items():
        field["serialization_alias"] = aliases[name][0] if clash and aliases[name] else name


def _plain_aliases(alias: str | list[Any]) -> list[str]:
    """An alias is a key, a path of keys, or a choice of paths."""
    paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    return [path[0] for path in paths if len(path) == 1]


def _reference(node: dict[str, Any]) -> dict[str, Any]:
    return {"ref": node.pop("ref")} if "ref" in node else {}


def _is_sequence(schema: dict[str, Any]) -> bool:
    first = schema.get("steps", [schema])[0]
    return first["type"] == "is-instance" and get_origin(first["cls"]) is Sequence


def _write_sorted(items: Any, write: Callable[[Any], Any]) -> Any:
    """A set's own order differs between processes, and equal arguments must give equal keys."""
    written = write(items)
    return sorted(written, key=repr) if isinstance(items, set | frozenset) else written


def _write_zone(moment: Any, write: Callable[[Any], Any]) -> Any:
    """RFC 9557: the zone's name follows the offset, in brackets."""
    if isinstance(moment, datetime) and (name := _name_to_write(moment.tzinfo)):
        return f"{moment.isoformat()}[{name}]"
    return write(moment)


def _name_to_write(zone: tzinfo | None) -> str | None:
    """None for a fixed offset, which the ISO form holds, unless it is a ZoneInfo, which must arrive as one."""
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    return None if zone is None or zone.utcoffset(None) is not None else zone_name(zone)


def _read_zone(text: Any) -> Any:
    if not isinstance(text, str) or not text.endswith("]"):
        return text
    stamp, _, key = text[:-1].partition("[")
    moment = datetime.fromisoformat(stamp)
    try:
        zone = ZoneInfo(key)
    except (KeyError, OSError):
        raise ValueError(f"the time zone {key!r} is unknown") from None
    # By its wall clock where that fits, since converting would move a time that a clock change skips.
    readings = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return next((each for each in readings if each.utcoffset() == moment.utcoffset()), None) or moment.astimezone(zone)
