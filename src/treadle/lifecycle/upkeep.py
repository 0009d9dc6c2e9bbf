"""One round of the work that no single job's attempt does: recovery, expiry, attention and pruning."""

import time
from collections.abc import Callable
from functools import partial

from treadle.lifecycle.attention import attend
from treadle.lifecycle.controls import granted
from treadle.lifecycle.revise import revise
from treadle.lifecycle.schedules import Ticker
from treadle.lifecycle.site import Site
from treadle.model.outcomes import add_error, crashed
from treadle.model.records import Fields, Micros, Patch, StoredJob, Swept

_BATCH = 500
_MOST_ROUNDS = 200

FETCHER = "fetch-"  # starts the id of a holder that nothing renews
# One who has just arrived cannot know that an outage has just ended. Live workers report within this many seconds.
NEWCOMER_PATIENCE = 1.0


def keep_up(site: Site, trusts_leases: Callable[[], bool], *, prune: bool = True) -> Swept:
    """Returns what it dealt with."""
    swept = site.store.sweep(_BATCH, recover=trusts_leases(), prune=prune)
    # Asked again, since the sweep itself may have waited out an outage.
    lost = swept.lost if trusts_leases() else []
    _recover(site, lost, swept.now)
    revise(site, swept.expired, partial(_expire, now=swept.now))
    attend(site, swept.attention)
    return swept._replace(lost=lost)


def catch_up(site: Site, ticker: Ticker, trusts_leases: Callable[[], bool] = lambda: True) -> None:
    """For a caller with no thread for upkeep. It is bounded, since other processes may keep making work."""
    if any(not (job.holder or "").startswith(FETCHER) for job in site.store.sweep(_BATCH, prune=False).lost):
        time.sleep(NEWCOMER_PATIENCE)
    for _ in range(_MOST_ROUNDS):
        swept = keep_up(site, trusts_leases)
        if ticker.tick() > 0 and not (swept.more or swept.lost or swept.expired or swept.attention):
            return


def _recover(site: Site, lost: list[StoredJob], now: Micros) -> None:
    by_id = {job.id: job for job in lost}

    def rerun(job: StoredJob) -> Patch | None:
        if job.state != "running" or (job.holder, job.token) != (by_id[job.id].holder, by_id[job.id].token):
            return None
        if job.request:
            return Patch(job.id, job.version, granted(job, job.request))
        outcome = crashed(job, now, "Its worker stopped renewing its lease.")
        fields: Fields = {"state": "failed"} if outcome.state == "failed" else {"state": "ready", "run_at": now}
        return Patch(job.id, job.version, fields | {"errors": outcome.errors})

    recovered = [patch.id for patch in revise(site, lost, rerun)]
    for job in map(by_id.__getitem__, recovered):
        about = {"job_id": job.id, "task": job.task, "attempt": job.attempt}
        site.logger.warning("Job %s of %s lost its worker in attempt %d", job.id, job.task, job.attempt, extra=about)
    site.announce("stalled", recovered)


def _expire(job: StoredJob, now: Micros) -> Patch | None:
    if job.expires_at is None or job.expires_at > now:
        return None
    errors = add_error(job.errors, job.attempt, now, "Expired", "It did not start before it expired.")
    return Patch(job.id, job.version, {"state": "cancelled", "errors": errors})
