"""Sealing a namespace, dumping what it holds, and restoring what another store dumped."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter

from treadle.model.errors import IncompatibleStore
from treadle.model.stored import to_text
from treadle.stores.encoding import to_json
from treadle.stores.sqlite import schema
from treadle.stores.sqlite.changes import put_records
from treadle.stores.sqlite.lines import Position
from treadle.stores.sqlite.reads import MAX_PAGE_CHARS, PAGE_STEP, jobs_at, lookup
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.sqlite.transitions import json_or_null, prune_time, take_position
from treadle.stores.types import (
    Contents,
    HeldKey,
    Micros,
    Put,
    RateState,
    Record,
    Retention,
    Seal,
    WholeJob,
    job_scope,
)

MAX_PAGE_STARTS = 100_000  # past starts at which a page of rates stops

# The first columns of `restore_job`.
_stored_as_they_are = attrgetter(
    *("id", "seq", "version", "state", "priority", "spec", "attempt", "errors", "progress", "enqueued_at", "run_at"),
    *("started_at", "finished_at", "expires_at", "holder", "token", "request", "has_followup", "result"),
)


def set_seal(tx: Transaction, seal: Seal | None) -> None:
    """Sets or lifts the seal. Holding the write lock, it comes after every write that was open."""
    schema.check_current(tx.sql, tx.where)
    tx.sql.run("set_seal", None if seal is None else to_text(seal))
    tx.signal = True


def dump_jobs(sql: Sql, now: Micros, after: int, limit: int) -> list[WholeJob]:
    seqs = sql.column("seqs_after", after, limit)
    page: list[WholeJob] = []
    size = 0
    while len(page) < len(seqs) and size < MAX_PAGE_CHARS:
        step = _whole_jobs(sql, now, seqs[len(page) : len(page) + PAGE_STEP])
        size += sum(map(_size, step))
        page += step
    return page


def _whole_jobs(sql: Sql, now: Micros, seqs: Sequence[int]) -> list[WholeJob]:
    jobs = jobs_at(sql, seqs, payloads=True)
    records: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for scope, name, value in sql.run("records_of_scopes", to_json([job_scope(job.id) for job in jobs])):
        records[scope][name] = value
    return [
        WholeJob(
            job,
            Retention(*keep),
            None if key is None else HeldKey(key, frees),
            json.loads(places),
            records[job_scope(job.id)],
        )
        for job, (*keep, key, frees, places) in zip(jobs, sql.run("belongings", to_json(seqs), now), strict=True)
    ]


def _size(whole: WholeJob) -> int:
    job = whole.job
    return sum(len(text) for text in (job.args, job.spec, job.result, job.errors, *whole.records.values()) if text)


def dump_records(sql: Sql, after: tuple[str, str] | None, limit: int) -> list[Record]:
    keys, size = [], 0
    for scope, name, length in sql.run("record_sizes", *(after or ("", "")), *(after or (None, None)), limit):
        keys.append((scope, name))
        size += length
        if size >= MAX_PAGE_CHARS:
            break
    return [Record._make((*key, value)) for key, value in zip(keys, lookup(sql, keys), strict=True)]


def dump_rates(sql: Sql, now: Micros, after: str, limit: int) -> list[RateState]:
    page, size = [], 0
    for gate, drawn, drawn_at, idle_at in sql.run("rate_gates", after, now, limit):
        starts = sql.run("past_starts", gate)
        costs = tuple(cost for _, cost in starts) if any(cost != 1 for _, cost in starts) else ()
        page.append(RateState(gate, [at for at, _ in starts], drawn, drawn_at, idle_at, costs))
        size += len(page[-1].starts)
        if size >= MAX_PAGE_STARTS:
            break
    return page


def restore(tx: Transaction, contents: Contents) -> None:
    """Writes the contents, whatever the seal. If it raises, the caller must roll back."""
    schema.check_current(tx.sql, tx.where)
    put_records(tx, [Put(*record) for record in contents.records])
    for rate in contents.rates:
        _restore_rate(tx, rate)
    for lane in contents.lanes:
        tx.sql.run("restore_totals", to_text(lane.totals), tx.lane(lane.queue, lane.task))
    _restore_jobs(tx, contents.jobs)
    tx.signal = True


def _restore_rate(tx: Transaction, rate: RateState) -> None:
    gate = tx.gates[rate.gate]
    tx.sql.run_rows("forget_starts", [(rate.gate, gate.starts)])
    costs = rate.costs or [1] * len(rate.starts)
    tx.sql.run("restore_starts", rate.gate, to_json(list(zip(accumulate(costs), rate.starts, costs, strict=True))))
    gate.starts, gate.drawn, gate.drawn_at, gate.idle_at = sum(costs), rate.drawn, rate.drawn_at, rate.idle_at


def _restore_jobs(tx: Transaction, jobs: Sequence[WholeJob]) -> None:
    stored = set(tx.sql.column("stored_ids", to_json([whole.job.id for whole in jobs])))
    highest = 0
    for whole in jobs:
        if whole.job.id in stored:
            continue
        stored.add(whole.job.id)
        highest = max(highest, whole.job.seq, *whole.places.values())
        try:
            _restore_job(tx, whole)
        except sqlite3.IntegrityError as error:
            raise IncompatibleStore(
                f"Job {whole.job.id!r} cannot be restored, as another job of {tx.where} has its place in the order. "
                "Choose an empty namespace."
            ) from error
    tx.sql.run("raise_seq", highest)


def _restore_job(tx: Transaction, whole: WholeJob) -> None:
    job, keep, held, places, records = whole
    lane = tx.lane(job.queue, job.task)
    key_until = held.frees if held and isinstance(held.frees, int) else None
    prune_at = None if job.finished_at is None else prune_time(job.finished_at, getattr(keep, job.state), key_until)
    if job.needs:
        tx.sql.run("put_needs", job.seq, to_json(job.needs))
    for gate, place in places.items():
        tx.sql.run("restore_place", gate, place, job.seq)
    keys, ordered_gates = json_or_null(job.keys), json_or_null(job.ordered_gates)
    is_ready = job.state == "ready"
    position = take_position(tx, job.seq, lane, job.priority, keys, ordered_gates) if is_ready else Position()
    tx.sql.run(
        "restore_job",
        *_stored_as_they_are(job),
        lane,
        job.enqueued_at if job.needs_followup else None,
        prune_at,
        *keep,
        held.key if held else None,
        keys,
        ordered_gates,
        tx.place_args(job.seq, job.args),
        *position,
    )
    tx.counts.deltas[lane][job.state] += 1
    if held:
        tx.sql.run("take_key", held.key, job.seq, held.frees if key_until is None else None, key_until)
    for name, value in records.items():
        tx.sql.run("put_record", job_scope(job.id), name, value)
