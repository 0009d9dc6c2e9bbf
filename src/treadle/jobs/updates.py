"""Changes jobs with no lock and no leader: decide from what was read, and decide again if that went stale."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.context import AppContext
from treadle.jobs.history_recorder import report_patches
from treadle.stores.types import MAX_WRITE_CHARS, Change, Patch, StoredJob

UpdateRule = Callable[[StoredJob], Patch | None]  # gives the patch for a job, or None to leave the job alone


def update_with_retry(context: AppContext, jobs: Sequence[StoredJob], rule: UpdateRule) -> list[Patch]:
    """Applies the rule's patch to each job that it gives one for, and returns the patches that landed."""
    landed: list[Patch] = []
    groups = [jobs]
    while groups:
        patches, rest = _patches_for_one_write(groups.pop(), rule)
        if rest:
            groups.append(rest)
        if not patches:
            continue
        if apply_and_announce(context, Change(patches)):
            landed += patches
            continue
        found = context.store.get([patch.id for patch in patches], payloads=False)
        fresh = [found[patch.id] for patch in patches if patch.id in found]
        # In halves, or one busy job would keep all the others from landing.
        groups += [fresh[len(fresh) // 2 :], fresh[: len(fresh) // 2]]
    return landed


def _patches_for_one_write(jobs: Sequence[StoredJob], rule: UpdateRule) -> tuple[list[Patch], Sequence[StoredJob]]:
    """Returns as many patches as fit one write, and the jobs that are left."""
    patches, size = [], 0
    for done, job in enumerate(jobs, 1):
        if patch := rule(job):
            patches.append(patch)
            if (size := size + len(patch.fields.get("args", "") if patch.fields else "")) >= MAX_WRITE_CHARS:
                return patches, jobs[done:]
    return patches, ()


def apply_and_announce(context: AppContext, change: Change) -> bool:
    """Applies a change, and tells listeners of the jobs that it failed, cancelled or enqueued. False if stale."""
    change = replace(change, puts=change.puts + report_patches(context, change.patches))
    if (made := context.store.apply(change)) is None:
        return False
    for state in "failed", "cancelled":
        context.announce(
            state, [each.id for each in change.patches if each.fields and each.fields.get("state") == state]
        )
    context.announce("enqueued", [each.id for each in made if each.created])
    return True


def expect_unchanged(*jobs: StoredJob | None) -> list[Patch]:
    """Patches that change nothing, but make their Change stale if one of the jobs has changed. None is passed over."""
    return [Patch(job.id, job.version, {}) for job in jobs if job]


def reread(context: AppContext, id: str) -> StoredJob | None:
    """Reads a job as it is now, without payloads. None if it is gone."""
    return context.store.get([id], payloads=False).get(id)
