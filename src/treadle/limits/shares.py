"""How each Fair limit divides its starts among the keys that have work.

A store keeps no list of those keys, so they are found in a bounded sample: the running jobs, and the newest ready ones.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice

from treadle.jobs.backlog import read_pages
from treadle.limits.stored_limits import read_overrides, read_pauses
from treadle.stores.protocol import Store
from treadle.stores.types import LimitRule, Selection, State

SAMPLE = 1000  # jobs in each of the two states, divided among the queues that have a Fair limit
_LEAST_SAMPLE = 50
_STATES: tuple[State, ...] = "running", "ready"


def read_shares(store: Store, owners: Mapping[str, list[LimitRule] | None]) -> dict[str, float]:
    """The fraction of its limit's starts that each gate with work gets. A gate that is paused gets 0."""
    fair = [(owner, rule) for owner, rules in owners.items() for rule in rules or () if rule.get("kind") == "fair"]
    size = max(SAMPLE // max(len(fair), 1), _LEAST_SAMPLE)
    rules: dict[str, LimitRule] = {}  # by gate
    for owner, rule in fair:
        for state in _STATES:
            selection = Selection(queue=owner.removeprefix("queue:"), states=[state])
            for job in islice(chain.from_iterable(read_pages(store, selection, payloads=False, size=size)), size):
                if key := dict(job.keys).get(rule["name"]):
                    rules[f"{rule['name']}#{key}"] = rule
    overrides, paused = read_overrides(store, rules), read_pauses(store, rules)
    weights = {gate: 0 if gate in paused else overrides.get(gate, rule["max"]) for gate, rule in rules.items()}
    totals = Counter[str]()
    for gate, weight in weights.items():
        totals[rules[gate]["name"]] += weight
    return {gate: weight / (totals[rules[gate]["name"]] or 1) for gate, weight in weights.items()}
