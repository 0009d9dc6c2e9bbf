"""A ready job as a claim reads it.

A job is *direct* if it was ready when it was stored, with priority 0 and no keys or ordered gates, and has since only
started and completed. A lane's direct jobs start in order of seq, so one number, the lane's *head*, divides those that
have started from those that are ready. Their index, ns_direct, is therefore not written by a claim or a completion.
Any other ready job that is not parked is in the ready index.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from treadle.stores.types import Micros

Candidate = list[Any]  # as `candidate` in exchange.sql lists it; candidates sort in claim order


class JobConstraints(NamedTuple):
    """The stored columns of a job that may keep it from starting, or add work to its start."""

    expires_at: Micros | None = None
    woken_from: str | None = None
    dedupe: str | None = None
    keys: str | None = None
    ordered_gates: str | None = None
    line: str | None = None
    fair_line: str | None = None
    next_in_line: int | None = None  # no job behind this one in its line has a lower seq; None means that there is none


NO_CONSTRAINTS = JobConstraints()
to_constraints: Callable[[Iterable[Any]], JobConstraints] = partial(tuple.__new__, JobConstraints)
