"""Deciding whether a ready job may start."""

import json
from typing import NamedTuple

from treadle.stores.limit_records import checked_rules
from treadle.stores.sqlite.costs import costs_of
from treadle.stores.sqlite.reads import lookup
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.sqlite.transitions import ordered_gates_of
from treadle.stores.types import EXEMPT, LIMITS, LimitRule


class LaneRow(NamedTuple):
    """The identity of a lane: one task in one queue."""

    id: int
    queue: str
    task: str


class FairKey(NamedTuple):
    """One key of a fair rule."""

    gate: str
    rule: LimitRule


class Limits:
    """The limits that one exchange applies. A claim opens no gate and changes no gate's front, so it caches both."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._rules: dict[int, list[LimitRule]] = {}
        self._gates: dict[tuple[int, str | None], dict[str, LimitRule] | None] = {}
        self._fair_keys: dict[tuple[int, str | None], FairKey | None] = {}
        self._costs: dict[tuple[int, str | None], dict[str, int] | None] = {}
        self._shut: set[tuple[int, str]] = set()
        self._fronts: dict[str, int] = {}

    def gates(self, lane: LaneRow, keys: str | None) -> dict[str, LimitRule] | None:
        """The gates that a job must pass, each with its rule, or None if the job lacks a key. Those that the whole lane
        must pass come first.
        """
        if (lane.id, keys) not in self._gates:
            key_for = dict(json.loads(keys)) if keys else {}
            gates = _gates_of(self._rules_of(lane), key_for)
            costs = self._costs[lane.id, keys] = costs_of(self._tx, gates, key_for) if gates else {}
            self._gates[lane.id, keys] = None if costs is None else gates
        return self._gates[lane.id, keys]

    def costs(self, lane: LaneRow, keys: str | None) -> dict[str, int]:
        """The job's cost at each gate that has costs, once `gates` has been asked about it."""
        return self._costs.get((lane.id, keys)) or {}

    def is_shut(self, lane: LaneRow, gate: str, rule: LimitRule) -> bool:
        """Whether the gate refuses a start from this lane now."""
        if (lane.id, gate) not in self._shut and self._tx.gates.is_shut(gate, rule):
            self._shut.add((lane.id, gate))
        return (lane.id, gate) in self._shut

    def fair_key(self, lane: LaneRow, keys: str | None) -> FairKey | None:
        """The job's key under its lane's fair rule, if there is such a rule and the job has its key."""
        if (lane.id, keys) not in self._fair_keys:
            rule = next((rule for rule in self._rules_of(lane) if rule.get("kind") == "fair"), None)
            key = dict(json.loads(keys)).get(rule["name"]) if rule and keys else None
            self._fair_keys[lane.id, keys] = (
                FairKey(f"{rule['name']}#{key}", rule) if rule and key is not None else None
            )
        return self._fair_keys[lane.id, keys]

    def ordered_rules(self, lane: LaneRow, keys: str | None, ordered_gates: str | None) -> dict[str, LimitRule] | None:
        """The job's gate for each ordered rule, with that rule, or None if it lacks one and is not exempt."""
        found: dict[str, LimitRule] = {}
        for rule in self._rules_of(lane):
            if rule.get("kind") == "ordered":
                prefix = f"{rule['name']}#"
                own = {gate: rule for gate, _ in ordered_gates_of(ordered_gates) if f"{gate}#".startswith(prefix)}
                if not own and [rule["name"], EXEMPT] not in json.loads(keys or "[]"):
                    return None
                found |= own
        return found

    def ordered_gate_ahead(self, seq: int, ordered_gates: str | None) -> str | None:
        """Returns an ordered gate in which another job is ahead of this one, if there is any."""
        for gate, _ in ordered_gates_of(ordered_gates):
            if gate not in self._fronts:
                self._fronts[gate] = self._tx.sql.value("ordered_gate_front", gate)
            if self._fronts[gate] != seq:
                return gate
        return None

    def _rules_of(self, lane: LaneRow) -> list[LimitRule]:
        if lane.id not in self._rules:
            names = f"task:{lane.task}", f"queue:{lane.queue}"
            records = zip(names, lookup(self._tx.sql, [(LIMITS, name) for name in names]), strict=True)
            rules = [rule for name, text in records if text is not None for rule in checked_rules(name, text)]
            self._rules[lane.id] = sorted(rules, key=lambda rule: rule["keyed"])
        return self._rules[lane.id]


def _gates_of(rules: list[LimitRule], key_for: dict[str, str]) -> dict[str, LimitRule] | None:
    gates: dict[str, LimitRule] = {}
    for rule in rules:
        if rule.get("kind") == "ordered":
            continue
        if not rule["keyed"]:
            gates.setdefault(rule["name"], rule)
        elif (key := key_for.get(rule["name"])) is None:
            return None
        elif key != EXEMPT:
            gates.setdefault(f"{rule['name']}#{key}", rule)
    return gates
