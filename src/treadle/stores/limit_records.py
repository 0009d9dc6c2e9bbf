"""Reading a LIMITS record that may be damaged. PostgreSQL's and Redis's `checked_rules` repeat this."""

from typing import Any

from treadle.model.stored import parsed
from treadle.stores.types import DAMAGED_PREFIX, LimitRule


def read_rules(text: str) -> list[LimitRule] | None:
    """The rules in a record, or None if it is damaged."""
    return parsed(text, lambda rules: rules if isinstance(rules, list) and all(map(_is_rule, rules)) else None)


def checked_rules(name: str, text: str) -> list[LimitRule]:
    """The rules that a claim applies for a record. A damaged record gives one, whose gate never opens."""
    rules = read_rules(text)
    if rules is None:
        return [LimitRule(name=DAMAGED_PREFIX + name, keyed=False, per=[], max=0, period=None, burst=None)]
    return rules


def _is_rule(rule: Any) -> bool:
    return (
        isinstance(rule["name"], str)
        and rule["name"] != ""
        and isinstance(rule["keyed"], bool)
        and isinstance(rule["per"], list)
        and all(isinstance(path, str) for path in rule["per"])
        and _is_size(rule["max"])
        and all(rule[field] is None or _is_size(rule[field]) for field in ("period", "burst"))
        and rule.get("kind", "fair") in ("ordered", "fair")
        and ("cost" not in rule or rule["period"] is not None)
    )


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 10**18
