"""The check of a handler that waits for a job which its own permit, or its place in an order, holds back."""

from weakref import WeakSet

from treadle.jobs.attempt import Attempt
from treadle.limits.rules import describe_gate
from treadle.model.errors import TreadleError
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
    elif size := _permits(attempt, own).get(gate := str(awaited.parked_on), 0):
        remedy = "If all that hold its permits wait so, none can end. current_job().gather(…) frees the permit."
    else:
        return
    message = f"Job {job_id} waits for job {awaited.id}, but both are under {describe_gate(gate)}. {remedy}"
    if size == 1 and not has_timeout:
        raise TreadleError(message)
    if attempt not in _WARNED:
        _WARNED.add(attempt)
        context.logger.warning("%s", message)


def _permits(attempt: Attempt, own: StoredJob) -> dict[str, int]:
    """The gates of the Concurrency limits that a running job is under, each with its size."""
    queue, keys = attempt.context.queues.get(own.queue), dict(own.keys)
    limits = *attempt.definition.limits, *(queue.limits if queue else ())
    sizes = {str(limit["name"]): limit["max"] for limit in limits if limit["kind"] == "Concurrency"}
    return {f"{name}#{keys[name]}" if name in keys else name: size for name, size in sizes.items()}
