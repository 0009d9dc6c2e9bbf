"""Measures each feature's drain under `treadle worker -c 100`, as a share of the plain drain."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from drains import Drain, drain
from fresh_stores import ENGINES, Stores
from rounds import Trials, summary, table

CASES = {
    "plain": "The plain drain, in jobs/s",
    "app": "In the app of 26 tasks",
    "idle-limit": "Beside an idle limit",
    "tasks": "100 tasks that all have work",
    "timeout": "With a `timeout`",
    "unique": '`Unique(until="finished")`',
    "concurrency": "`Concurrency(5)` over 1,000 keys",
    "rate": "`Rate` over 1,000 keys",
    "ordered": "`Ordered` over 1,000 keys",
    "fair": "`Fair` over 1,000 keys",
}
SLOW_CASES = {"unique", "concurrency", "rate", "ordered", "fair"}  # `make bench` gives these half as many jobs


def measure(stores: Stores, store: str, case: str, jobs: int, delay: float = 0) -> Drain:
    with stores.new(store) as (url, folder):
        return drain(url, folder, case, jobs, "--concurrency=100", delay=delay)


class Features:
    """Each feature's share on each store."""

    def __init__(self, stores: Sequence[str], jobs: int) -> None:
        self._stores, self._jobs = stores, jobs
        self._rates: dict[tuple[str, str], list[float]] = defaultdict(list)

    def trials(self) -> Trials:
        return {
            f"{ENGINES[store]}, {case}": partial(self._run, store, case) for store in self._stores for case in CASES
        }

    def markdown(self) -> Iterator[str]:
        rows = ([label, *(self._cell(store, case) for store in self._stores)] for case, label in CASES.items())
        return table(["Share of the plain drain"], [ENGINES[store] for store in self._stores], rows)

    def _cell(self, store: str, case: str) -> str:
        plain = self._rates[store, "plain"]
        if case == "plain" or not plain:
            return summary(plain)
        return summary([rate / median(plain) for rate in self._rates[store, case]], "%")

    def _run(self, store: str, case: str, stores: Stores) -> str:
        done = measure(stores, store, case, self._jobs // 2 if case in SLOW_CASES else self._jobs)
        self._rates[store, case].append(done.rate)
        return (
            f"{done.rate:,.0f} jobs/s, {done.worker_cpu:.1f} µs in the worker and {done.server_cpu:.1f} in the server"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="sqlite, postgres or redis for a new store, or a URL, where the jobs are left")
    parser.add_argument("--only", choices=CASES, nargs="+", action="extend", help="just these, and the plain drain")
    parser.add_argument("--jobs", type=int, default=10_000, help="in each drain (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=1, help="of each drain (default: %(default)s)")
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="added to a round trip to the server")
    arguments = parser.parse_args()
    if arguments.jobs < 200 or arguments.rounds < 1 or arguments.delay < 0:
        parser.error("it takes at least 200 jobs and 1 round, and no negative delay")
    if arguments.delay and arguments.store.startswith("sqlite"):
        parser.error("SQLite has no network to delay")
    drains: dict[str, list[Drain]] = {case: [] for case in CASES if case in ("plain", *(arguments.only or CASES))}
    print("| Case | Jobs/s | Share of plain | Worker µs a job | Server µs a job |\n|---|--:|--:|--:|--:|")
    with Stores() as stores:
        for number in range(arguments.rounds):
            # In turns, so that a drift in the machine's speed favours none. The last round starts with the plain drain.
            for case in list(drains)[:: 1 if (arguments.rounds - number) % 2 else -1]:
                drains[case].append(measure(stores, arguments.store, case, arguments.jobs, arguments.delay))
                if len(rounds := drains[case]) == arguments.rounds:
                    print(_row(case, rounds, drains["plain"]), flush=True)


def _row(case: str, rounds: list[Drain], plain: list[Drain]) -> str:
    share = median(ours.rate / theirs.rate for ours, theirs in zip(rounds, plain, strict=True))
    worker, server = median(each.worker_cpu for each in rounds), median(each.server_cpu for each in rounds)
    return f"| {case} | {median(each.rate for each in rounds):,.0f} | {share:.0%} | {worker:.1f} | {server:.1f} |"


if __name__ == "__main__":
    main()
