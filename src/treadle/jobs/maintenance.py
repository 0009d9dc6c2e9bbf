"""Maintenance, the work that belongs to no attempt: recovery, expiry, follow-up and pruning."""

from collections.abc import Callable, Mapping
from functools import partial

from treadle.context import AppContext
from treadle.jobs.clock_watch import SMALLEST_STEP, ClockWatch
from treadle.jobs.controls import carry_out_stop
from treadle.jobs.history_merge import merge_history
from treadle.jobs.observers import OBSERVED, observe_error
from treadle.jobs.outcomes import LEASE_RAN_OUT, OUTCOME_LOST, add_error, crashed
from treadle.jobs.roster import note_recovered
from treadle.jobs.updates import update_with_retry
from treadle.jobs.workers import parse_worker
from treadle.limits.pauses import delete_ended_pauses
from treadle.model.constants import FETCHER_PREFIX
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import SECOND, Fields, LeaseOwner, Micros, Patch, StoredJob, SweepResult
from treadle.workflows.resolver import run_followups

_SWEEP_LIMIT = 500
_MAX_ROUNDS = 200


def run_maintenance(
    context: AppContext, trusts_leases: Callable[[], bool], watch: ClockWatch | None = None, *, prune: bool = True
) -> SweepResult:
    """Runs one round of maintenance, and returns what it dealt with.

    It recovers lost jobs only while `trusts_leases()` says that a lease which ran out means a dead worker, and not an
    outage of the store. For a worker's jobs, `watch` must also have seen the store's clock run steadily.
    """
    watch = watch or ClockWatch(context)
    swept = watch.sweep(_SWEEP_LIMIT, recover=trusts_leases(), prune=prune)
    # Asked again, since the sweep itself may have waited out an outage.
    lost = [job for job in swept.lost if watch.was_steady or _is_fetched(job)] if trusts_leases() else []
    _recover(context, lost, swept.now, LEASE_RAN_OUT)
    update_with_retry(context, swept.expired, partial(_expire, now=swept.now))
    run_followups(context, swept.needs_followup, swept.now)
    has_more = [_run_step(context, step) for step in context.maintenance_steps] if prune else []
    return swept._replace(lost=lost, more=swept.more or any(has_more))


def _run_step(context: AppContext, step: Callable[[], bool]) -> bool:
    """Runs an extension's step. Its fault is only reported, so that it cannot hold up schedules or other steps."""
    try:
        return step()
    except Exception as error:
        context.report(error)
        return False


def run_maintenance_until_idle(
    context: AppContext, scheduler: Scheduler, trusts_leases: Callable[[], bool] = lambda: True
) -> None:
    """Runs maintenance and schedules until nothing is due, for a caller with no maintenance thread.

    The rounds are bounded, since other processes may keep making work.
    """
    watch = ClockWatch(context)
    first = watch.sweep(_SWEEP_LIMIT, recover=True, prune=False)
    if has_lost_workers := not all(map(_is_fetched, first.lost)):
        watch.wait_until_steady()
    shorten_future_leases(context, first.now)
    delete_ended_pauses(context.store)
    merge_history(context.store)
    for _ in range(_MAX_ROUNDS):
        swept = run_maintenance(context, trusts_leases, watch if has_lost_workers else None)
        if scheduler.tick() > 0 and not (swept.more or swept.lost or swept.expired or swept.needs_followup):
            return


def shorten_future_leases(context: AppContext, now: Micros) -> None:
    """Restarts each worker's lease that was renewed in what is now the future, since the clock has gone back.

    A dead worker would otherwise keep its jobs until the clock caught up. A live one loses nothing. `now` may be old.
    """
    store = context.store
    if later := [record for record in store.workers() if record.seen_at > now + SMALLEST_STEP * SECOND]:
        now = store.now()
        for record in later:
            if record.seen_at > now and (worker := parse_worker(record)):
                store.heartbeat(LeaseOwner(record.id, worker.lease, record.about))


def recover_forgotten(context: AppContext, tokens: Mapping[str, str]) -> None:
    """Recovers the jobs, given by id, that still run under these tokens though their live worker has let go of them."""
    found = context.store.get(list(tokens), payloads=False).values()
    lost = [job for job in found if job.token == tokens[job.id]]
    _recover(context, lost, context.store.now(), OUTCOME_LOST)


def _is_fetched(job: StoredJob) -> bool:
    """Whether `fetch` claimed the job. Nothing renews such a lease, so waiting would show nothing."""
    return (job.holder or "").startswith(FETCHER_PREFIX)


def _recover(context: AppContext, lost: list[StoredJob], now: Micros, cause: str) -> None:
    """Makes lost jobs ready again, or ends those with a stop request or no attempt left."""
    by_id = {job.id: job for job in lost}

    def rerun(job: StoredJob) -> Patch | None:
        if job.state != "running" or (job.holder, job.token) != (by_id[job.id].holder, by_id[job.id].token):
            return None
        if job.request:
            return Patch(job.id, job.version, carry_out_stop(job, job.request))
        outcome = crashed(job, now, cause)
        fields: Fields = {"state": "failed"} if outcome.state == "failed" else {"state": "ready", "run_at": now}
        return Patch(job.id, job.version, fields | {"errors": outcome.errors})

    recovered = [patch.id for patch in update_with_retry(context, lost, rerun)]
    for job in map(by_id.__getitem__, recovered):
        about = {"job_id": job.id, "task": job.task, "attempt": job.attempt, OBSERVED: True}
        observe_error(context.logger, job, crashed(job, now, cause), None)
        context.logger.warning("Job %s of %s lost its worker in attempt %d", job.id, job.task, job.attempt, extra=about)
    context.announce("stalled", recovered)
    if cause == LEASE_RAN_OUT:
        note_recovered(context.store, [by_id[id] for id in recovered])


def _expire(job: StoredJob, now: Micros) -> Patch | None:
    if job.expires_at is None or job.expires_at > now:
        return None
    errors = add_error(job.errors, job.attempt, now, "Expired", "It did not start before it expired.")
    return Patch(job.id, job.version, {"state": "cancelled", "errors": errors})
