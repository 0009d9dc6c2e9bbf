"""Keys for dedupe and limits, from a job's arguments and meta. manifests.sql does the same for callers in SQL."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from treadle.model.constants import LARGEST_COST, LONGEST_READABLE_KEY
from treadle.model.errors import InvalidArguments, InvalidOption, suggest
from treadle.model.names import check_id, check_name
from treadle.model.rule_names import digest
from treadle.stores.types import COST_PREFIX, EXEMPT, LimitRule, OrderedGate

# Made once, since `json.loads` and `json.dumps` make one for each call that has options.
_parse, _write = json.JSONDecoder(parse_float=Decimal).decode, json.JSONEncoder(ensure_ascii=False).encode


class Meta:
    """A key from a job's `meta`, wherever `per` is taken: `per=Meta("tenant")`.

    Under a limit, the jobs that lack the entry share the key of None. Under dedupe, a call that lacks it is refused.
    The entry counts as it is after enqueue middleware, and is the same key as a `str` parameter with that value.
    """

    def __init__(self, name: str) -> None:
        self.name = check_id(name, "Meta's name")

    def __repr__(self) -> str:
        return f"Meta({self.name!r})"


Per = str | Meta | tuple[str | Meta, ...]  # parameter names, dotted for a field: "order.customer_id"


class JobKeys(NamedTuple):
    """What puts one job under its limits, as a store takes it."""

    keys: tuple[tuple[str, str], ...]  # costs too
    ordered_gates: tuple[OrderedGate, ...]


def is_meta(path: str) -> bool:
    """Whether a path stands for a Meta, as "@tenant" does."""
    return path.startswith("@")


def check_path(path: object, what: str) -> str:
    """Checks a parameter's name, which may be dotted."""
    if is_meta(name := check_name(path, what)):
        raise InvalidOption(f"{what} names {name!r}, which is no parameter. A key from meta is per=Meta({name[1:]!r}).")
    return name


def check_per(per: object, what: str) -> list[str]:
    """Checks a `per` option, and returns it as a list of paths."""
    paths = [per] if isinstance(per, str | Meta) else per
    if not isinstance(paths, tuple | list):
        raise InvalidOption(f"{what}'s per must be a parameter's name, a Meta or a tuple of them, not {per!r:.80}.")
    return [f"@{path.name}" if isinstance(path, Meta) else check_path(path, f"{what}'s per") for path in paths]


def check_roots(task: str, paths: Sequence[str], parameters: Collection[str], option: str = "per") -> None:
    """Raises InvalidOption unless each path is a Meta, or starts with one of the task's parameters."""
    for path in paths:
        if (root := path.partition(".")[0]) not in parameters and not is_meta(path):
            advice = suggest(root, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise InvalidOption(f"{option} names {root!r}, but {task}() has no such parameter.{advice}")


def read_values(args: str, defaults: Mapping[str, str]) -> dict[str, Any]:
    """Parses a job's stored arguments and fills in the defaults, which are by path. Fractions are exact Decimals."""
    values = _parse(args)
    if not isinstance(values, dict):
        raise TypeError("A job's arguments are a JSON object.")
    for path in sorted(defaults):  # a value before its fields
        owner_path, _, name = path.rpartition(".")
        owner = pick(values, owner_path) if owner_path else values
        if isinstance(owner, dict) and name not in owner:
            owner[name] = _parse(defaults[path])
    return values


def with_meta(values: Mapping[str, Any], meta: Mapping[str, str]) -> Mapping[str, Any]:
    """A job's argument values together with its meta, each entry under its path."""
    return {**values, **{f"@{name}": text for name, text in meta.items()}} if meta else values


def pick(values: Any, path: str) -> Any:
    """The value at a dotted path. None where the path leads nowhere."""
    for step in [path] if is_meta(path) else path.split("."):
        values = values.get(step) if isinstance(values, dict) else None
    return values


def dead_end(values: Mapping[str, Any], path: str, factory_defaults: Collection[str]) -> str | None:
    """Why these arguments give no value for a path, or None if they give one. A None on the way is the value."""
    if is_meta(path):
        return None if path in values else f"its meta has no {path[1:]!r}"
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
    return _write(value)


def meets(values: Mapping[str, Any], path: str, tag: str) -> bool:
    """Whether a placeholder with this tag is on the way to a path, or in its value."""
    steps = path.split(".")
    on_the_way = [pick(values, ".".join(steps[:length])) for length in range(1, len(steps))]
    return tag in canonical([pick(values, path), *(each for each in on_the_way if isinstance(each, str))])


def applies(per: Sequence[str], parameters: Collection[str]) -> bool:
    """Whether a rule per these paths governs a task with these parameters. A queue's passes over one that lacks any."""
    return all(is_meta(path) or path.partition(".")[0] in parameters for path in per)


def gate_key(values: Mapping[str, Any], paths: Sequence[str]) -> str:
    """A job's key for a limit: the values at these paths, hashed unless they are short and readable.

    The paths are no part of it, since tasks that share a limit may name their parameters differently.
    """
    text = ",".join(canonical(pick(values, path)) for path in paths)
    return text if len(text) <= LONGEST_READABLE_KEY and text.isascii() and text.isprintable() else digest(text)


def argument_paths(rules: Iterable[LimitRule], parameters: Collection[str]) -> list[str]:
    """The paths in a task's arguments that these rules take keys and costs from."""
    paths = []
    for rule in rules:
        if applies(rule["per"], parameters):
            paths += [path for path in rule["per"] if not is_meta(path)]
            paths += [rule["cost"]] if has_cost(rule, parameters) else []
    return paths


def has_cost(rule: LimitRule, parameters: Collection[str]) -> bool:
    """Whether the rule takes a cost from the arguments of a task with these parameters."""
    return "cost" in rule and applies([*rule["per"], rule["cost"]], parameters)


def read_cost(values: Mapping[str, Any], path: str) -> int | None:
    """The cost at a path. None unless that is a whole number from 0 to LARGEST_COST."""
    cost = pick(values, path)
    return int(cost) if type(cost) in (int, Decimal) and 0 <= cost <= LARGEST_COST and cost == int(cost) else None


def job_keys(rules: Iterable[LimitRule], values: Mapping[str, Any], parameters: Collection[str]) -> JobKeys:
    """A job's keys, costs and ordered gates under these rules. `values` has its arguments and its meta.

    A task that lacks a parameter in a rule's `per` is exempt from it, but under a fair rule has the key of None. One
    that lacks the `cost` parameter costs 0. A value that is no cost is left out, so that the job cannot start.
    """
    keys, ordered_gates = {}, {}
    for rule in rules:
        name, per, kind = rule["name"], rule["per"], rule.get("kind")
        if not applies(per, parameters):
            keys[name] = gate_key({}, per) if kind == "fair" else EXEMPT
        elif kind == "ordered":
            ordered_gates[f"{name}#{gate_key(values, per)}" if per else name] = rule.get("skip_failed", False)
        elif rule["keyed"]:
            keys[name] = gate_key(values, per) if per else EXEMPT
        if "cost" in rule:
            if not has_cost(rule, parameters):
                keys.setdefault(COST_PREFIX + name, "0")
            elif (cost := read_cost(values, rule["cost"])) is not None:
                keys[COST_PREFIX + name] = str(cost)
    return JobKeys(tuple(keys.items()), tuple(map(OrderedGate._make, ordered_gates.items())))
