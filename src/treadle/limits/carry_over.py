"""Keeps a named Rate's overrides and pauses when a deploy changes its period or its burst, and so its rule's name."""

import re
from collections.abc import Iterable, Sequence

from treadle.limits.pauses import pause_gates
from treadle.limits.rules import describe_gate
from treadle.limits.stored_keys import rule_name_of
from treadle.limits.stored_limits import given_name, numbers_in, rules_by_owner, rules_in
from treadle.model.logs import GuardedLogger
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import GATE_PAUSES, OVERRIDES, Change, LimitRule, Put

_RATE = re.compile(r"Rate/(?P<period>[1-9]\d*)(?:/burst)?(?P<rest>.*)")
_LARGEST = 2**31 - 1


def are_versions(first: str, second: str) -> bool:
    """Whether two rules' names differ at most in a rate's period, and in whether it is a bucket."""
    one, other = _RATE.fullmatch(first), _RATE.fullmatch(second)
    return first == second or bool(one and other and one["rest"] == other["rest"])


def scaled(value: int, source: str, target: str) -> int:
    """The max that gives the rule `target` the rate that `value` gives `source`, rounded down but never to 0."""
    old, new = _RATE.fullmatch(source), _RATE.fullmatch(target)
    return min(max(value * int(new["period"]) // int(old["period"]), 1), _LARGEST) if old and new else value


def carry_over(store: Store, declared: Sequence[LimitRule], logger: GuardedLogger) -> None:
    """Gives each named Rate that the store does not apply yet what was set for the version that it replaces.

    The older version keeps its records, since it governs for as long as a worker that declares it runs.
    """
    rates = {rule["name"] for rule in declared if rule["period"] and given_name(rule["name"])}
    in_force = rules_in(rules_by_owner(store)) if rates else {}
    if not (arriving := rates - in_force.keys()):
        return
    overrides, pauses = (numbers_in(all_records(store, scope, "Rate/")) for scope in (OVERRIDES, GATE_PAUSES))
    with_records = set(map(rule_name_of, [*overrides, *pauses]))
    for target in sorted(arriving):
        # If a deploy in between had no such limit, only its records are left.
        earlier = _versions(target, in_force.keys() - rates) or _versions(target, with_records - rates)
        if not earlier or not with_records & {source := earlier[0], target}:
            continue
        old, own, ends = _by_key(overrides, source), _by_key(overrides, target), _by_key(pauses, source)
        puts = [Put(OVERRIDES, target + key, None) for key in own.keys() - old.keys()]
        puts += [Put(GATE_PAUSES, target + key, None) for key in _by_key(pauses, target)]
        puts += [
            Put(OVERRIDES, target + key, str(scaled(value, source, target)))
            for key, value in old.items()
            if key not in own or scaled(own[key], target, source) != value  # so that a rollback rounds nothing
        ]
        store.apply(Change(puts=puts))
        pause_gates(store, {target + key: end for key, end in ends.items()})
        message = "The period or burst of %s has changed. Its %d overrides were scaled to match, and its pauses kept"
        logger.warning(message, describe_gate(target), len(old))


def _versions(rule: str, among: Iterable[str]) -> list[str]:
    return sorted(other for other in among if are_versions(rule, other))


def _by_key(records: dict[str, int], rule: str) -> dict[str, int]:
    """One rule's records, by what follows its name."""
    return {gate.removeprefix(rule): value for gate, value in records.items() if rule_name_of(gate) == rule}
