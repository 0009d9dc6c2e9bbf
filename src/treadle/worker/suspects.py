"""Finds the job that crashes its process, among those that were lost with it.

The jobs that one crash lost run again only with each other, in quarters, and so on until the cause is alone. All that
this needs is in each job's stored errors, so any worker carries on from where another left off.
"""

import re
from collections.abc import Hashable, Sequence
from math import ceil
from typing import NamedTuple

from treadle.jobs import outcomes
from treadle.jobs.spec import read_spec
from treadle.model.constants import WORKER_LOST
from treadle.model.words import counted
from treadle.stores.types import Claim, Micros, Outcome

_PARTS = 4  # halves would take seven rounds to find one job in a hundred, and quarters take four
_CRASH = re.compile(r"Its process .*, with (\d+) jobs?\.")


class Group(NamedTuple):
    """Which jobs may share a process: up to `size` of those that have an equal group."""

    crash: Hashable
    size: int


ALONE = Group(None, 1)


def suspect_group(claim: Claim) -> Group | None:
    """The group of a job that may be what crashes its process, or None for any other job.

    A lost lease seldom is a job's doing. It counts only the second time, or if the job has no more attempts to lose.
    """
    if claim.errors is None or WORKER_LOST not in claim.errors:
        return None
    errors = outcomes.read_errors(claim.errors)
    losses = [each for each in errors if each.type == WORKER_LOST]
    if not losses:
        return None
    latest = losses[-1]
    is_at_risk = len(losses) >= 2 or claim.attempt >= read_spec(claim.spec).attempts
    if (crash := _CRASH.fullmatch(latest.message)) and (is_at_risk or latest is errors[-1]):
        return Group((latest.at, latest.message), max(ceil(int(crash[1]) / _PARTS), 1))
    return ALONE if is_at_risk else None


def crash_outcomes(claims: Sequence[Claim], now: Micros, cause_of_death: str) -> list[Outcome]:
    """The outcomes of all the jobs that a process had when it died."""
    message = f"Its process {cause_of_death}, with {counted(len(claims))}."
    ended = []
    for claim in claims:
        outcome = outcomes.crashed(claim, now, message)
        # A crash that may be another job's spends at most one attempt, and never the last.
        is_spared = len(claims) > 1 and (outcome.state == "failed" or suspect_group(claim))
        if is_spared and read_spec(claim.spec).attempts > 1:
            outcome = outcomes.unstarted(claim)._replace(errors=outcome.errors)
        ended.append(outcome)
    return ended
