"""Compares Treadle with other Python queues on the same stores. Prints a Markdown table, and draws a chart."""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fresh_stores import Stores

from .entrants import ENTRANTS, MEASURES, ROOT, STORES, Entrant, Failed, install
from .report import Row, markdown

TRIALS = {"small": {"drain", "bulk"}, "single": {"single", "pickup"}, "large": {"large"}}
CHART = ROOT / "docs" / "benchmark.svg"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    queues = sorted({entrant.module for entrant in ENTRANTS})
    parser.add_argument("--store", choices=STORES, action="append", help="only this store; may be repeated")
    parser.add_argument("--peer", choices=queues, action="append", help="only this queue; may be repeated")
    parser.add_argument("--measure", choices=MEASURES, action="append", help="only this figure; may be repeated")
    parser.add_argument("--rounds", type=int, default=2, help="of each measure (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the job counts (default: %(default)s)")
    parser.add_argument("--samples", type=int, default=40, help="of pick-up, in each round (default: %(default)s)")
    parser.add_argument("--chart", type=Path, help="where to draw it (default: docs/benchmark.svg, for a whole run)")
    parser.add_argument("--python", default=sys.executable, help="for every queue; oban needs 3.12 or newer")
    parser.add_argument("--uv", default="uv", help="the program that installs them")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.samples, arguments.scale) <= 0:
        parser.error("--rounds, --samples and --scale must be above 0")
    if not (python := shutil.which(arguments.python)):
        parser.error(f"cannot find {arguments.python}")
    arguments.python = os.path.abspath(python)
    if not (arguments.store or arguments.peer or arguments.measure or arguments.scale < 1):
        arguments.chart = arguments.chart or CHART
    arguments.measure = [each for each in MEASURES if each in (arguments.measure or MEASURES)]
    return arguments


def job_count(entrant: Entrant, trial: str, scale: float) -> int:
    jobs = {"small": entrant.jobs, "single": min(entrant.jobs // 3, 3000), "large": min(entrant.jobs // 4, 1500)}
    return max(round(jobs[trial] * scale), 200)


def run_trial(row: Row, trial: str, stores: Stores, arguments: argparse.Namespace) -> None:
    entrant = row.entrant
    wanted = TRIALS[trial].intersection(arguments.measure, entrant.measures)
    if row.problem or not wanted:
        return
    python = install(entrant.environment, arguments.uv, arguments.python)
    sizes = job_count(entrant, trial, arguments.scale), arguments.samples if "pickup" in wanted else 0
    started = time.monotonic()
    with stores.new(entrant.store) as (url, folder), (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [python, "-m", "peers.trial", entrant.module, trial, *map(str, sizes)],
            cwd=folder,
            env=ENVIRONMENT | {"BENCH_URL": url},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(300 * max(arguments.scale, 1))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.wait():
            raise Failed((folder / "log").read_text(errors="replace")[-3000:])
        outcome = json.loads((folder / "figures").read_text())
    row.settings = outcome["settings"]
    for measure in wanted:
        row.rounds.setdefault(measure, []).append(outcome["figures"][measure])
    figures = ", ".join(f"{measure} {outcome['figures'][measure]:,.1f}" for measure in sorted(wanted))
    print(f"{entrant.store}, {entrant.name}: {figures} ({time.monotonic() - started:.1f} s)", file=sys.stderr)


@contextmanager
def noting(row: Row, problem: str) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        row.problem = problem
        print(f"{row.entrant.store}, {row.entrant.name}: {problem}\n{error}", file=sys.stderr)


def draw(rows: list[Row], arguments: argparse.Namespace) -> None:
    bars: dict[str, list[tuple[str, str, float]]] = {}
    for row in rows:
        if rate := row.medians.get("drain"):
            bars.setdefault(STORES[row.entrant.store], []).append((row.entrant.name, row.entrant.kind, rate))
    if bars:
        command = [str(install("chart", arguments.uv, arguments.python)), "-m", "peers.chart", arguments.chart]
        subprocess.run(command, input=json.dumps(bars), text=True, env=ENVIRONMENT, check=True)
        print(f"Drew {os.path.relpath(arguments.chart)}", file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    rows = [
        Row(entrant)
        for entrant in ENTRANTS
        if entrant.store in (arguments.store or STORES) and entrant.module in (arguments.peer or [entrant.module])
    ]
    if not rows:
        sys.exit("None of those queues runs on those stores.")
    for row in rows:
        print(f"Installing {row.entrant.name} for {row.entrant.store}", file=sys.stderr)
        with noting(row, "not installable"):
            install(row.entrant.environment, arguments.uv, arguments.python)
    with Stores() as stores:
        for number in range(arguments.rounds):
            for trial in TRIALS:
                for row in rows[:: -1 if number % 2 else 1]:  # so that a drift in the machine's speed favours nobody
                    with noting(row, "failed"):
                        run_trial(row, trial, stores, arguments)
    version = subprocess.check_output([arguments.python, "--version"], text=True).strip()
    machine = f"{platform.system()} on {os.cpu_count()} {platform.machine()} cores, shared with the servers"
    print(f"{version}, {machine}. Rounds: {arguments.rounds}.\n")
    print(*markdown(rows, arguments.measure), sep="\n", flush=True)
    if arguments.chart:
        draw(rows, arguments)
    if any(row.problem for row in rows):
        sys.exit("Some queues have no figures. Their errors are above the table.")


if __name__ == "__main__":
    main()
