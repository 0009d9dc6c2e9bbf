"""Which faults come when. The seed fixes the plan, but not how the processes interleave."""

import random
from collections.abc import Sequence
from typing import NamedTuple

WORKERS = ("worker0", "worker1", "worker2")
PRODUCERS = ("producer0", "producer1")

_PROCESSES = {
    "kill child": 8,
    "kill supervisor": 4,
    "kill producer": 3,
    "freeze child": 10,
    "freeze supervisor": 10,
    "freeze producer": 8,
}
_NETWORK = {"cut": 18, "stall": 10, "drop reply": 25}
WEIGHTS = {
    "sqlite": _PROCESSES,
    "postgres": _PROCESSES | _NETWORK | {"crash server": 3},
    "redis": _PROCESSES | _NETWORK | {"crash server": 3},
    "sentinel": _PROCESSES | {"fail over": 5},  # Sentinel gives clients the primary's own address, so no proxy
}


class Step(NamedTuple):
    at: float  # seconds into the run
    kind: str
    target: str
    leases: float  # how long it lasts, if it is a freeze or a stall


def draw(store: str, seed: int, count: int, seconds: float) -> list[Step]:
    """Every kind comes once before any comes twice, so a short plan has them all."""
    dice = random.Random(f"{store} {seed}")
    weights = WEIGHTS[store]
    kinds = [*weights, *dice.choices(list(weights), list(weights.values()), k=count)][:count]
    steps = []
    for index, kind in enumerate(kinds):
        leases = 2 if index < len(weights) else dice.choice([0.1, 0.2, 0.3, 0.5, 2])
        steps.append(Step(dice.uniform(0.1, 0.9) * seconds, kind, dice.choice(_targets(kind)), leases))
    return sorted(steps)


def draw_for_a_worker(store: str, dice: random.Random) -> Step:
    """A fault to strike now. On SQLite a freeze is short, since it can cost every worker its lease."""
    weights = {kind: weight for kind, weight in WEIGHTS[store].items() if WORKERS[0] in _targets(kind)}
    [kind] = dice.choices(list(weights), list(weights.values()))
    return Step(0, kind, WORKERS[0], dice.choice([0.1, 0.2, 0.3, 0.3 if store == "sqlite" else 2]))


def freezes(count: int, seconds: float) -> list[Step]:
    """One supervisor at a time, so that the others are there to take its jobs."""
    return [Step((n + 0.4) * seconds / count, "freeze supervisor", WORKERS[n % len(WORKERS)], 2) for n in range(count)]


def _targets(kind: str) -> Sequence[str]:
    if kind in _NETWORK:
        return WORKERS + PRODUCERS
    if kind not in _PROCESSES:
        return ["server"]
    return PRODUCERS if kind.endswith("producer") else WORKERS
