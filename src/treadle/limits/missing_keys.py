"""Gives jobs the limit keys that they lack, so that no job escapes a keyed limit.

A job lacks a key if it was enqueued before the limit was declared, by a producer that did not know of the limit, or
into another queue. A claim parks such a job on NEEDS_KEYS and flags it for follow-up, which ends up here.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from treadle.context import AppContext
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import update_with_retry
from treadle.limits.keys import argument_paths, dead_end, job_keys, read_values, with_meta
from treadle.model.constants import TASKS
from treadle.model.stored import parsed
from treadle.stores.types import LIMITS, NEEDS_KEYS, LimitRule, Patch, StoredJob
from treadle.tasks.manifest import TaskManifest
from treadle.workflows.links import read_with_payloads


def add_missing_keys(context: AppContext, jobs: Sequence[StoredJob]) -> None:
    """Computes the keys of jobs that are parked on NEEDS_KEYS, from the store's own rules and manifests."""
    store = context.store

    @cache
    def declared(task: str, queue: str) -> tuple[TaskManifest | None, list[LimitRule]]:
        manifest, *limits = store.lookup([(TASKS, task), (LIMITS, f"task:{task}"), (LIMITS, f"queue:{queue}")])
        return TaskManifest.load(manifest), [rule for text in limits for rule in parsed(text, list) or ()]

    def with_keys(job: StoredJob) -> Patch | None:
        if job.parked_on != NEEDS_KEYS or not (job.args or (job := store.get([job.id]).get(job.id, job)).args):
            return None
        manifest, rules = declared(job.task, job.queue)
        keys = _keys(context, job, manifest, rules) | dict(job.keys)
        # A job with dependants may have been flagged for them too.
        return Patch(job.id, job.version, {"keys": tuple(keys.items()), "needs_followup": job.has_followup})

    for start in range(0, len(jobs), _PAGE):
        page = read_with_payloads(store, [job.id for job in jobs[start : start + _PAGE]])
        update_with_retry(context, list(page.values()), with_keys)


_PAGE = 100  # jobs whose arguments are in memory at once


def _keys(
    context: AppContext, job: StoredJob, manifest: TaskManifest | None, rules: Sequence[LimitRule]
) -> dict[str, str]:
    values: dict[str, Any]
    try:
        values = read_values(job.args, manifest.defaults if manifest else {})
    except (ValueError, TypeError, RecursionError):
        values = {}  # the job will fail for its arguments when it runs
    parameters = manifest.parameters if manifest else list(values)
    for path in set(argument_paths(rules, parameters)):
        if why := dead_end(values, path, manifest.factory_defaults if manifest else ()):
            message = "Job %s of %s shares the key of None for its limit per %r, since %s"
            context.logger.warning(message, job.id, job.task, path, why, extra={"job_id": job.id, "task": job.task})
    return dict(job_keys(rules, with_meta(values, read_spec(job.spec).meta), parameters).keys)
