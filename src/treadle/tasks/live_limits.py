"""The limits of the live workers, of which the strictest govern.

A worker that has limits keeps them in a DECLARED record, which is named by their digest, and gives that name in its
description. So workers with the same code share a record, and it counts for as long as one of them has a lease.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.limits.rules import LimitSetting, rule_of
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.limit_records import read_rules
from treadle.stores.protocol import Store
from treadle.tasks.manifest import QueueRules

LimitSet = Mapping[str, QueueRules]  # by the name of a LIMITS record; a task's has no `max_size`


def dump_limits(limits: LimitSet) -> str | None:
    """The text of a DECLARED record, or None if there is no limit to keep in one."""
    fields = {
        owner: {"max_size": rules.max_size, "limits": rules.limits}
        for owner, rules in sorted(limits.items())
        if rules.limits or rules.max_size is not None
    }
    return to_text(fields) if fields else None


def load_limits(text: str) -> LimitSet:
    """Reads a DECLARED record. A corrupt one has no limits, until its worker writes it again."""
    return parsed(text, lambda found: {owner: _checked(fields) for owner, fields in found.items()}) or {}


def _checked(fields: Any) -> QueueRules:
    rules = QueueRules(**shaped(fields, {"max_size": int | None, "limits": list}))
    if read_rules(to_text([rule_of(limit) for limit in rules.limits])) is None:
        raise ValueError("limits")
    return rules


def live_records(store: Store) -> set[str]:
    """The names of the DECLARED records of the live workers."""
    return {name for each in store.workers() if (name := parsed(each.about, lambda about: str(about["limits"] or "")))}


def strictest(sets: Sequence[LimitSet], owners: Iterable[str]) -> dict[str, QueueRules]:
    """For each owner, every limit that any set gives it, at the lowest size that any set gives that limit's name."""
    by_name: dict[str | None, list[LimitSetting]] = {}
    for limit in (limit for each in sets for rules in each.values() for limit in rules.limits):
        by_name.setdefault(limit["name"], []).append(limit)
    smallest = {name: _smallest(same) for name, same in by_name.items()}

    def of_owner(found: Sequence[QueueRules]) -> QueueRules:
        limits: dict[str | None, LimitSetting] = {}
        given = [limit for rules in found for limit in rules.limits]
        for limit in given:
            slot = "Fair" if limit["kind"] == "Fair" else limit["name"]  # a queue has only one Fair
            if slot not in limits or ("cost" in limit and "cost" not in limits[slot]):
                size, burst = smallest[limit["name"]]
                skip_failed = all(each["skip_failed"] for each in given if each["name"] == limit["name"])
                limits[slot] = limit | {"max": size, "burst": burst, "skip_failed": skip_failed}
        sizes = [rules.max_size for rules in found if rules.max_size is not None]
        return QueueRules(min(sizes, default=None), list(limits.values()))

    return {owner: of_owner([each[owner] for each in sets if owner in each]) for owner in owners}


def _smallest(same: Sequence[LimitSetting]) -> tuple[int, int | None]:
    return min(each["max"] for each in same), min(filter(None, (each["burst"] for each in same)), default=None)
