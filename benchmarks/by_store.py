"""A table with a row for each measure and a column for each store, and a command that fills one."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fresh_stores import ENGINES, Stores
from rounds import Trials, exit_if_any, run_rounds, summary, table


@dataclass(frozen=True)
class Setting:
    """Where a measure runs, and at what size."""

    url: str
    folder: Path
    scale: float
    delay: float  # milliseconds added to a round trip

    def scaled(self, count: int) -> int:
        """Returns how many jobs or samples to use in place of `count`."""
        return max(round(count * self.scale), 3)


@dataclass(frozen=True)
class Measure:
    """A row of the table."""

    label: str
    unit: str
    run: Callable[[Setting], float]
    once: bool = False  # too slow to set up in every round


class ByStore:
    """Runs each measure on a new store of each kind."""

    def __init__(
        self, title: str, measures: Mapping[str, Measure], stores: Sequence[str], scale: float, delay: float = 0
    ) -> None:
        self._title, self._measures, self._stores, self._scale, self._delay = title, measures, stores, scale, delay
        self._rounds: dict[tuple[str, str], list[float]] = defaultdict(list)

    def trials(self) -> Trials:
        return {
            f"{_heading(store)}, {name}": partial(self._run, store, name)
            for store in self._stores
            for name, measure in self._measures.items()
            if not (measure.once and self._rounds[store, name])
        }

    def markdown(self) -> Iterator[str]:
        rows = (
            [measure.label, *(summary(self._rounds[store, name], measure.unit) for store in self._stores)]
            for name, measure in self._measures.items()
        )
        title = self._title if self._scale == 1 else f"{self._title}, at {self._scale:g} of each count"
        return table([title], list(map(_heading, self._stores)), rows)

    def _run(self, store: str, name: str, stores: Stores) -> str:
        measure = self._measures[name]
        with stores.new(store) as (url, folder):
            self._rounds[store, name].append(figure := measure.run(Setting(url, folder, self._scale, self._delay)))
        return summary([figure], measure.unit)


def _heading(store: str) -> str:
    return ENGINES.get(store, "The given store")  # a URL may hold a password


def main(description: str | None, measures: Mapping[str, Measure], delay: float) -> None:
    """Runs the measures that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("store", help="sqlite, postgres or redis for a new store, or a URL, where the jobs are left")
    parser.add_argument("--only", choices=measures, nargs="+", action="extend", help="just these")
    parser.add_argument("--rounds", type=int, default=1, help="of each measure (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts (default: %(default)s)")
    parser.add_argument("--delay", type=float, default=delay, help="ms added to a round trip (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.scale) <= 0 or arguments.delay < 0:
        parser.error("--rounds and --scale must be above 0, and --delay not below it")
    if arguments.delay and arguments.store.startswith("sqlite"):
        parser.error("SQLite has no network to delay")
    chosen = {name: measures[name] for name in arguments.only or measures}
    part = ByStore("Measure", chosen, [arguments.store], arguments.scale, arguments.delay)
    exit_if_any(run_rounds([part], arguments.rounds))
