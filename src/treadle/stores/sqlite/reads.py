"""Reading jobs, records and statistics."""

import json
from collections.abc import Sequence

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.statements import Row, Sql
from treadle.stores.sqlite.transitions import ordered_gates_of
from treadle.stores.types import (
    SECOND,
    STATES,
    Gate,
    Lane,
    MetricBucket,
    Micros,
    Selection,
    Snapshot,
    StoredJob,
    Totals,
)

MAX_PAGE_CHARS = 16 << 20  # characters of payload at which a page stops
PAGE_STEP = 16  # jobs read between checks of that size

_PAST_EVERY_SEQ = 2**63 - 1


def jobs_at(sql: Sql, seqs: Sequence[int], *, payloads: bool) -> list[StoredJob]:
    """Reads the jobs with these seqs, in that order."""
    if not seqs:
        return []
    return [
        _stored_job(row)
        for row in sql.run("jobs_with_payloads" if payloads else "jobs_without_payloads", to_json(seqs))
    ]


def _stored_job(row: Row) -> StoredJob:
    """Decodes a row that has the fields of `StoredJob` in order, with flags as numbers and lists as JSON."""
    *unchanged, has_followup, needs_followup, parked_on, keys, ordered_gates, args, result, needs = row
    keys = tuple(map(tuple, json.loads(keys))) if keys else ()
    ordered_gates = ordered_gates_of(ordered_gates)
    needs = tuple(json.loads(needs)) if needs else ()
    return StoredJob._make(
        (*unchanged, bool(has_followup), bool(needs_followup), parked_on, keys, ordered_gates, args, result, needs)
    )


def get(sql: Sql, ids: Sequence[str], *, payloads: bool) -> dict[str, StoredJob]:
    return {job.id: job for job in jobs_at(sql, sql.json("seqs_of", to_json(list(ids))), payloads=payloads)}


def page(sql: Sql, selection: Selection, before: int | None, limit: int, *, payloads: bool) -> list[StoredJob]:
    seqs = _select(sql, selection, _PAST_EVERY_SEQ if before is None else before, limit)
    if not payloads:
        return jobs_at(sql, seqs, payloads=False)
    jobs: list[StoredJob] = []
    size = 0
    while len(jobs) < len(seqs) and size < MAX_PAGE_CHARS:
        step = jobs_at(sql, seqs[len(jobs) : len(jobs) + PAGE_STEP], payloads=True)
        size += sum(len(job.args) + len(job.result or "") for job in step)
        jobs += step
    return jobs


def _select(sql: Sql, selection: Selection, before: int, limit: int) -> list[int]:
    if selection == Selection():
        return sql.column("page_of_all", before, limit)
    seqs = []
    for state in set(STATES if selection.states is None else selection.states):
        statement = "page_of_running" if state == "running" else "page_of_state"
        seqs += sql.column(statement, selection.task, selection.queue, state, before, limit)
        if state in ("ready", "completed"):
            seqs += sql.column(f"page_of_direct_{state}", selection.task, selection.queue, before, limit)
    return sorted(seqs, reverse=True)[:limit]


def lookup(sql: Sql, keys: Sequence[tuple[str, str]]) -> list[str | None]:
    return sql.column("lookup", to_json(list(keys)))


def records(sql: Sql, scope: str, prefix: str, after: str, limit: int) -> dict[str, str]:
    rows = sql.run("records", scope, max(prefix, after), after, prefix, limit)
    return {name: value for name, value in rows}  # noqa: C416 (a row is not typed as a pair)


def stats(sql: Sql, now: Micros, span: Micros, step: Micros) -> Snapshot:
    lanes = [
        Lane(queue, task, dict(zip(STATES, counts, strict=False)), _totals(counts[len(STATES) :]), ready_since)
        for queue, task, ready_since, *counts in sql.run("lanes")
    ]
    seconds = max(step // SECOND, 1)
    rows = sql.run("buckets", seconds, (now - span) // SECOND) if span else ()
    buckets = [MetricBucket(queue, number * seconds * SECOND, _totals(totals)) for queue, number, *totals in rows]
    return Snapshot(now, lanes, buckets, needs_followup=bool(sql.run("jobs_needing_followup", 1)))


def _totals(sums: Row) -> Totals:
    return Totals._make(map(int, sums))  # a sum past 64 bits is a float in SQLite


def gates(sql: Sql, names: Sequence[str] | None, limit: int) -> list[Gate]:
    wanted = sql.column("fullest_gates", limit) if names is None else list(names)
    return [Gate._make(row) for row in sql.run("named_gates", to_json(wanted))]
