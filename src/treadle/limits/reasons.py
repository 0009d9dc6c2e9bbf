"""Which limit holds a ready job back, in words.

A job that a store keeps in line has no gate as its `parked_on`, so the reason comes from the job's keys and rules.
"""

from collections.abc import Sequence

from treadle.limits.report import DAMAGED, describe_pause
from treadle.limits.rules import describe_gate
from treadle.limits.stored_limits import JobGates, read_overrides, read_pauses
from treadle.stores.protocol import Store
from treadle.stores.types import DAMAGED_PREFIX, NEEDS_KEYS, StoredJob


def explain_limits(store: Store, ready: Sequence[StoredJob]) -> dict[str, str]:
    """Says which limit holds each job back, by job id. A job that none holds back is left out."""
    rules = JobGates(store, ready)
    names = list({gate for job in ready for gate in rules.gates(job)})
    overrides, pauses = read_overrides(store, names), read_pauses(store, names)
    states = {gate.name: gate for gate in store.gates(names)} if names else {}

    def describe(gate: str) -> str:
        return describe_gate(gate) + (f", which is set to {overrides[gate]}" if gate in overrides else "")

    def explain(job: StoredJob) -> str | None:
        gates = rules.gates(job)
        if damaged := rules.damaged(job):
            return f"{describe_gate(DAMAGED_PREFIX + damaged[0])}: {DAMAGED}"
        if paused := [(pauses[gate], gate) for gate in gates if gate in pauses]:
            until, gate = max(paused)
            return f"{describe_gate(gate)}, which is {describe_pause(until)}"
        if lacking := rules.lacking_keys(job):
            return f"its key for {describe_gate(lacking[0]['name'])}, which a worker has yet to compute"
        if job.parked_on == NEEDS_KEYS:
            return "a limit's key or cost, which a worker has yet to compute"
        if job.parked_on in gates:
            return describe(job.parked_on)
        for gate, rule in gates.items():
            if "kind" not in rule and states[gate].held >= overrides.get(gate, rule["max"]):
                return describe(gate)
        for gate, rule in gates.items():
            if "kind" not in rule and states[gate].parked:
                return f"{describe(gate)}, in line with other jobs"
        for gate, rule in gates.items():
            if rule.get("kind") == "fair":
                return f"its turn under {describe(gate)}"
        return "earlier jobs with the same keys, which start first" if job.parked_on else None

    return {job.id: reason for job in ready if (reason := explain(job))}
