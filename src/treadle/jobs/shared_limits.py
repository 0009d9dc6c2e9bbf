"""The warning for a handler that waits for a job which its own permit, or its place in an order, holds back."""

from weakref import WeakSet

from treadle.jobs.attempt import Attempt
from treadle.limits.rules import describe_gate
from treadle.stores.types import StoredJob

_WARNED: WeakSet[Attempt] = WeakSet()


def warn_of_shared_limit(attempt: Attempt, awaited: StoredJob) -> None:
    """Logs once for an attempt. It does not raise, since the wait may have a timeout, or another holder may end."""
    context, job_id = attempt.context, attempt.claim.id
    own = None if attempt in _WARNED else context.store.get([job_id], payloads=False).get(job_id)
    if not own or own.state != "running":
        return
    if ordered := {each.gate for each in own.ordered_gates} & {each.gate for each in awaited.ordered_gates}:
        gate, remedy = min(ordered), "That job cannot start before this one ends."
    elif awaited.parked_on in _permits(attempt, own):
        gate = str(awaited.parked_on)
        remedy = "If all that hold its permits wait so, none can end. current_job().gather(…) frees the permit."
    else:
        return
    _WARNED.add(attempt)
    context.logger.warning(
        "Job %s waits for job %s, but both are under %s. %s", job_id, awaited.id, describe_gate(gate), remedy
    )


def _permits(attempt: Attempt, own: StoredJob) -> set[str]:
    """The gates of the Concurrency limits that a running job is under."""
    queue, keys = attempt.context.queues.get(own.queue), dict(own.keys)
    limits = *attempt.definition.limits, *(queue.limits if queue else ())
    names = [str(limit["name"]) for limit in limits if limit["kind"] == "Concurrency"]
    return {f"{name}#{keys[name]}" if name in keys else name for name in names}
