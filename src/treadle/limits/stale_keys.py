"""Makes stored jobs' keys again when a task gets a parameter whose equal values are to make equal keys.

That is so after an upgrade from format 1, whose keys went by spelling, and after a deploy that changes a type.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from treadle.jobs.spec import read_spec
from treadle.limits.dedupe import dedupe_of
from treadle.limits.stored_keys import LaneRules, key_fields, read_lane_rules, rule_names_of
from treadle.model.stored import parsed, to_text
from treadle.stores.protocol import Store
from treadle.stores.types import FINISHED, Change, Fields, Patch, Put, Selection, StoredJob
from treadle.tasks.manifest import QueueRules, TaskManifest, paths_of
from treadle.workflows.links import read_with_payloads

KEY_TYPES = "key types"  # the record scope with the `key_types` that a task's stored keys were made by, by its name
_PAGE = 100  # jobs whose arguments are in memory at once


def renew_stale_keys(store: Store, manifests: Iterable[TaskManifest], queues: Collection[QueueRules]) -> None:
    """Renews the keys of these tasks' jobs, if they were made by other types. Call it once the manifests are stored.

    A task's record is written last, so every process that starts meanwhile does the rest before it claims.
    """
    typed = [manifest for manifest in manifests if _has_typed_keys(manifest, queues)]
    stored = store.lookup([(KEY_TYPES, manifest.task) for manifest in typed]) if typed else []
    for manifest, text in zip(typed, stored, strict=True):
        if text != (current := to_text(manifest.key_types)):
            _renew(store, replace(manifest, key_types=parsed(text, list) or []), manifest)
            store.apply(Change(puts=[Put(KEY_TYPES, manifest.task, current)]))


def _has_typed_keys(manifest: TaskManifest, queues: Collection[QueueRules]) -> bool:
    if not manifest.key_types:
        return False
    dedupe = manifest.settings.get("dedupe")
    if dedupe and dedupe["per"] is None and dedupe["key"] is None:
        return True
    paths = paths_of(dedupe, [*manifest.limits, *(limit for queue in queues for limit in queue.limits)])
    return any(path.partition(".")[0] in manifest.key_types[0] for path in paths)


def _renew(store: Store, old: TaskManifest, new: TaskManifest) -> None:
    """Goes through finished jobs too, since a retry uses their keys again, and a Throttle's key outlasts its job."""
    lane_rules = cache(partial(read_lane_rules, store, new.task))
    before, limit = None, _PAGE
    while page := store.page(Selection(task=new.task), before, limit, payloads=False):
        ids = [job.id for job in page if job.keys or job.ordered_gates or new.settings.get("dedupe")]
        patches = [
            Patch(job.id, job.version, fields)
            for job in read_with_payloads(store, ids).values()
            if (fields := _limit_fields(job, lane_rules(job.queue)) | _dedupe_fields(job, old, new))
        ]
        if patches and store.apply(Change(patches)) is None:
            limit = max(limit // 2, 1)  # fewer next time, or busy jobs could keep every write from landing
        else:
            before, limit = page[-1].seq, min(limit * 2, _PAGE)


def _limit_fields(job: StoredJob, lane: LaneRules) -> Fields:
    """Replaces only the keys that the job has. One that it lacks might come from a placeholder."""
    return key_fields(job, fresh := lane.keys(job), rule_names_of(job) & rule_names_of(fresh))


def _dedupe_fields(job: StoredJob, old: TaskManifest, new: TaskManifest) -> Fields:
    dedupe, meta = new.settings.get("dedupe"), read_spec(job.spec).meta
    if not dedupe or (job.state in FINISHED and isinstance(dedupe["frees"], str)):
        return {}
    with suppress(ValueError, TypeError, LookupError, RecursionError):  # its arguments, or the old types, are corrupt
        before, after = (dedupe_of(new.oldest_name, dedupe, each.read_arguments(job.args), meta) for each in (old, new))
        if before != after:
            return {"dedupe_key": (before.key, after.key)}
    return {}
