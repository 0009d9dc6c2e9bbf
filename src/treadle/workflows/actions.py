"""Applies a person's action to jobs, along with the follow-ups that must come before it and after it."""

from collections.abc import Sequence
from functools import partial

from treadle.context import AppContext
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import UpdateRule, reread, update_with_retry
from treadle.stores.types import FINISHED, Patch, StoredJob
from treadle.workflows import links
from treadle.workflows.resolver import run_followups


def apply_control(context: AppContext, jobs: Sequence[StoredJob], rule: UpdateRule) -> int:
    """Applies a person's action, such as `controls.cancel`, and returns how many jobs it changed.

    It then runs the follow-ups that the action leads to, so that the effect reaches dependants with no worker running.
    """
    landed = update_with_retry(context, jobs, partial(_after_pending_followup, context, rule))
    in_workflow = {
        job.id for job in jobs if job.has_followup or job.needs_followup or read_spec(job.spec).workflow.unresolved
    }
    pending = [patch.id for patch in landed if patch.id in in_workflow]
    while pending:
        page = pending[-links.PAGE :]
        del pending[-links.PAGE :]
        if flagged := [job for job in context.store.get(page, payloads=False).values() if job.needs_followup]:
            pending += run_followups(context, flagged)
    return len(landed)


def _after_pending_followup(context: AppContext, rule: UpdateRule, job: StoredJob) -> Patch | None:
    """Applies the rule once a finished job's follow-up is done.

    Race: a person retries or removes the job before that follow-up. Its result or its `on_failure` would be lost.
    """
    while job.needs_followup and job.state in FINISHED and rule(job):
        run_followups(context, [job])
        if not (fresh := reread(context, job.id)):
            return None
        job = fresh
    return rule(job)
