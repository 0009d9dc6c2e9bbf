"""Recording how attempts ended."""

from collections.abc import Sequence
from typing import Any

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.counts import COMPLETIONS, RUN_TIME
from treadle.stores.sqlite.gates import gate_names
from treadle.stores.sqlite.transaction import MAX_INLINE_CHARS, Transaction
from treadle.stores.sqlite.transitions import flag_followup, line_up, move
from treadle.stores.types import Outcome, State


def settle(tx: Transaction, outcomes: Sequence[Outcome]) -> dict[tuple[str, str], State | None]:
    """Records the outcomes, and returns those that did not land as written, as `ExchangeReply.overruled` has them."""
    overruled: dict[tuple[str, str], State | None] = {}
    for outcome in _complete_plain(tx, outcomes):
        job = tx.load(outcome.id)
        if job is None or job.token != outcome.token:
            overruled[outcome.id, outcome.token] = None
        elif job.state != "running":
            overruled[outcome.id, outcome.token] = job.outcome
        elif job.request is not None:
            overruled[outcome.id, outcome.token] = job.outcome = "failed" if job.request == "fail" else "cancelled"
            move(tx, job, job.outcome)
            if job.request == "remove":
                flag_followup(tx, job)
            else:
                job.request = None
            tx.save(job)
        else:
            job.outcome = outcome.state
            job.attempt -= outcome.refund
            move(tx, job, outcome.state)
            if outcome.state == "waiting":
                flag_followup(tx, job)
            elif outcome.state in ("retrying", "scheduled"):
                job.run_at = tx.now + outcome.delay
            line_up(tx, job)
            tx.save(job, result=outcome.result, **({} if outcome.errors is None else {"errors": outcome.errors}))
    return overruled


def settle_unless_overruled(tx: Transaction, outcome: Outcome, progress: str | None) -> bool:
    """Records the outcome and any progress, or writes nothing and returns False if the outcome would be overruled."""
    job = tx.load(outcome.id)
    if job is None or (job.state, job.token, job.request) != ("running", outcome.token, None):
        return False
    if progress is not None:
        tx.sql.run("write_progress", progress, outcome.id, outcome.token)
    return not settle(tx, [outcome])


def _complete_plain(tx: Transaction, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The fast path: records as one set the plain outcomes that call for no follow-up. Returns the others."""
    running = tx.sql.json("plain_running", to_json([outcome.id for outcome in outcomes]))
    now, tallies = tx.now, tx.counts.tallies
    results: dict[int, str | None] = {}
    holdings: dict[int, list[Any]] = {}
    others = []
    for outcome in outcomes:
        result = outcome.result
        seq, held_under, lane, started_at, holding = running.pop(outcome.id, (0, None, 0, 0, None))
        if held_under != outcome.token or not outcome.is_plain or (result and len(result) > MAX_INLINE_CHARS):
            others.append(outcome)
            continue
        results[seq] = result
        tally = tallies[lane]
        tally[COMPLETIONS] += 1
        tally[RUN_TIME] += now - started_at
        if holding:
            holdings[seq] = holding
    distinct = set(results.values())
    if len(distinct) == 1:  # most tasks return nothing, and this statement needs no join
        tx.sql.run("complete_with_same_result", now, now, distinct.pop(), to_json(list(results)))
    elif results:
        tx.sql.run("complete_each", now, now, to_json(results))
    if holdings:
        _release_completed(tx, holdings)
    return others


def _release_completed(tx: Transaction, holdings: dict[int, list[Any]]) -> None:
    """Releases what completed jobs held. By seq, each has its permits, and flags for a dedupe key and ordered gates."""
    if held := [permits for permits, _, _ in holdings.values() if permits]:
        tx.gates.give_back(gate_names("\n".join(held)))
    deduped = [seq for seq, (_, has_key, _) in holdings.items() if has_key]
    if deduped and tx.sql.changes("free_keys_at_finish", to_json(deduped)) < len(deduped):
        tx.sql.run("keep_for_timed_keys", to_json(deduped))
    if ordered := [seq for seq, (_, _, is_ordered) in holdings.items() if is_ordered]:
        tx.gates.leave_all_ordered_gates(ordered)
