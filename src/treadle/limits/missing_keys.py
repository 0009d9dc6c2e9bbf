"""Gives jobs the limit keys that they lack, so that no job escapes a keyed limit.

A job lacks a key if it was enqueued before the limit was declared, or by a producer that did not know of the limit. A
claim parks such a job on NEEDS_KEYS and flags it for follow-up, which ends up here. So does a job whose cost could
never fit, and that one fails.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

from treadle.context import AppContext
from treadle.jobs.outcomes import add_error
from treadle.jobs.updates import update_with_retry
from treadle.limits.costs import why_unfit
from treadle.limits.keys import argument_paths, dead_end, has_cost, job_keys
from treadle.limits.stored_keys import LaneRules, read_lane_rules, rule_name_of, rule_names_of
from treadle.model.constants import COST_ERROR
from treadle.stores.types import COST_PREFIX, NEEDS_KEYS, OVERRIDES, Fields, Patch, StoredJob
from treadle.workflows.links import read_with_payloads

_PAGE = 100  # jobs whose arguments are in memory at once
_OVERRIDE = re.compile("[1-9][0-9]{0,17}")  # what stores accept; if they judged a cost otherwise, its job would loop


def add_missing_keys(context: AppContext, jobs: Sequence[StoredJob]) -> None:
    """Computes the keys of jobs that are parked on NEEDS_KEYS, oldest first, from the store's rules and manifests."""
    store, lane_rules = context.store, cache(partial(read_lane_rules, context.store))

    @cache
    def override(name: str) -> int | None:
        [text] = store.lookup([(OVERRIDES, name)])
        return int(text) if text and _OVERRIDE.fullmatch(text) else None

    def with_keys(job: StoredJob) -> Patch | None:
        if not (job.args or (job := store.get([job.id]).get(job.id, job)).args) or job.parked_on != NEEDS_KEYS:
            return None
        lane = lane_rules(job.task, job.queue)
        values, parameters = lane.values(job)
        fields = _missing(job, lane, values, parameters)
        if why := _why_unfit(lane, values, parameters, dict(fields["keys"]), override):
            errors = add_error(job.errors, job.attempt, context.local_now(), COST_ERROR, f"It can never start: {why}.")
            fields |= {"state": "failed", "errors": errors}
        else:
            _warn_of_dead_ends(context, job, lane, values, parameters)
        # A job with dependants may have been flagged for them too.
        return Patch(job.id, job.version, fields | {"needs_followup": job.has_followup})

    ids = [job.id for job in sorted(jobs, key=lambda job: job.seq)]
    for start in range(0, len(ids), _PAGE):
        page = read_with_payloads(store, ids[start : start + _PAGE])
        update_with_retry(context, sorted(page.values(), key=lambda job: job.seq), with_keys)


def _missing(job: StoredJob, lane: LaneRules, values: Mapping[str, Any], parameters: Collection[str]) -> Fields:
    """The job's keys and ordered gates, with those that it lacks. Its costs are made anew, as they are judged so."""
    fresh = job_keys(lane.rules, values, parameters)
    costs = {name: cost for name, cost in fresh.keys if name.startswith(COST_PREFIX)}
    fields = Fields(keys=tuple((dict(fresh.keys) | dict(job.keys) | costs).items()))
    if fresh.ordered_gates:
        known = rule_names_of(job)
        if gates := tuple(each for each in fresh.ordered_gates if rule_name_of(each.gate) not in known):
            fields["ordered_gates"] = job.ordered_gates + gates
    return fields


def _why_unfit(
    lane: LaneRules,
    values: Mapping[str, Any],
    parameters: Collection[str],
    keys: Mapping[str, str],
    override: Callable[[str], int | None],
) -> str | None:
    for rule in lane.rules:
        if has_cost(rule, parameters):
            name = rule["name"]
            most = (override(f"{name}#{keys[name]}") if rule["keyed"] else None) or override(name) or rule["max"]
            if why := why_unfit(rule, values, most):
                return why
    return None


def _warn_of_dead_ends(
    context: AppContext, job: StoredJob, lane: LaneRules, values: Mapping[str, Any], parameters: Collection[str]
) -> None:
    for path in set(argument_paths(lane.rules, parameters)):
        if why := dead_end(values, path, lane.manifest.factory_defaults if lane.manifest else ()):
            message = "Job %s of %s shares the key of None for its limit per %r, since %s"
            context.logger.warning(message, job.id, job.task, path, why, extra={"job_id": job.id, "task": job.task})
