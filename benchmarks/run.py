"""Measures Treadle on one store, and prints a Markdown table. docs/performance.md gives the method."""

import argparse
import os
import platform
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

GROUPS = ("enqueue", "drain", "idle")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "store",
        nargs="?",
        default="sqlite",
        help="a URL, or sqlite, postgres, redis or pglite for a new store in the current folder (default: %(default)s)",
    )
    parser.add_argument("--jobs", type=int, default=50_000, help="in each round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="for each rate (default: %(default)s)")
    parser.add_argument("--samples", type=int, default=100, help="of the pick-up time (default: %(default)s)")
    parser.add_argument("--idle", type=float, default=10, help="seconds to watch idle CPU (default: %(default)s)")
    parser.add_argument("--only", choices=GROUPS, action="append", help="measure just this group; may be repeated")
    arguments = parser.parse_args()
    if arguments.jobs < 10 or arguments.rounds < 1 or arguments.samples < 2 or arguments.idle <= 0:
        parser.error("it takes at least 10 jobs, 1 round, 2 samples and some idle time")
    return arguments


def rate(measure: Callable[[], float], rounds: int) -> str:
    rates = [measure() for _ in range(rounds)]
    return f"{statistics.median(rates):,.0f} jobs/s ({min(rates):,.0f} to {max(rates):,.0f})"


def figures(arguments: argparse.Namespace) -> Iterator[tuple[str, str]]:
    import measures
    from workload import add_async, add_def, app

    groups, jobs, rounds = arguments.only or GROUPS, arguments.jobs, arguments.rounds
    if "enqueue" in groups:
        yield "Bulk enqueue", rate(partial(measures.bulk_enqueue, add_async, jobs), rounds)
        yield "Single enqueue", rate(partial(measures.single_enqueue, add_async, jobs // 10), rounds)
    if "drain" in groups:
        for kind, task in ("async def", add_async), ("def", add_def):
            yield f"Drain, embedded, `{kind}`", rate(partial(measures.drain_embedded, task, jobs), rounds)
            if app.store.shared:
                supervised = partial(measures.drain_supervised, task, jobs)
                yield f"Drain, `treadle worker`, `{kind}`", rate(supervised, rounds)
    if "idle" in groups and app.store.shared:
        yield "Idle pick-up", "{:.1f} ms median, {:.1f} ms p95".format(*measures.pick_up(arguments.samples))
        yield "Idle CPU", f"{measures.idle_cpu(arguments.idle):.1f}% of a core"


@contextmanager
def store_url(store: str) -> Iterator[str]:
    """A server that this starts syncs every write to disk."""
    # Not the system's temporary folder, which is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as name:
        folder = Path(name).absolute()
        if store in ("postgres", "redis"):
            from servers import PostgresServer, RedisServer

            folder.chmod(0o755)  # under root, PostgreSQL runs as another user, who must be able to reach it
            parent = folder if all(each.stat().st_mode & 1 for each in folder.parents) or os.geteuid() else "/var/tmp"
            kind = PostgresServer if store == "postgres" else RedisServer
            with kind(durable=True, parent=parent) as server:
                yield server.url
        elif store in ("sqlite", "pglite"):
            yield f"{store}:///{folder}/jobs.db"
        elif store.startswith("sqlite:///"):  # the worker starts in another folder
            yield f"sqlite:///{Path(store.removeprefix('sqlite:///')).expanduser().absolute()}"
        else:
            yield store


def main() -> None:
    arguments = parse_arguments()
    with store_url(arguments.store) as url:
        os.environ["TREADLE_URL"] = url
        from workload import add_async, add_def, app

        with closing(app):
            app.jobs.remove()  # what an interrupted run left in the benchmarks' namespace
            for task in add_async, add_def:
                task.prepare(0, 0)  # the first call builds the validator
            print(f"{app.store.description}, Python {platform.python_version()}, ", end="")
            print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores\n")
            print("| Measure | Result |\n|---|---|")
            for name, result in figures(arguments):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
