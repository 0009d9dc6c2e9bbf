"""The jobs around one job."""

from dataclasses import dataclass
from typing import Any

from treadle.context import AppContext
from treadle.jobs.info import JobInfo
from treadle.stores.types import Selection, StoredJob
from treadle.workflows import links
from treadle.workflows.graph_failures import connected_failures, predecessors

_NEARBY = 200


@dataclass(frozen=True)
class Graph:
    """The jobs that are connected to one job, as dependencies, dependants, parents or children."""

    jobs: list[JobInfo[Any]]  # oldest first
    edges: list[tuple[str, str]]  # from a job to one that needs it, or that it enqueued
    is_whole: bool  # False if it stopped at its limit


def read_graph(context: AppContext, root: StoredJob, limit: int) -> Graph:
    """Reads up to `limit` jobs that are connected to `root`, the nearest first, but not without its failures.

    A completed job keeps no record of its dependants, nor any job of its children. So those are looked for among the
    jobs stored just after `root`, which is where the jobs of one workflow usually are.
    """
    store = context.store
    nearby = store.page(Selection(), root.seq + _NEARBY, _NEARBY - 1)
    found, frontier, is_whole = {root.id: root}, [root], True
    while frontier:
        ids = {job.id for job in frontier}
        linked = [job.id for job in reversed(nearby) if not ids.isdisjoint(predecessors(job))]
        for job in frontier:
            linked += predecessors(job)[:limit]
            if job.has_followup:
                linked += links.linked_ids(store, job.id, limit)
        fresh = [id for id in dict.fromkeys(linked) if id not in found]
        is_whole = is_whole and len(found) + len(fresh) <= limit
        fresh = fresh[: limit - len(found)]
        frontier = list(store.get(fresh).values()) if fresh else []
        found |= {job.id: job for job in frontier}
    if len(found) > 1:
        failed = connected_failures(store, root, {job.id: job for job in nearby} | found)[: max(1, limit // 4)]
        found = {job.id: job for job in (root, *failed)} | found
        is_whole = is_whole and len(found) <= limit
    jobs = sorted(list(found.values())[:limit], key=lambda job: job.seq)
    drawn = {job.id for job in jobs}
    edges = [(id, job.id) for job in jobs for id in predecessors(job) if id in drawn]
    return Graph([JobInfo(job, store=context.store) for job in jobs], edges, is_whole)
