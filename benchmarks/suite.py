"""Runs every measure that `make bench` reports. Prints Markdown tables, and draws the chart."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import latencies
import network
from by_store import ByStore
from features import Features
from fresh_stores import ENGINES, ROOT
from peers.comparison import Comparison
from peers.entrants import ENTRANTS, MEASURES, install
from rounds import Part, exit_if_any, run_rounds
from workers import Failed
from workflows import Workflows

PARTS = ("queues", "features", "network", "workflows", "latencies")
CHART = ROOT / "docs" / "benchmark.svg"
SAVED = ROOT / ".tools" / "benchmark.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    queues = sorted({entrant.module for entrant in ENTRANTS})
    parser.add_argument("--part", choices=PARTS, action="append", help="only this table; may be repeated")
    parser.add_argument("--store", choices=ENGINES, action="append", help="only this store; may be repeated")
    parser.add_argument("--peer", choices=queues, action="append", help="only this queue; may be repeated")
    parser.add_argument("--measure", choices=MEASURES, action="append", help="only this column of the queues' table")
    parser.add_argument("--rounds", type=int, default=3, help="of each measure (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no trial after this long")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the job counts (default: %(default)s)")
    parser.add_argument("--samples", type=int, default=30, help="of pick-up, in each round (default: %(default)s)")
    parser.add_argument("--save", type=Path, default=SAVED, help="the tables so far (default: .tools/benchmark.md)")
    parser.add_argument("--chart", type=Path, help="where to draw it (default: docs/benchmark.svg, for a whole run)")
    parser.add_argument("--python", default=sys.executable, help="for every queue; oban needs 3.12 or newer")
    parser.add_argument("--uv", default="uv", help="the program that installs them")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.minutes, arguments.samples, arguments.scale) <= 0:
        parser.error("--rounds, --minutes, --samples and --scale must be above 0")
    if not (python := shutil.which(arguments.python)):
        parser.error(f"cannot find {arguments.python}")
    arguments.python = os.path.abspath(python)
    if not (arguments.store or arguments.peer or arguments.measure or arguments.scale < 1):
        arguments.chart = arguments.chart or CHART
    arguments.part = arguments.part or (["queues"] if arguments.peer or arguments.measure else PARTS)
    arguments.store = [each for each in ENGINES if each in (arguments.store or ENGINES)]
    arguments.measure = [each for each in MEASURES if each in (arguments.measure or MEASURES)]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    stores, scale = arguments.store, arguments.scale
    servers = [store for store in stores if store != "sqlite"]
    entrants = [
        entrant
        for entrant in ENTRANTS
        if "queues" in arguments.part
        and entrant.store in stores
        and entrant.module in (arguments.peer or [entrant.module])
    ]
    engines = ["treadle", "dbos"] if "workflows" in arguments.part and "postgres" in stores else []
    pythons: dict[str, Path] = {}
    failed = []
    for name in dict.fromkeys([*(entrant.environment for entrant in entrants), *engines]):
        print(f"Installing {name}", file=sys.stderr)
        try:
            pythons[name] = install(name, arguments.uv, arguments.python)
        except Failed as error:
            print(error, file=sys.stderr)
            failed.append(name)

    comparison = Comparison(entrants, pythons, arguments.measure, scale, arguments.samples)
    parts: dict[str, Part] = {
        "queues": comparison,
        "features": Features(stores, max(round(20_000 * scale), 400)),
        "network": ByStore(f"The store {network.DELAY} ms away", network.MEASURES, servers, scale, network.DELAY),
        "workflows": Workflows({name: pythons[name] for name in engines if name in pythons}, ["postgres"], scale),
        "latencies": ByStore("Latency", latencies.MEASURES, stores, scale),
    }
    if not (chosen := [part for name, part in parts.items() if name in arguments.part and part.trials()]):
        sys.exit("None of that runs on those stores.")
    version = subprocess.check_output([arguments.python, "--version"], text=True).strip()
    print(f"{platform.system()} on {os.cpu_count()} {platform.machine()} cores, shared with the servers.")
    print(f"{version} for the queues and the workflows, and {platform.python_version()} for the rest.")
    print(f"Rounds: {arguments.rounds}. Scale: {scale:g}.\n", flush=True)
    failed += run_rounds(chosen, arguments.rounds, arguments.save, arguments.minutes)
    if arguments.chart and entrants:
        comparison.draw(install("chart", arguments.uv, arguments.python), arguments.chart)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
