"""Runs each queue's trials, and keeps their figures."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from fresh_stores import ENGINES, ROOT, Stores
from rounds import Trials
from workers import Failed

from .entrants import Entrant
from .report import Row, markdown

TRIALS = {"small": {"drain", "bulk"}, "single": {"single", "pickup"}, "large": {"large"}}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}


class Comparison:
    """Treadle and other queues on the same stores. `pythons` has the interpreter of each environment that installed."""

    def __init__(
        self, entrants: Sequence[Entrant], pythons: Mapping[str, Path], measures: list[str], scale: float, samples: int
    ) -> None:
        self._rows = [Row(entrant) for entrant in entrants]
        self._pythons, self._measures, self._scale, self._samples = pythons, measures, scale, samples

    def trials(self) -> Trials:
        return {
            f"{ENGINES[row.entrant.store]}, {row.entrant.name}, {trial}": partial(self._run, row, trial, wanted)
            for trial, gives in TRIALS.items()
            for row in self._rows
            if row.entrant.environment in self._pythons
            and (wanted := gives.intersection(self._measures, row.entrant.measures))
        }

    def markdown(self) -> Iterator[str]:
        return markdown(self._rows, self._measures)

    def draw(self, python: Path, chart: Path) -> None:
        """Draws the drains, with an interpreter that has matplotlib."""
        bars: dict[str, list[tuple[str, str, float]]] = {}
        for row in self._rows:
            if rate := row.medians.get("drain"):
                bars.setdefault(ENGINES[row.entrant.store], []).append((row.entrant.name, row.entrant.kind, rate))
        if bars:
            command: list[str | Path] = [python, "-m", "peers.chart", chart]
            subprocess.run(command, input=json.dumps(bars), text=True, env=ENVIRONMENT, check=True)
            print(f"Drew {os.path.relpath(chart)}", file=sys.stderr)

    def _run(self, row: Row, trial: str, wanted: set[str], stores: Stores) -> str:
        entrant = row.entrant
        sizes = _job_count(entrant, trial, self._scale), self._samples if "pickup" in wanted else 0
        with stores.new(entrant.store) as (url, folder), (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [self._pythons[entrant.environment], "-m", "peers.trial", entrant.module, trial, *map(str, sizes)],
                cwd=folder,
                env=ENVIRONMENT | {"BENCH_URL": url},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60 * max(self._scale, 1))
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                raise Failed((folder / "log").read_text(errors="replace")[-3000:] or "It took too long.")
            outcome = json.loads((folder / "figures").read_text())
        row.settings = outcome["settings"]
        for measure in wanted:
            row.rounds.setdefault(measure, []).append(outcome["figures"][measure])
        return ", ".join(f"{measure} {outcome['figures'][measure]:,.1f}" for measure in sorted(wanted))


def _job_count(entrant: Entrant, trial: str, scale: float) -> int:
    jobs = {"small": entrant.jobs, "single": min(entrant.jobs // 3, 3000), "large": min(entrant.jobs // 4, 1500)}
    return max(round(jobs[trial] * scale), 200)
