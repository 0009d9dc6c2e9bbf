"""Measures durable steps and child jobs, and compares them with DBOS's on PostgreSQL."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from fresh_stores import ENGINES, Stores
from rounds import Trials, exit_if_any, ratio, run_rounds, summary, table
from run_log import RunLog
from workers import running

MEASURES = {
    "steps": ("A durable step", "ms"),
    "three": ("Three-step workflows a second", ""),
    "children": ("{children} children, one after another", "s"),
}
COUNTS = {
    "treadle": {"steps": 1000, "three": 3000, "children": 200},
    "dbos": {"steps": 1000, "three": 400, "children": 200},
}
NAMES = {"treadle": "Treadle", "dbos": "DBOS 3.4.0"}
SETTINGS = {
    "treadle": "async handlers, `treadle worker --concurrency 100`; each child is a job that any worker may take",
    "dbos": "def workflows, a queue of concurrency 100, 0.1 s poll, a pool of 3 with no ping; a child is a direct call",
}


class Workflows:
    """Runs each workflow on each engine. `pythons` has the interpreter of each engine's environment."""

    def __init__(
        self, pythons: Mapping[str, Path], stores: Sequence[str], scale: float, only: Sequence[str] = tuple(MEASURES)
    ) -> None:
        self._pythons, self._scale, self._only = pythons, scale, only
        self._entrants = [
            (store, engine) for store in stores for engine in pythons if engine == "treadle" or store == "postgres"
        ]
        self._rounds: dict[tuple[str, str, str], list[float]] = defaultdict(list)

    def trials(self) -> Trials:
        return {
            f"{ENGINES[store]}, {NAMES[engine]}, {workflow}": partial(self._run, store, engine, workflow)
            for workflow in self._only
            for store, engine in self._entrants
        }

    def markdown(self) -> Iterator[str]:
        headings = [MEASURES[each][0].format(children=self._count("treadle", "children")) for each in self._only]
        yield from table(["Store", "Engine"], headings, self._rows())
        yield ""
        yield from (f"- {NAMES[engine]}: {SETTINGS[engine]}." for engine in self._pythons)

    def _rows(self) -> Iterator[list[str]]:
        for store, engine in self._entrants:
            cells = (summary(self._rounds[store, engine, each], MEASURES[each][1]) for each in self._only)
            yield [ENGINES[store], NAMES[engine], *cells]
            if engine == "dbos":
                yield [ENGINES[store], "**Treadle to DBOS**", *(self._ratio(store, each) for each in self._only)]

    def _ratio(self, store: str, workflow: str) -> str:
        ours, theirs = (self._rounds[store, engine, workflow] for engine in ("treadle", "dbos"))
        if not (ours and theirs):
            return ""
        return ratio(median(ours) / median(theirs) if workflow == "three" else median(theirs) / median(ours))

    def _count(self, engine: str, workflow: str) -> int:
        return max(round(COUNTS[engine][workflow] * self._scale), 3)

    def _run(self, store: str, engine: str, workflow: str, stores: Stores) -> str:
        count = self._count(engine, workflow)
        command = [str(self._pythons[engine]), "-m", f"peers.engines.{engine}", workflow, str(count)]
        with stores.new(store) as (url, folder):
            log = RunLog.create(folder / "runs", count * 3 if workflow == "three" else count)
            with running(folder, {"BENCH_URL": url}, command) as started:
                started.wait_for_all(log)
        each = log.seconds() / (count - 1)
        figure = {"steps": each * 1000, "three": count / log.seconds(), "children": each * count}[workflow]
        self._rounds[store, engine, workflow].append(figure)
        return summary([figure], MEASURES[workflow][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=ENGINES)
    parser.add_argument("--only", choices=MEASURES, nargs="+", action="extend", help="just these")
    parser.add_argument("--rounds", type=int, default=1, help="of each measure (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts (default: %(default)s)")
    parser.add_argument("--dbos", type=Path, metavar="PYTHON", help="an interpreter that has DBOS, to run that too")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.scale) <= 0:
        parser.error("--rounds and --scale must be above 0")
    pythons = {"treadle": Path(sys.executable)} | ({"dbos": arguments.dbos.absolute()} if arguments.dbos else {})
    part = Workflows(pythons, [arguments.store], arguments.scale, arguments.only or tuple(MEASURES))
    exit_if_any(run_rounds([part], arguments.rounds))


if __name__ == "__main__":
    main()
