"""Carries out `Retry(pause=…)`. Whoever records outcomes calls this first, so no job starts between the two writes."""

from collections.abc import Sequence
from operator import attrgetter

from treadle.context import AppContext
from treadle.jobs.outcomes import add_error
from treadle.limits.pauses import pause_gates
from treadle.limits.stored_keys import read_lane_rules
from treadle.limits.stored_limits import JobGates, given_name, is_named
from treadle.model.errors import suggest
from treadle.stores.protocol import Store
from treadle.stores.types import Micros, Outcome, StoredJob

_pauses_of = attrgetter("pauses")


def write_pauses(context: AppContext, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """Pauses the gates that these outcomes ask for, and returns the outcomes for the store.

    Where a name is no limit of the job, the outcome gains an error that says so, and is otherwise the same.
    """
    if not any(map(_pauses_of, outcomes)):
        return outcomes
    store = context.store
    jobs = store.get([outcome.id for outcome in outcomes if outcome.pauses], payloads=False)
    rules, now = JobGates(store, jobs.values()), store.now()
    ends: dict[str, Micros] = {}

    def carry_out(outcome: Outcome, job: StoredJob) -> Outcome:
        gates = rules.gates(_with_all_keys(store, job) if rules.lacking_keys(job) else job)
        errors = outcome.errors
        for name, delay in outcome.pauses:
            named = [gate for gate in gates if is_named(gate, name)]
            ends.update({gate: max(now + delay, ends.get(gate, 0)) for gate in named if delay})
            if not named:
                message = _no_such_limit(job, name, sorted(set(filter(None, map(given_name, gates)))))
                context.logger.error("Job %s: %s", job.id, message, extra={"job_id": job.id, "task": job.task})
                errors = add_error(errors or job.errors, job.attempt, now, "InvalidOption", message)
        return outcome._replace(errors=errors)

    checked = [carry_out(each, jobs[each.id]) if each.pauses and each.id in jobs else each for each in outcomes]
    pause_gates(store, ends)
    return [each._replace(pauses=()) for each in checked]


def _with_all_keys(store: Store, job: StoredJob) -> StoredJob:
    """The job with its keys for the limits that a deploy has added since it started."""
    fresh = read_lane_rules(store, job.task, job.queue).keys(store.get([job.id]).get(job.id, job))
    return job._replace(keys=fresh.keys + job.keys, ordered_gates=fresh.ordered_gates + job.ordered_gates)


def _no_such_limit(job: StoredJob, name: str, known: Sequence[str]) -> str:
    advice = suggest(name, known) or f" Its named limits are: {', '.join(map(repr, known)) or 'none'}."
    return f"Retry(pause={name!r}) paused nothing, since this job of {job.task} is under no limit of that name.{advice}"
