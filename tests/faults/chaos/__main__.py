"""Strikes the stores with faults, changes their limits, then upgrades and moves each. It exits with 1 on a problem."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .deploys import Deploys
from .move import RING, Move
from .mutations import LIMIT_MUTATIONS, MUTATIONS
from .plan import WEIGHTS
from .trial import Trial


def conduct(name: str, trial: Trial | Deploys | Move) -> bool:
    folder, began = Path(tempfile.mkdtemp(prefix=f"treadle-chaos-{name}-")), time.monotonic()
    report = trial.run(folder)
    mutation = None if isinstance(trial, Move) else trial.mutation
    passed = bool(mutation.caught_as & set(report.problems)) if mutation else not report.problems
    verdict = ("caught" if mutation else "clean") if passed else f"FAILED, with its logs in {folder}"
    counts = f"{report.jobs.total():,} jobs, {report.faults.total()} faults, {report.reruns:,} reruns"
    lines = [f"{name}: {verdict}. {counts}, {time.monotonic() - began:.0f} s"]
    details = report.jobs, report.faults, report.crossed, report.actions
    lines += [f"  {dict(Counter(each).most_common())}" for each in details if each]
    for check, found in report.problems.items():
        lines += [f"  {check}: {len(found)}", *(f"    {each:.500}" for each in found[: 1 if passed else 5])]
    print("\n".join(lines), flush=True)
    if passed:
        shutil.rmtree(folder)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=list(WEIGHTS), default=list(WEIGHTS))
    parser.add_argument("--jobs", type=int, default=100_000, help="in all")
    parser.add_argument("--faults", type=int, default=160, help="in all")
    parser.add_argument("--workflows", type=int, default=100, help="random ones, on each store")
    parser.add_argument("--seconds", type=float, default=45, help="over which jobs and faults are spread")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--mutations", action="store_true", help="break Treadle in several ways, and see each caught")
    parser.add_argument("--only", choices=["faults", "limits", "moves"], help="one part of the run")
    parser.add_argument("--rounds", type=int, default=1, help="of deploys and an operator's actions, on each store")
    parser.add_argument("--move-jobs", type=int, default=20_000, help="in each store's upgrade and move")
    options = parser.parse_args()
    if options.mutations:
        trials = {
            name: Trial("sqlite", 1000, each.faults, 20, options.seed, patience=8, mutation=each, workflows=60)
            for name, each in MUTATIONS.items()
        }
    else:
        jobs, faults = (-(-total // len(options.stores)) for total in (options.jobs, options.faults))
        patience = max(60, options.seconds)
        trials = {
            store: Trial(
                store, jobs, faults, options.seconds, options.seed, patience=patience, workflows=options.workflows
            )
            for store in options.stores
        }
    passed = []
    if options.only in (None, "faults"):
        with ProcessPoolExecutor(3 if options.mutations else len(trials)) as pool:
            passed += pool.map(conduct, trials, trials.values())
    if options.only in (None, "limits"):
        if options.mutations:
            deploys = {
                name: Deploys("sqlite", 1, 30, with_faults=False, seed=options.seed, patience=15, mutation=each)
                for name, each in LIMIT_MUTATIONS.items()
            }
        else:
            deploys = {
                f"{store}-limits": Deploys(store, options.rounds, 100, seed=options.seed)
                for store in filter(RING.get, options.stores)
            }
        with ProcessPoolExecutor(3) as pool:
            passed += pool.map(conduct, deploys, deploys.values())
    if options.only in (None, "moves") and not options.mutations:
        for store in filter(RING.get, options.stores):
            move = Move(store, RING[store], options.move_jobs, options.seconds / 2)
            passed.append(conduct(f"{store}-to-{move.target}", move))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
