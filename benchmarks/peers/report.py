"""The figures, as Markdown."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from .entrants import MEASURES, STORES, Entrant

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
    problem: str = ""

    @property
    def medians(self) -> dict[str, float]:
        return {} if self.problem else {measure: statistics.median(each) for measure, each in self.rounds.items()}

    def cell(self, measure: str) -> str:
        if measure not in self.medians:
            return self.problem
        median, rounds = self.medians[measure], self.rounds[measure]
        text = f"{median:.2f} ms" if measure == "pickup" else f"{float(f'{median:.3g}'):,.0f}"
        return f"{text} ±{(max(rounds) - min(rounds)) / 2 / median:.0%}" if len(rounds) > 1 else text


def markdown(rows: list[Row], measures: list[str]) -> Iterator[str]:
    yield _line("Store", "Queue", *(MEASURES[measure] for measure in measures))
    yield "|---|---|" + "--:|" * len(measures)
    stores = [store for store in STORES if any(row.entrant.store == store for row in rows)]
    for store in stores:
        here = {row.entrant.module: row for row in rows if row.entrant.store == store}
        for row in here.values():
            yield _line(STORES[store], row.entrant.name, *map(row.cell, measures))
        peers = [module for module, row in here.items() if row.entrant.kind == "peer"]
        for label, ours, theirs in (
            ("Treadle to the best peer", "treadle", peers),
            ("Treadle, def, defaults, to celery", "treadle_def", ["celery"]),
            ("Treadle to the bare loop", "treadle", ["bare"]),
        ):
            others = [here[module] for module in theirs if module in here]
            if ours in here and others:
                yield _line(STORES[store], f"**{label}**", *(_ratio(here[ours], others, each) for each in measures))
    yield ""
    yield "Rates are jobs/s. Each figure is the median of the rounds, ± half their range. A ratio above 1 favours"
    yield "Treadle. A drain is timed from the first run of a handler to the last."
    yield ""
    yield from (f"- {STORES[store]}: {DURABILITY[store]}." for store in stores)
    yield from dict.fromkeys(f"- {row.entrant.name}: {row.settings}." for row in rows if row.settings)


def _ratio(ours: Row, others: list[Row], measure: str) -> str:
    theirs = [row.medians[measure] for row in others if measure in row.medians]
    if measure not in ours.medians or not theirs:
        return ""
    figure = ours.medians[measure]
    ratio = min(theirs) / figure if measure == "pickup" else figure / max(theirs)
    return f"**{ratio:.2f}\N{MULTIPLICATION SIGN}**"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
