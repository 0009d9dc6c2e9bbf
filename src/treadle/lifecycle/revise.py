"""Changes jobs with no lock and no leader: decide from what was read, and decide again if that went stale."""

from collections.abc import Callable, Sequence

from treadle.lifecycle.site import Site
from treadle.model.records import FULL_LOAD, Change, Patch, StoredJob

Rule = Callable[[StoredJob], Patch | None]


def revise(site: Site, jobs: Sequence[StoredJob], rule: Rule) -> list[Patch]:
    """Applies the rule's patch to each job that it gives one for, and returns the patches that landed."""
    landed: list[Patch] = []
    groups = [jobs]
    while groups:
        patches, rest = _one_load(groups.pop(), rule)
        if rest:
            groups.append(rest)
        if not patches:
            continue
        if commit(site, Change(patches)):
            landed += patches
            continue
        found = site.store.get([patch.id for patch in patches], payloads=False)
        fresh = [found[patch.id] for patch in patches if patch.id in found]
        # In halves, or one busy job would keep all the others from landing.
        groups += [fresh[len(fresh) // 2 :], fresh[: len(fresh) // 2]]
    return landed


def _one_load(jobs: Sequence[StoredJob], rule: Rule) -> tuple[list[Patch], Sequence[StoredJob]]:
    """The patches that fit one write, and the jobs that are left."""
    patches, size = [], 0
    for done, job in enumerate(jobs, 1):
        if patch := rule(job):
            patches.append(patch)
            if (size := size + len(patch.fields.get("args", "") if patch.fields else "")) >= FULL_LOAD:
                return patches, jobs[done:]
    return patches, ()


def commit(site: Site, change: Change) -> bool:
    """Applies it and tells the listeners. False if it was stale."""
    if (made := site.store.apply(change)) is None:
        return False
    for state in "failed", "cancelled":
        site.announce(state, [each.id for each in change.patches if each.fields and each.fields.get("state") == state])
    site.announce("enqueued", [each.id for each in made if each.created])
    return True
