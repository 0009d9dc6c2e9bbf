"""The figures, as Markdown."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from fresh_stores import ENGINES
from rounds import ratio, summary, table

from .entrants import MEASURES, Entrant

DURABILITY = {
    "redis": "`appendonly yes` and `appendfsync everysec` for all, so nobody waits for a sync",
    "postgres": "the server's defaults for all, so each commit is synced",
    "sqlite": "a file in WAL mode; Treadle and the bare loop sync each commit",
}


@dataclass
class Row:
    entrant: Entrant
    rounds: dict[str, list[float]] = field(default_factory=dict)
    settings: str = ""

    @property
    def medians(self) -> dict[str, float]:
        return {measure: statistics.median(each) for measure, each in self.rounds.items()}

    def cell(self, measure: str) -> str:
        if measure not in self.rounds:
            return "no figure" if measure in self.entrant.measures else ""
        return summary(self.rounds[measure], "ms" if measure == "pickup" else "")


def markdown(rows: list[Row], measures: list[str]) -> Iterator[str]:
    stores = list(dict.fromkeys(row.entrant.store for row in rows))
    yield from table(["Store", "Queue"], [MEASURES[each] for each in measures], _cells(rows, stores, measures))
    yield ""
    yield "Rates are jobs/s. A ratio above 1 favours Treadle."
    yield ""
    yield from (f"- {ENGINES[store]}: {DURABILITY[store]}." for store in stores)
    yield from dict.fromkeys(f"- {row.entrant.name}: {row.settings}." for row in rows if row.settings)


def _cells(rows: list[Row], stores: list[str], measures: list[str]) -> Iterator[list[str]]:
    for store in stores:
        here = {row.entrant.module: row for row in rows if row.entrant.store == store}
        for row in here.values():
            yield [ENGINES[store], row.entrant.name, *map(row.cell, measures)]
        peers = [module for module, row in here.items() if row.entrant.kind == "peer"]
        for label, ours, theirs in (
            ("Treadle to the best peer", "treadle", peers),
            ("Treadle, def, defaults, to celery", "treadle_def", ["celery"]),
            ("Treadle to the bare loop", "treadle", ["bare"]),
        ):
            others = [here[module] for module in theirs if module in here]
            if ours in here and others:
                yield [ENGINES[store], f"**{label}**", *(_ratio(here[ours], others, each) for each in measures)]


def _ratio(ours: Row, others: list[Row], measure: str) -> str:
    theirs = [row.medians[measure] for row in others if measure in row.medians]
    if measure not in ours.medians or not theirs:
        return ""
    figure = ours.medians[measure]
    return ratio(min(theirs) / figure if measure == "pickup" else figure / max(theirs))
