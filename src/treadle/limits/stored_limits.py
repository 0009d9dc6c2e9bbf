"""Reads the rules that a store applies, and the overrides and pauses of their gates."""

from collections.abc import Collection, Iterable, Mapping

from treadle.limits.stored_keys import rule_name_of
from treadle.model.rule_names import GATE, digest
from treadle.stores.limit_records import read_rules
from treadle.stores.protocol import Reader, Store
from treadle.stores.records import all_records
from treadle.stores.types import EXEMPT, GATE_PAUSES, LIMITS, OVERRIDES, LimitRule, Micros, StoredJob


def rules_by_owner(store: Reader) -> dict[str, list[LimitRule] | None]:
    """The rules of every task and queue, by the name of their LIMITS record. A damaged record has None."""
    return {owner: read_rules(text) for owner, text in all_records(store, LIMITS).items()}


def rules_in(owners: Mapping[str, list[LimitRule] | None]) -> dict[str, LimitRule]:
    """These owners' rules, by their own names."""
    return {rule["name"]: rule for rules in owners.values() for rule in rules or ()}


def given_name(gate: str) -> str | None:
    """The `name=` of a gate's limit, if it has one. A very long name comes back hashed."""
    parts = GATE.fullmatch(gate)
    return parts["owner"] if parts and parts["scope"] == "name" else None


def is_named(gate: str, name: str) -> bool:
    """Whether a gate, or a rule, belongs to a limit that was declared with this `name=`."""
    return given_name(gate) in (name, digest(name))


def numbers_in(records: Mapping[str, str | None]) -> dict[str, int]:
    """The values of records of OVERRIDES or GATE_PAUSES, leaving out those that are missing or are no number."""
    return {gate: int(text) for gate, text in records.items() if text and text.isascii() and text.isdigit()}


class JobGates:
    """The rules that govern some jobs, and the gates that those jobs must pass."""

    def __init__(self, store: Reader, jobs: Iterable[StoredJob]) -> None:
        owners = list({owner for job in jobs for owner in _owners(job)})
        texts = store.lookup([(LIMITS, owner) for owner in owners]) if owners else []
        self._rules = {owner: read_rules(text or "[]") for owner, text in zip(owners, texts, strict=True)}

    def damaged(self, job: StoredJob) -> list[str]:
        """The names of the job's LIMITS records that cannot be read."""
        return [owner for owner in _owners(job) if self._rules[owner] is None]

    def rules(self, job: StoredJob) -> list[LimitRule]:
        """The rules of the job's task and of its queue."""
        return [rule for owner in _owners(job) for rule in self._rules[owner] or ()]

    def gates(self, job: StoredJob) -> dict[str, LimitRule]:
        """The job's gates, each with its rule. There is none for a rule that exempts it, or whose key it lacks."""
        keys, found = dict(job.keys), dict[str, LimitRule]()
        for rule in self.rules(job):
            name = rule["name"]
            if rule.get("kind") == "ordered":
                found |= {each.gate: rule for each in job.ordered_gates if rule_name_of(each.gate) == name}
            elif not rule["keyed"]:
                found[name] = rule
            elif name in keys and keys[name] != EXEMPT:
                found[f"{name}#{keys[name]}"] = rule
        return found

    def lacking_keys(self, job: StoredJob) -> list[LimitRule]:
        """The rules for which the job has no key yet."""
        known = {*dict(job.keys), *(rule["name"] for rule in self.gates(job).values())}
        return [rule for rule in self.rules(job) if rule["name"] not in known]


def _owners(job: StoredJob) -> tuple[str, str]:
    return f"task:{job.task}", f"queue:{job.queue}"


def read_overrides(store: Reader, gates: Collection[str]) -> dict[str, int]:
    """The value that replaces the declared one, for each of these gates that has such a value."""
    found = _lookup(store, OVERRIDES, gates)
    return {gate: value for gate in gates if (value := found.get(gate, found.get(rule_name_of(gate)))) is not None}


def read_pauses(store: Store, gates: Collection[str]) -> dict[str, Micros]:
    """When its pause ends, for each of these gates that is paused now."""
    if not (found := _lookup(store, GATE_PAUSES, gates)):
        return {}
    now = store.now()
    return {gate: until for gate in gates if (until := max(found.get(gate, 0), found.get(rule_name_of(gate), 0))) > now}


def _lookup(store: Reader, scope: str, gates: Collection[str]) -> dict[str, int]:
    names = list({*gates, *map(rule_name_of, gates)})
    texts = store.lookup([(scope, name) for name in names]) if names else []
    return numbers_in(dict(zip(names, texts, strict=True)))
