"""Moves jobs between queues, so that they leave the old queue's limits and come under the new one's."""

from collections.abc import Sequence
from functools import cache

from treadle.context import AppContext
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import UpdateRule
from treadle.limits.keys import argument_paths, job_keys, meets
from treadle.limits.stored_keys import LaneRules, key_fields, read_lane_rules, rule_names_of
from treadle.model.rule_names import GATE
from treadle.stores.types import Fields, Patch, StoredJob
from treadle.workflows.actions import apply_control
from treadle.workflows.links import read_with_payloads

_PAGE = 100  # jobs whose arguments are in memory at once


def apply_move(context: AppContext, jobs: Sequence[StoredJob], rule: UpdateRule, queue: str | None) -> int:
    """Like `apply_control`, for a rule that moves jobs to `queue`. With None, it moves none."""
    if queue is None:
        return apply_control(context, jobs, rule)
    whole: dict[str, StoredJob] = {}

    @cache
    def lane_rules(task: str, queue: str) -> LaneRules:
        definition = context.find_definition(task)
        manifest = definition.manifest_under(context.queues.values()) if definition else None
        return read_lane_rules(context.store, task, queue, manifest, context.queues.get(queue))

    def needs_args(job: StoredJob) -> bool:
        manifest, rules = lane_rules(job.task, queue)
        return job.queue != queue and bool(argument_paths(rules, manifest.parameters) if manifest else rules)

    def with_keys(job: StoredJob) -> Patch | None:
        if not (patch := rule(job)) or not patch.fields or job.queue == queue:
            return patch
        if needs_args(job):
            read = whole.get(job.id)
            job = read if read and read.version == job.version else context.store.get([job.id]).get(job.id, job)
        fields = _keys_after_move(job, lane_rules(job.task, job.queue), lane_rules(job.task, queue))
        return patch._replace(fields=patch.fields | fields)

    changed = 0
    for start in range(0, len(jobs), _PAGE):
        page = jobs[start : start + _PAGE]
        whole = read_with_payloads(context.store, [job.id for job in page if needs_args(job)])
        changed += apply_control(context, page, with_keys)
    return changed


def _keys_after_move(job: StoredJob, old: LaneRules, new: LaneRules) -> Fields:
    """The job keeps what it has for its task's limits, and gets all else anew."""
    of_task = {limit["name"] for limit in new.manifest.limits} if new.manifest else set()
    replaced = {rule["name"] for rule in (*old.rules, *new.rules)} - of_task
    replaced |= {name for name in rule_names_of(job) if (parts := GATE.fullmatch(name)) and parts["scope"] == "queue"}
    values, parameters = new.values(job)
    rules, workflow = new.rules, read_spec(job.spec).workflow
    if workflow.unresolved and (tag := workflow.placeholder_tag):
        # A placeholder has no value yet. The job's first claim finds that it lacks those keys, and has them made.
        rules = [
            rule for rule in rules if not any(meets(values, path, tag) for path in argument_paths([rule], parameters))
        ]
    return key_fields(job, job_keys(rules, values, parameters), replaced)
