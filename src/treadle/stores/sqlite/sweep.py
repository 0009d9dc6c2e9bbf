"""Deleting what is over, and finding the jobs that need the caller's work."""

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.reads import jobs_at
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.sqlite.transitions import erase, ordered_gates_of
from treadle.stores.types import BUCKET_KEEP, SECOND, Micros, StoredJob, SweepResult

PRUNE_BATCH = 1000  # rows of each kind that one sweep deletes


def prune(tx: Transaction) -> bool:
    """Deletes a bounded batch of what is over. True if it stopped at the bound."""
    done = [_prune_jobs(tx), _prune_ranks(tx), _prune_gates(tx)]
    for statement, cutoff in (
        ("prune_keys", tx.now),
        ("prune_lease_owners", tx.now),
        ("prune_buckets", (tx.now - BUCKET_KEEP) // SECOND),
    ):
        done.append(tx.sql.changes(statement, cutoff, PRUNE_BATCH))
    return PRUNE_BATCH in done


def _prune_ranks(tx: Transaction) -> int:
    if names := tx.sql.json("ranks_to_check", tx.now, PRUNE_BATCH):
        for statement in "prune_ranks", "keep_ranks":
            tx.sql.run(statement, to_json(names), tx.now)
    return len(names)


def _prune_gates(tx: Transaction) -> int:
    if names := tx.sql.json("gates_to_check", tx.now, PRUNE_BATCH):
        for statement in "prune_starts", "prune_gates", "keep_gates":
            tx.sql.run(statement, to_json(names), tx.now)
    return len(names)


def _prune_jobs(tx: Transaction) -> int:
    jobs = tx.sql.json("prunable_jobs", tx.now, tx.now, PRUNE_BATCH)
    for seq, _, lane, state, ordered_gates in jobs:
        tx.counts.deltas[lane][state] -= 1
        if state == "failed":  # the others left their ordered gates when they finished
            for ordered in ordered_gates_of(ordered_gates):
                tx.gates.leave_ordered_gate(ordered.gate, seq)
    if jobs:
        erase(tx, [seq for seq, *_ in jobs], [id for _, id, *_ in jobs])
    return len(jobs)


def find_work(sql: Sql, now: Micros, limit: int, *, recover: bool, more: bool) -> SweepResult:
    """Finds the jobs that need follow-up, have expired or are lost."""

    def find(statement: str, *params: object) -> list[StoredJob]:
        return jobs_at(sql, sql.column(statement, *params, limit), payloads=False)

    return SweepResult(
        now, find("jobs_needing_followup"), find("expired_jobs", now), find("lost_jobs", now) if recover else [], more
    )
