"""What a claim makes of LIMITS records: rules that stand for ordered gates, damaged records, and lost ones."""

import json

from treadle.stores.types import (
    DAMAGED_PREFIX,
    DECLARED,
    EXEMPT,
    LIMITS,
    NEEDS_KEYS,
    SECOND,
    ClaimRequest,
    LeaseOwner,
    LimitRule,
    OrderedGate,
)
from treadle.testing.conformance.driver import Driver, ids, rule

_WRONG_FIELDS: dict[str, list[object]] = {
    "name": [None, "", 1],
    "keyed": [None, 1],
    "per": [None, "key", [1]],
    "max": [None, 0, -1, 1.5, "1", True, 10**30],
    "period": [0, -1, "1"],
    "burst": [0],
    "kind": ["other", None],
    "cost": ["n"],  # which needs a period
}
DAMAGED = [
    *("", "[{", "null", "7", "{}", '{"a": 1}', "[1]", "[null]", "[[]]", "[{}]"),
    *(json.dumps([{**rule(9), field: value}]) for field, values in _WRONG_FIELDS.items() for value in values),
]


def _ordered(*, keyed: bool) -> LimitRule:
    return {**rule(1, keyed=keyed), "kind": "ordered"}


class LimitRecordTests:
    """Tests how claims read the records of limits."""

    def test_a_job_that_lacks_its_ordered_gate_needs_keys(self, jobs: Driver) -> None:
        jobs.limit(_ordered(keyed=True))
        jobs.add("lacks")
        jobs.add("other", ordered_gates=(OrderedGate("gates#x", False),))
        jobs.add("exempt", "exempt too", keys=(("gate", EXEMPT),))
        jobs.add("has", ordered_gates=(OrderedGate("gate#x", False),))
        assert jobs.claim() == ["exempt", "exempt too", "has"]
        assert jobs["lacks"].parked_on == jobs["other"].parked_on == NEEDS_KEYS
        jobs.patch("lacks", ordered_gates=(OrderedGate("gate#y", False),))
        assert jobs.claim() == ["lacks"]
        assert jobs.gate("gate#y").held == 0

    def test_an_ordered_rule_with_no_key_needs_its_gate_too(self, jobs: Driver) -> None:
        jobs.limit(_ordered(keyed=False))
        jobs.add("a", ordered_gates=(OrderedGate("gate", False),))
        jobs.add("b")
        assert (jobs.claim(), jobs["b"].parked_on) == (["a"], NEEDS_KEYS)

    def test_a_damaged_record_holds_back_only_its_own_jobs(self, jobs: Driver) -> None:
        for number, text in enumerate(DAMAGED):
            jobs.put(LIMITS, "queue:q", text)
            jobs.add(f"held {number}", queue="q")
            jobs.add(f"free {number}")
            assert jobs.claim() == [f"free {number}"], text
            assert jobs[f"held {number}"].parked_on == DAMAGED_PREFIX + "queue:q"
            jobs.limit(on="queue:q")
            assert jobs.claim() == [f"held {number}"]

    def test_an_owner_claims_only_while_its_declaration_is_stored(self, jobs: Driver) -> None:
        owner, requests = LeaseOwner("strict", SECOND, declared="limits"), [ClaimRequest(["t"], None, 1)]
        jobs.add("a", "b")
        assert jobs.store.exchange(owner, 1, [], requests).claims == []
        jobs.put(DECLARED, "limits", "{}")
        [claim] = jobs.store.exchange(owner, 2, [], requests).claims
        jobs.put(DECLARED, "limits", None)
        jobs.tokens["a"] = claim.token
        assert ids(jobs.store.exchange(owner, 3, [jobs.outcome("a")], requests).claims) == []
        assert (jobs["a"].state, jobs["b"].state) == ("completed", "ready")
