"""A ready job as a claim reads it."""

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
