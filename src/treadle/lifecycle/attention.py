"""Acts on jobs that a store has marked as needing attention. Any process may, and a repeat is harmless."""

from collections.abc import Sequence

from treadle.lifecycle.site import Site
from treadle.model.records import FINISHED, Change, Patch, StoredJob


def attend(site: Site, jobs: Sequence[StoredJob]) -> None:
    """A job that changed meanwhile keeps its mark, and the next sweep brings it back."""
    for job in jobs:
        removed = job.request == "remove" and job.state in FINISHED
        site.store.apply(Change([Patch(job.id, job.version, None if removed else {"attention": False})]))
