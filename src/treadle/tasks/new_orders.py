"""Puts the jobs that are already queued under a new Ordered limit.

A claim would notice only a ready job that lacks its gate, and by then a later job could have passed it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from treadle.jobs.spec import read_spec
from treadle.limits.rules import LimitSetting
from treadle.model.constants import TASKS
from treadle.stores.protocol import Store
from treadle.stores.types import FINISHED, STATES, Change, Patch, Selection, StoredJob
from treadle.tasks.manifest import TaskManifest

NewOrders = Mapping[str, Sequence[LimitSetting]]  # by the name of a LIMITS record

_PAGE = 200  # jobs in one read and one write
_UNFINISHED = [state for state in STATES if state not in FINISHED]


def order_queued_jobs(store: Store, orders: NewOrders, own: Mapping[str, TaskManifest]) -> None:
    """Has unfinished jobs join these limits' gates, oldest first. Any number of processes may run it at once.

    `own` has manifests that go before the store's. A job of a task that has neither gets its gate when it is claimed.
    """

    @cache
    def manifest_of(task: str) -> TaskManifest | None:
        return own.get(task) or TaskManifest.load(store.lookup([(TASKS, task)])[0])

    def lacking(job: StoredJob) -> list[LimitSetting]:
        limits = *orders.get(f"task:{job.task}", ()), *orders.get(f"queue:{job.queue}", ())
        gates = [f"{each.gate}#" for each in job.ordered_gates]
        return [limit for limit in limits if not any(gate.startswith(f"{limit['name']}#") for gate in gates)]

    def joining(job: StoredJob) -> Patch | None:
        if job.state in FINISHED or not (manifest := manifest_of(job.task)):
            return None
        try:
            gates = manifest.key_maker(lacking(job), read_spec(job.spec).meta)(job.args).ordered_gates
        except (ValueError, TypeError, RecursionError):
            return None  # the job will fail for its arguments
        new = tuple({each.gate: each for each in gates}.values())
        return Patch(job.id, job.version, {"ordered_gates": job.ordered_gates + new}) if new else None

    ids: dict[int, str] = {}
    for scope, _, name in (owner.partition(":") for owner in orders):
        selection = Selection(task=name) if scope == "task" else Selection(queue=name)
        before = None
        while jobs := store.page(selection._replace(states=_UNFINISHED), before, _PAGE, payloads=False):
            ids |= {job.seq: job.id for job in jobs if lacking(job)}
            before = jobs[-1].seq
    _patch_in_order(store, [ids[seq] for seq in sorted(ids)], joining)


def _patch_in_order(store: Store, ids: Sequence[str], decide: Callable[[StoredJob], Patch | None]) -> None:
    done, limit = 0, _PAGE
    while page := ids[done : done + limit]:
        found = store.get(page)
        patches = [patch for id in page if id in found and (patch := decide(found[id]))]
        if patches and store.apply(Change(patches)) is None:
            limit = max(limit // 2, 1)  # fewer next time, or busy jobs could keep every write from landing
        else:
            done, limit = done + len(page), min(limit * 2, _PAGE)
