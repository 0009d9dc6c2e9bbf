"""Applying patches and records, all or none."""

from collections.abc import Sequence

from treadle.stores.sqlite.enqueue import enqueue
from treadle.stores.sqlite.limit_changes import follow_limit_changes
from treadle.stores.sqlite.ordered_gates import patch_ordered_gates
from treadle.stores.sqlite.ranks import fair_rule_in
from treadle.stores.sqlite.reads import lookup
from treadle.stores.sqlite.statements import HOLDER_END
from treadle.stores.sqlite.transaction import JobRow, Transaction
from treadle.stores.sqlite.transitions import (
    delete,
    flag_followup,
    json_or_null,
    line_up,
    move,
    set_prune_time,
    unpark,
)
from treadle.stores.types import (
    GATE_PAUSES,
    LIMITS,
    NEEDS_KEYS,
    OVERRIDES,
    Change,
    Enqueued,
    Expect,
    Fields,
    Put,
)


class StaleChange(Exception):
    """The change was made from an old read. The caller must roll back."""


def apply(tx: Transaction, change: Change) -> list[Enqueued]:
    """Writes a change's patches, records and jobs, or raises StaleChange."""
    for id, token in change.held.items():
        job = tx.load(id)
        if job is None or job.state != "running" or job.token != token:
            raise StaleChange
    for patch in change.patches:
        job = tx.load(patch.id)  # only now, since an earlier patch may have unparked it
        if job is None or job.version != patch.version:
            raise StaleChange
        if patch.fields is None:
            delete(tx, job)
        elif patch.fields:
            _patch(tx, job, patch.fields)
    if change.puts:
        put_records(tx, change.puts)
    tx.signal = bool(change.patches or (change.puts and not change.held))
    return enqueue(tx, change.jobs)


def _patch(tx: Transaction, job: JobRow, fields: Fields) -> None:
    job.run_at = fields.get("run_at", job.run_at)
    job.attempt = fields.get("attempt", job.attempt)
    job.request = fields.get("request", job.request)
    job.has_followup = fields.get("has_followup", job.has_followup)
    if "holder" in fields and job.state == "running":
        job.holder = fields["holder"]
    if "keep" in fields:
        job.keep_completed, job.keep_cancelled, job.keep_failed = fields["keep"]
        set_prune_time(tx, job)
    if (renamed := fields.get("dedupe_key")) and tx.sql.value("rename_key", renamed[1], renamed[0], job.seq):
        job.dedupe = renamed[1]
    if "keys" in fields:
        job.keys = json_or_null(fields["keys"])
    if "keys" in fields or (job.parked_on == NEEDS_KEYS and ("queue" in fields or "state" in fields)):
        unpark(tx, job)
    if "ordered_gates" in fields:
        patch_ordered_gates(tx, job, fields["ordered_gates"])
    if "queue" in fields:
        _change_queue(tx, job, fields["queue"])
    if fields.get("state", job.state) != job.state:
        if job.state == "running":
            job.token = None
        move(tx, job, fields["state"])
    if fields.get("needs_followup"):
        flag_followup(tx, job)
    elif "needs_followup" in fields:
        job.followup_since = None
    payloads = {name: value for name, value in fields.items() if name in ("spec", "result", "errors", "progress")}
    if "holder" in fields and job.holder:
        payloads["holder_end"] = job.holder[-HOLDER_END:]
    if "args" in fields:
        payloads["args"] = tx.replace_args(job.seq, fields["args"])
    line_up(tx, job)
    tx.save(job, **payloads)


def _change_queue(tx: Transaction, job: JobRow, queue: str) -> None:
    lane = tx.lane(queue, tx.sql.value("lane_task", job.lane))
    if lane != job.lane:
        unpark(tx, job)
        tx.counts.deltas[job.lane][job.state] -= 1
        tx.counts.deltas[lane][job.state] += 1
        job.lane = lane


def put_records(tx: Transaction, puts: Sequence[Put]) -> None:
    """Writes records, or raises StaleChange."""
    limit_changes = []
    for put, current in zip(puts, lookup(tx.sql, [(put.scope, put.name) for put in puts]), strict=True):
        if put.expect is not Expect.ANYTHING and put.expect != current:
            raise StaleChange
        if put.value == current:
            continue
        if put.scope in (LIMITS, OVERRIDES, GATE_PAUSES):
            limit_changes.append(put)
        if put.scope == LIMITS and fair_rule_in(current) not in (None, fair_rule_in(put.value)):
            tx.sql.run("clear_ranks", put.name)
        if put.value is None:
            tx.sql.run("delete_record", put.scope, put.name)
        else:
            tx.sql.run("put_record", put.scope, put.name, put.value)
    if limit_changes:
        follow_limit_changes(tx, limit_changes)
