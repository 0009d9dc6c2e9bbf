"""The check of a handler that waits for a job which its own permit, or its place in an order, holds back."""

from weakref import WeakSet

from treadle.jobs.attempt import Attempt
from treadle.limits.rules import describe_gate
from treadle.limits.stored_limits import JobGates, read_overrides
from treadle.model.errors import TreadleError
from treadle.stores.protocol import Store
from treadle.stores.types import StoredJob

_WARNED: WeakSet[Attempt] = WeakSet()


def check_shared_limit(attempt: Attempt, awaited: StoredJob, *, has_timeout: bool) -> None:
    """Raises TreadleError if the wait could never end. If it might, this logs a warning, once for an attempt."""
    context, job_id = attempt.context, attempt.claim.id
    own = context.store.get([job_id], payloads=False).get(job_id)
    if not own or own.state != "running":
        return
    if ordered := {each.gate for each in own.ordered_gates} & {each.gate for each in awaited.ordered_gates}:
        gate, size = min(ordered), 1
        remedy = "That job cannot start before this one ends."
    elif full := _full_gates(context.store, own, awaited):
        size, gate = min(full)
        remedy = "If all that hold its permits wait so, none can end. current_job().gather(…) frees the permit."
    else:
        return
    message = f"Job {job_id} waits for job {awaited.id}, but both are under {describe_gate(gate)}. {remedy}"
    if size == 1 and not has_timeout:
        raise TreadleError(message)
    if attempt not in _WARNED:
        _WARNED.add(attempt)
        context.logger.warning("%s", message)


def _full_gates(store: Store, own: StoredJob, awaited: StoredJob) -> list[tuple[int, str]]:
    """The size and name of each Concurrency gate that has no permit left, and that both jobs must pass."""
    if awaited.state != "ready":
        return []
    rules = JobGates(store, [own, awaited])
    shared = rules.gates(awaited).keys() & (gates := rules.gates(own))
    sizes = {gate: gates[gate]["max"] for gate in shared if not gates[gate]["period"] and "kind" not in gates[gate]}
    sizes |= read_overrides(store, sizes)
    found = store.gates(list(sizes)) if sizes else []
    return [(sizes[gate.name], gate.name) for gate in found if gate.held >= sizes[gate.name]]
