"""Keys for dedupe and limits, from a job's arguments. manifests.sql makes the same keys for callers with no Python."""

import json
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from treadle.model.constants import LONGEST_READABLE_KEY
from treadle.model.errors import InvalidArguments, InvalidOption, suggest
from treadle.model.names import check_name
from treadle.model.rule_names import digest

Per = str | tuple[str, ...]  # parameter names, dotted for a field: "order.customer_id"


def check_per(per: object, what: str) -> list[str]:
    """Checks a `per` option, and returns it as a list of dotted paths."""
    paths = [per] if isinstance(per, str) else per
    if not isinstance(paths, tuple | list):
        raise InvalidOption(f"{what}'s per must be a parameter's name or a tuple of them, not {per!r:.80}.")
    return [check_name(path, f"{what}'s per") for path in paths]


def check_roots(task: str, paths: Sequence[str], parameters: Collection[str]) -> None:
    """Raises InvalidOption unless each path starts with one of the task's parameters."""
    for path in paths:
        if (root := path.partition(".")[0]) not in parameters:
            advice = suggest(root, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise InvalidOption(f"per names {root!r}, but {task}() has no such parameter.{advice}")


def read_values(args: str, defaults: Mapping[str, str]) -> dict[str, Any]:
    """Parses a job's stored arguments and fills in the defaults, which are by path. Fractions are exact Decimals."""
    values = json.loads(args, parse_float=Decimal)
    if not isinstance(values, dict):
        raise TypeError("A job's arguments are a JSON object.")
    for path in sorted(defaults):  # a value before its fields
        owner_path, _, name = path.rpartition(".")
        owner = pick(values, owner_path) if owner_path else values
        if isinstance(owner, dict) and name not in owner:
            owner[name] = json.loads(defaults[path], parse_float=Decimal)
    return values


def pick(values: Any, path: str) -> Any:
    """The value at a dotted path. None where the path leads nowhere."""
    for step in path.split("."):
        values = values.get(step) if isinstance(values, dict) else None
    return values


def dead_end(values: Mapping[str, Any], path: str, factory_defaults: Collection[str]) -> str | None:
    """Why these arguments give no value for a path, or None if they give one. A None on the way is the value."""
    root, *steps = path.split(".")
    if root not in values:
        # A default with no JSON form is the same in every call, so its absence can stand for it.
        return f"{root!r} was left out, and its default is not stored" if steps or root in factory_defaults else None
    value, place = values[root], root
    for step in steps:
        if value is None:
            break
        if not isinstance(value, dict) or step not in value:
            return f"{place!r} has no {step!r}"
        value, place = value[step], f"{place}.{step}"
    return None


def check_values(task: str, paths: Sequence[str], values: Mapping[str, Any], factory_defaults: Collection[str]) -> None:
    """Raises InvalidArguments if a path leads nowhere in these arguments, since all such calls would share one key."""
    for path in paths:
        if why := dead_end(values, path, factory_defaults):
            raise InvalidArguments(f"{task}() has a key per {path!r}, but {why}. Pass a value there, or None.")


def canonical(value: Any) -> str:
    """JSON in which the order of an object's keys and the spelling of a number make no difference."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{canonical(key)}:{canonical(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    if isinstance(value, Decimal):
        digits = f"{value:f}" if value else "0"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return json.dumps(value, ensure_ascii=False)


def applies(per: Sequence[str], parameters: Collection[str]) -> bool:
    """Whether a rule per these paths governs a task with these parameters. A queue's passes over one that lacks any."""
    return bool(per) and all(path.partition(".")[0] in parameters for path in per)


def gate_key(values: Mapping[str, Any], paths: Sequence[str]) -> str:
    """A job's key for a limit: the values at these paths, hashed unless they are short and readable.

    The paths are no part of it, since tasks that share a limit may name their parameters differently.
    """
    text = ",".join(canonical(pick(values, path)) for path in paths)
    return text if len(text) <= LONGEST_READABLE_KEY and text.isascii() and text.isprintable() else digest(text)
