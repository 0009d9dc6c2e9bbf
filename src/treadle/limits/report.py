"""The state of limits, for people: what they hold back, and their overrides and pauses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from treadle.context import AppContext
from treadle.limits.carry_over import are_versions
from treadle.limits.limit import find_rules, known_rules
from treadle.limits.rules import describe_gate
from treadle.limits.shares import read_shares
from treadle.limits.stored_keys import rule_name_of
from treadle.limits.stored_limits import (
    given_name,
    is_named,
    numbers_in,
    read_overrides,
    read_pauses,
    rules_by_owner,
)
from treadle.model.rule_names import GATE
from treadle.model.times import to_datetime
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import DAMAGED_PREFIX, GATE_PAUSES, OVERRIDES, UNTIL_RESUMED, LimitRule, Micros

DAMAGED = "the record is damaged, and jobs wait until a worker that declares these limits writes it again"
_SEARCHED = 10_000  # further gates that are read, where some will be left out


@dataclass(frozen=True)
class LimitInfo:
    """A limit that holds jobs back, is paused or has an override, for one key if it has keys."""

    name: str  # in words, with its key
    running: int  # under a Concurrency limit; 0 for the others
    backlog: int  # the jobs that workers have set aside for it
    first: str | None  # under Ordered, the id of the job in front
    limit: str | None = None  # its `name=`, for `App.limit`
    key: str | None = None  # as JSON, or hashed if it is long or not ASCII
    declared: int | None = None  # its max, or under Fair its weight, in the code
    override: int | None = None  # what `Limit.set` has put in place of that
    paused: bool = False
    paused_until: datetime | None = None  # None also for a pause with no end
    problem: str | None = None  # that its record is damaged, or that nothing declares it any longer
    kind: str | None = None  # "Concurrency", "Rate", "Ordered" or "Fair"
    per: Sequence[str] = ()  # what its keys are made from
    period: timedelta | None = None  # of a Rate
    share: float | None = None  # under Fair, the key's fraction of the starts, where shares were read


def read_limits(
    context: AppContext, most: int, name: str | None = None, *, idle: bool = False, must_exist: bool = True
) -> list[LimitInfo]:
    """Reads up to `most` gates: the damaged, the longest backlogs, the paused, and then those with an override.

    With `idle`, each limit has an entry for the limit as a whole, and under Fair each key with work has its share.
    With a `name`, only that limit is read.
    """
    store = context.store
    owners = rules_by_owner(store)
    rules = known_rules(context, owners)
    names = [DAMAGED_PREFIX + owner for owner, found in owners.items() if found is None]
    names += sorted(rules, key=describe_gate)[: (most + 1) // 2 if name is None else None] if idle else ()
    names += [gate.name for gate in store.gates(None, most if name is None else max(most, _SEARCHED))]
    changed = _changed(store, most if name is None else None)
    # The records of a Rate's earlier period were carried over to the present one.
    names += [each for each in changed if rule_name_of(each) in rules or not _has_version(rule_name_of(each), rules)]
    shares = read_shares(store, owners) if idle else {}
    names += sorted(shares, key=lambda gate: (-shares[gate], gate))
    names += sorted(rules) if idle else ()
    names = list(dict.fromkeys(each for each in names if name is None or is_named(each, name)))[:most]
    if not names and name is not None and must_exist:
        find_rules(context, name)  # refuses a mistyped name
    return _describe(store, names, rules, shares)


def describe_gates(context: AppContext, names: Sequence[str], *, with_shares: bool = False) -> list[LimitInfo]:
    """Reads the state of these gates."""
    store, owners = context.store, rules_by_owner(context.store)
    return _describe(store, names, known_rules(context, owners), read_shares(store, owners) if with_shares else {})


def _describe(
    store: Store, names: Sequence[str], rules: Mapping[str, LimitRule], shares: Mapping[str, float]
) -> list[LimitInfo]:
    overrides, pauses = read_overrides(store, names), read_pauses(store, names)
    found = []
    for gate in store.gates(names) if names else ():
        rule, until = rules.get(rule_name_of(gate.name)), pauses.get(gate.name)
        info = LimitInfo(
            describe_gate(gate.name),
            gate.held,
            gate.parked,
            gate.first,
            limit=given_name(gate.name),
            key=gate.name.removeprefix(rule_name_of(gate.name))[1:] or None,
            declared=rule["max"] if rule and rule.get("kind") != "ordered" else None,
            override=overrides.get(gate.name),
            paused=until is not None,
            paused_until=None if until in (None, UNTIL_RESUMED) else to_datetime(pauses[gate.name]),
            problem=_problem(gate.name, is_unused=rule is None and (gate.name in overrides or until is not None)),
            kind=parts["kind"] if (parts := GATE.fullmatch(gate.name)) else None,
            per=tuple(rule.get("per", ())) if rule else (),
            period=timedelta(microseconds=period) if rule and (period := rule.get("period")) else None,
            share=shares.get(gate.name),
        )
        found.append(info)
    return found


def _changed(store: Store, most: int | None) -> dict[str, int]:
    """The gates that are paused now, and then those with an override: all, or enough to list `most`."""
    pauses = numbers_in(all_records(store, GATE_PAUSES))
    now = store.now() if pauses else 0
    overrides = store.records(OVERRIDES, limit=most + _SEARCHED) if most else all_records(store, OVERRIDES)
    return {gate: until for gate, until in pauses.items() if until > now} | numbers_in(overrides)


def _has_version(rule: str, rules: Mapping[str, LimitRule]) -> bool:
    return any(are_versions(rule, other) for other in rules)


def _problem(gate: str, *, is_unused: bool) -> str | None:
    if gate.startswith(DAMAGED_PREFIX):
        return DAMAGED
    return "nothing declares this limit now, so what was set for it has no effect" if is_unused else None


def describe_pause(until: Micros) -> str:
    """A pause's end in words."""
    return "paused until " + (
        "it is resumed" if until == UNTIL_RESUMED else f"{to_datetime(until):%Y-%m-%d %H:%M:%S} UTC"
    )
