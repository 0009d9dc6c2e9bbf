"""What must hold between two of an operator's actions. Each promise is judged from the handlers' logs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, combinations

from .journal import Run
from .releases import SHARED_SLOTS, TOKEN_PERIOD, TOKENS

_FIELDS = {"tenant": 0, "region": 1, "tokens": 1}  # where each is in a run's note


def value(run: Run, name: str) -> str:
    return run.note.split(",")[_FIELDS[name]]


def peaks(runs: list[Run], per: str) -> dict[str, int]:
    """The most of these runs that were under way at once, for each value of a parameter."""
    changes = defaultdict(list)
    for run in runs:
        if run.ended:
            changes[value(run, per)] += [(run.began, 1), (run.ended, -1)]
    return {key: max(accumulate(change for _, change in sorted(each))) for key, each in changes.items()}


@dataclass(kw_only=True)
class Promise:
    """It governs the runs of a task that were claimed after `since`, and began before `until`."""

    check: str  # the name under which a breach is reported
    task: str
    queue: str | None = None
    since: float = 0
    until: float = math.inf
    in_flight: set[str] = field(default_factory=set)  # claimed before `since`, though a handler may begin later

    def governed(self, runs: Mapping[str, Run]) -> list[Run]:
        """Picks them from each job's run, in the order that they began."""
        found = [
            run
            for id, run in runs.items()
            if run.task == self.task and self.queue in (None, run.queue)
            if self.since <= run.began < self.until and id not in self.in_flight
        ]
        return sorted(found, key=lambda run: run.began)

    def breaches(self, runs: list[Run]) -> Iterator[str]:
        raise NotImplementedError


@dataclass(kw_only=True)
class AtOnce(Promise):
    """At most `most` jobs of a key run at once, or as many as its override says. A pause is an override of 0."""

    per: str
    most: float
    overrides: Mapping[str, int] = field(default_factory=dict)

    def breaches(self, runs: list[Run]) -> Iterator[str]:
        for key, peak in peaks(runs, self.per).items():
            if peak > (most := self.overrides.get(key, self.most)):
                yield f"{peak} jobs of {self.per} {key} ran at once under a limit of {most}, after {self.since}"


@dataclass(kw_only=True)
class Budget(Promise):
    """No tenant has spent more tokens than the periods that have begun allow.

    A handler may begin any time after its claim, so the periods are counted from `since`, which no claim precedes.
    """

    def breaches(self, runs: list[Run]) -> Iterator[str]:
        spent: Counter[str] = Counter()
        for run in runs:
            spent[tenant := value(run, "tenant")] += int(value(run, "tokens"))
            if spent[tenant] > TOKENS * (1 + (run.began - self.since) // TOKEN_PERIOD):
                yield f"tenant {tenant} spent {spent[tenant]} tokens in {run.began - self.since:.3f} s"


@dataclass(kw_only=True)
class Shares(Promise):
    """Over any stretch in which two tenants both have work, each gets starts in proportion to its weight."""

    weights: Mapping[str, int]
    lost_turns: int = 0  # claims whose runs were not recorded, because of a fault

    def breaches(self, runs: list[Run]) -> Iterator[str]:
        # A turn for each tenant, and one at either end for each job that may begin out of the order of claims.
        slack = 2 + 2 * SHARED_SLOTS + self.lost_turns
        last = {run.note: run.began for run in runs}
        for one, other in combinations(self.weights, 2):
            steps = {one: 1 / self.weights[one], other: -1 / self.weights[other]}
            both_until = min(last.get(one, 0), last.get(other, 0))
            leads = [0, *accumulate(steps.get(run.note, 0) for run in runs if run.began <= both_until)]
            if (gap := max(leads) - min(leads)) > slack:
                yield f"tenants {one} and {other} drifted {gap} turns apart, after {self.since}"
