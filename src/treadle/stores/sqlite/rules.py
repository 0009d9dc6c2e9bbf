"""What the LIMITS records ask of a job. This follows from text alone, so it is cached from one exchange to the next."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import from_json

from treadle.stores.limit_records import checked_rules
from treadle.stores.types import EXEMPT, LimitRule


class FairKey(NamedTuple):
    """One key of a fair rule."""

    gate: str
    rule: LimitRule


@dataclass(frozen=True, eq=False)
class LaneRules:
    """The rules of a lane's task and queue. Those that the whole lane must pass come first."""

    gated: list[LimitRule]
    ordered: list[LimitRule]
    fair: LimitRule | None


NO_RULES = LaneRules([], [], None)
_NO_GATES: dict[str, LimitRule] = {}


@dataclass(slots=True)
class JobRules:
    """A lane's rules as they apply to one job. Jobs with the same keys share one, so it is never changed."""

    gates: dict[str, LimitRule]  # that the job must pass; none if it lacks the key for one
    lacks_key: bool  # for one of those, or for an ordered rule
    ordered_gates: tuple[str, ...]
    pausable: dict[str, LimitRule]  # those of its ordered gates that have a rule
    counted: tuple[tuple[str, LimitRule], ...]  # the gates that count its start
    permits: str | None  # as the column has them
    has_costs: bool
    fair: FairKey | None


@lru_cache(maxsize=1024)
def lane_rules(*records: tuple[str, str]) -> LaneRules:
    """The rules in these LIMITS records, each given as its name and its text."""
    rules = sorted((rule for record in records for rule in checked_rules(*record)), key=lambda rule: rule["keyed"])
    if not rules:
        return NO_RULES
    return LaneRules(
        [rule for rule in rules if rule.get("kind") != "ordered"],
        [rule for rule in rules if rule.get("kind") == "ordered"],
        next((rule for rule in rules if rule.get("kind") == "fair"), None),
    )


@lru_cache(maxsize=2048)
def job_rules(rules: LaneRules, keys: str | None, ordered_gates: str | None) -> JobRules:
    """Applies a lane's rules to a job with these columns."""
    key_for = dict(from_json(keys)) if keys else {}
    ordered = tuple([gate for gate, _ in from_json(ordered_gates)]) if ordered_gates else ()
    gates = _gates_of(rules.gated, key_for)
    pausable = _pausable(rules.ordered, key_for, ordered) if rules.ordered else _NO_GATES
    lacks_key = gates is None or pausable is None
    counted, permits, has_costs = [], [], False
    for gate, rule in gates.items() if gates else ():
        has_costs |= "cost" in rule
        if "kind" not in rule:
            counted.append((gate, rule))
            if rule["period"] is None:
                permits.append(gate)
    fair = None
    if rules.fair and (key := key_for.get(rules.fair["name"])) is not None:
        fair = FairKey(f"{rules.fair['name']}#{key}", rules.fair)
    held = "\n".join(permits) or None
    return JobRules(
        gates or _NO_GATES, lacks_key, ordered, pausable or _NO_GATES, tuple(counted), held, has_costs, fair
    )


def _gates_of(rules: list[LimitRule], key_for: dict[str, str]) -> dict[str, LimitRule] | None:
    gates: dict[str, LimitRule] = {}
    for rule in rules:
        if not rule["keyed"]:
            gates.setdefault(rule["name"], rule)
        elif (key := key_for.get(rule["name"])) is None:
            return None
        elif key != EXEMPT:
            gates.setdefault(f"{rule['name']}#{key}", rule)
    return gates


def _pausable(rules: list[LimitRule], key_for: dict[str, str], gates: tuple[str, ...]) -> dict[str, LimitRule] | None:
    """The job's gate for each ordered rule, with that rule, or None if it lacks one and is not exempt."""
    found: dict[str, LimitRule] = {}
    for rule in rules:
        prefix = f"{rule['name']}#"
        own = {gate: rule for gate in gates if f"{gate}#".startswith(prefix)}
        if not own and key_for.get(rule["name"]) != EXEMPT:
            return None
        found |= own
    return found
