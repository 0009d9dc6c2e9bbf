"""Finds the costs that a Rate could never let through."""

from collections.abc import Mapping
from typing import Any

from treadle.limits.keys import canonical, pick, read_cost
from treadle.limits.rules import describe_gate
from treadle.model.constants import LARGEST_COST
from treadle.model.rule_names import GATE
from treadle.stores.types import LimitRule


def largest_max(rule: LimitRule) -> int:
    """The most that a rule's `max` can be with no deploy. Only a limit that has a name can be overridden."""
    parts = GATE.fullmatch(rule["name"])
    return LARGEST_COST if parts and parts["scope"] == "name" else rule["max"]


def why_unfit(rule: LimitRule, values: Mapping[str, Any], max: int) -> str | None:
    """Why a job's cost could never pass a gate of the rule that has this `max`, or None if it could."""
    path, most = rule["cost"], rule["burst"] or max
    if (cost := read_cost(values, path)) is None:
        given = canonical(pick(values, path))
        return f"its cost, {path!r}, must be a whole number from 0 to {LARGEST_COST}, not {given:.80}"
    if cost > most:
        return f"its cost, {path!r}, is {cost}, and {describe_gate(rule['name'])} never allows more than {most}"
    return None
