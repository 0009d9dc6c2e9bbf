"""Values from the forms that the stored functions return."""

from collections.abc import Sequence
from itertools import cycle, repeat
from typing import Any

from treadle.model.errors import JobIdTaken, JobNotFound, QueueFull
from treadle.stores.types import (
    Claim,
    Enqueued,
    HeldKey,
    Lane,
    MetricBucket,
    NewJob,
    OrderedGate,
    Retention,
    Snapshot,
    StoredJob,
    SweepResult,
    Totals,
    WholeJob,
    to_claim,
    to_enqueued,
)

_REFUSALS: dict[str, Any] = {"taken": JobIdTaken.of, "missing": JobNotFound.of, "full": QueueFull.of}
_NO_SUMS = (0, 0, 0)
_KEYS, _ORDERED_GATES, _NEEDS = map(StoredJob._fields.index, ("keys", "ordered_gates", "needs"))


def enqueued(reply: dict[str, Any], jobs: Sequence[NewJob]) -> list[Enqueued]:
    """Reads the reply of `try_change` for these jobs, and raises the error for a refusal."""
    if "refused" in reply:
        reason, *details = reply["refused"]
        raise _REFUSALS[reason](*details)
    results = [to_enqueued((job.id, True)) for job in jobs]
    for position, id in reply["absorbed"]:
        results[position] = Enqueued(id, False)
    return results


def claims(batches: list[list[list[Any]]], token: str) -> list[Claim]:
    """Reads an exchange's claims, which come as a list for each field. Large arguments are None, to be read apart."""
    found: list[Claim] = []
    for ids, *fields in batches:  # a value that all the jobs share may stand once
        found += map(to_claim, zip(ids, repeat(token), *map(cycle, fields)))
    return found


def stored_jobs(rows: list[list[Any]]) -> list[StoredJob]:
    """Reads the rows of `jobs_as_json`, each of which has the fields of `StoredJob` in order."""
    for row in rows:
        row[_KEYS] = tuple(map(tuple, row[_KEYS] or ()))
        row[_ORDERED_GATES] = tuple(map(OrderedGate._make, row[_ORDERED_GATES] or ()))
        row[_NEEDS] = tuple(row[_NEEDS] or ())
    return list(map(StoredJob._make, rows))


def whole_jobs(reply: list[list[Any]]) -> list[WholeJob]:
    """Reads the reply of `entry_dump_jobs`."""
    rows, extras = reply
    return [
        WholeJob(job, Retention._make(keep), held_key and HeldKey._make(held_key), places or {}, records or {})
        for job, (keep, held_key, places, records) in zip(stored_jobs(rows), extras, strict=True)
    ]


def sweep_result(reply: list[Any]) -> SweepResult:
    """Reads the reply of `entry_sweep`."""
    now, needs_followup, expired, lost, more = reply
    return SweepResult(now, stored_jobs(needs_followup), stored_jobs(expired), stored_jobs(lost), more)


def snapshot(reply: list[Any]) -> Snapshot:
    """Reads the reply of `entry_stats`, without its last item."""
    now, lanes, buckets, needs_followup = reply
    return Snapshot(
        now,
        [
            Lane(queue, task, {state: jobs for state, (jobs, _, _) in sums.items() if jobs}, _totals(sums), ready_since)
            for queue, task, sums, ready_since in lanes
        ],
        [MetricBucket(queue, at, _totals(sums)) for queue, at, sums in buckets],
        needs_followup,
    )


def _totals(sums: dict[str, list[int]]) -> Totals:
    """Reads totals from {state: [jobs in it, jobs that entered it, their elapsed time]}."""
    _, started, wait_time = sums.get("running", _NO_SUMS)
    _, completed, run_time = sums.get("completed", _NO_SUMS)
    _, failed, _ = sums.get("failed", _NO_SUMS)
    return Totals(started, completed, failed, run_time, wait_time)
