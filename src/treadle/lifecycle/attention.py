"""Acts on jobs that a store has marked as needing attention. Any process may, and a repeat is harmless."""

from collections.abc import Sequence

from treadle.lifecycle.revise import Rule, revise
from treadle.lifecycle.site import Site
from treadle.model.records import FINISHED, Change, Patch, StoredJob


def attend(site: Site, jobs: Sequence[StoredJob]) -> None:
    """A job that changed meanwhile keeps its mark, and the next sweep brings it back."""
    for job in jobs:
        removed = job.request == "remove" and job.state in FINISHED
        site.store.apply(Change([Patch(job.id, job.version, None if removed else {"attention": False})]))


def control(site: Site, jobs: Sequence[StoredJob], rule: Rule) -> int:
    """Applies a person's action, and what follows from it, with no need of a worker. Returns how many changed."""
    landed = revise(site, jobs, rule)
    watched = {job.id for job in jobs if job.watched or job.attention}
    if touched := [patch.id for patch in landed if patch.id in watched]:
        attend(site, [job for job in site.store.get(touched, payloads=False).values() if job.attention])
    return len(landed)
