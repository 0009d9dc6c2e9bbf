"""Measures Treadle on one store, and prints a Markdown table. docs/performance.md gives the method."""

import argparse
import os
import platform
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

GROUPS = ("enqueue", "drain", "blocked", "graphs", "idle", "footprint", "scale")
ENGINES = ("sqlite", "postgres", "redis")
THROWAWAY = ("sqlite", "postgres", "redis", "pglite")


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
    parser.add_argument("--parked", type=int, default=100_000, help="jobs behind limits (default: %(default)s)")
    parser.add_argument("--crowd", type=int, default=1_000_000, help="jobs not to be taken (default: %(default)s)")
    parser.add_argument("--tasks", type=int, default=500, help="to declare (default: %(default)s)")
    parser.add_argument("--fan-in", type=int, default=10_000, help="jobs in the wider one (default: %(default)s)")
    parser.add_argument("--samples", type=int, default=100, help="of the pick-up time (default: %(default)s)")
    parser.add_argument("--idle", type=float, default=10, help="seconds to watch idle CPU (default: %(default)s)")
    parser.add_argument(
        "--only",
        choices=(*GROUPS, "copy"),
        action="append",
        help="measure just this group; may be repeated. copy runs only if named, on a new store of each engine",
    )
    arguments = parser.parse_args()
    if (
        min(arguments.jobs, arguments.crowd, arguments.fan_in) < 10
        or min(arguments.rounds, arguments.parked, arguments.tasks) < 1
        or arguments.samples < 2
        or arguments.idle <= 0
    ):
        parser.error(
            "it takes at least 10 jobs in a round, a crowd or a graph, 1 round, 1 parked job, 1 task, 2 samples "
            "and some idle time"
        )
    return arguments


def rate(measure: Callable[[], float], rounds: int) -> str:
    return spread([measure() for _ in range(rounds)])


def spread(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):,.0f} jobs/s ({min(rates):,.0f} to {max(rates):,.0f})"


def blocked_figures(jobs: int, rounds: int, parked: int) -> Iterator[tuple[str, str]]:
    import measures
    from workload import add_alone, add_async, app, control

    sides = (control, add_alone), (app, add_async)
    with closing(control):
        control.jobs.remove()
        for keys, where in (1, "behind one key"), (parked, f"over {parked:,} keys"):
            with measures.parked(parked, keys) as seconds:
                yield f"Parking {parked:,} jobs {where}", f"{seconds:.1f} s"
                # In turns, so that a change in the machine's load falls on both.
                pairs = [[measures.drain_free(on, task, jobs) for on, task in sides] for _ in range(rounds)]
                speed, cpu = (statistics.median(b[at] / a[at] for a, b in pairs) - 1 for at in (0, 1))
                alone, beside = map(drain_summary, zip(*pairs, strict=True))
                yield "Free jobs, alone", alone
                yield "Free jobs, beside those", f"{beside}: {speed:+.0%} in rate, {cpu:+.0%} in CPU"


def drain_summary(rounds: Sequence[tuple[float, float]]) -> str:
    rates, costs = zip(*rounds, strict=True)
    return f"{spread(rates)}, {statistics.median(costs):.0f} µs of CPU a job"


def graph_figures(width: int) -> Iterator[tuple[str, str]]:
    import measures
    from workload import add_async

    small = measures.fan_in(add_async, width // 10)
    yield f"Fan-in of {width // 10:,}", f"{small:.2f} s"
    large = measures.fan_in(add_async, width)
    yield f"Fan-in of {width:,}", f"{large:.2f} s, {large / small:.1f} times as long"


def footprint_figures(jobs: int, rounds: int, *, tidy: bool) -> Iterator[tuple[str, str]]:
    import scale

    yield "`import treadle`", f"{scale.import_milliseconds(rounds):.0f} ms"
    with scale.site(tidy=tidy) as site:
        if site.app.store.description.startswith(("redis", "valkey")):
            yield "A finished job in Redis", f"{site.redis_bytes(jobs):.0f} bytes"
        if site.app.store.shared:
            yield "Worker process, at its peak", f"{site.drain_supervised(jobs).memory:.0f} MB"


def scale_figures(jobs: int, rounds: int, crowd: int, tasks: int, *, tidy: bool) -> Iterator[tuple[str, str]]:
    import scale

    site = partial(scale.site, tidy=tidy)

    def drain(declared: int, *, spread: bool = False) -> float:
        with site(declared) as new:
            return new.drain(jobs, spread=spread)

    with site() as crowded:
        crowded.crowd(crowd)
        cases: dict[str, Callable[[], float]] = {
            "One task, alone": partial(drain, 1),
            f"Beside {crowd:,} jobs that it cannot take": partial(crowded.drain, jobs),
            f"With {tasks} tasks declared": partial(drain, tasks),
            f"With {tasks} tasks that all have work": partial(drain, tasks, spread=True),
        }
        # In turns, so that a change in the machine's load falls on all.
        turns = [[measure() for measure in cases.values()] for _ in range(rounds)]
        for at, name in enumerate(cases):
            kept = statistics.median(turn[at] / turn[0] for turn in turns)
            yield name, spread([turn[at] for turn in turns]) + (f", {kept:.0%} of the rate alone" if at else "")
        if not crowded.app.store.shared:
            return
    for processes, count in (1, jobs), (2, jobs), (4, jobs), (1, jobs * 10):
        with site() as new:
            speed, cpu, memory = new.drain_supervised(count, processes)
        server = f", {cpu:.0f} µs of the server's CPU a job" if cpu else ""
        yield f"{count:,} jobs, `--processes {processes}`", f"{speed:,.0f} jobs/s, {memory:.0f} MB a process{server}"


def copy_figures(jobs: int) -> Iterator[tuple[str, str]]:
    from moves import copy_through

    ring = (*ENGINES, ENGINES[0])
    for count in jobs, jobs * 10:
        with ExitStack() as stack:
            copies = copy_through([stack.enter_context(store_url(name)) for name in ring], count)
        for (source, target), (seconds, memory) in zip(pairwise(ring), copies, strict=True):
            figure = f"{seconds:.1f} s, {count / seconds:,.0f} jobs/s, {memory:.0f} MB"
            yield f"Copy of {count:,} jobs, {source} to {target}", figure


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
    if "blocked" in groups:
        yield from blocked_figures(jobs, rounds, arguments.parked)
    if "graphs" in groups:
        yield from graph_figures(arguments.fan_in)
    if "idle" in groups and app.store.shared:
        yield "Idle pick-up", "{:.1f} ms median, {:.1f} ms p95".format(*measures.pick_up(arguments.samples))
        yield "Idle CPU", f"{measures.idle_cpu(arguments.idle):.1f}% of a core"
    tidy = arguments.store not in THROWAWAY
    if "footprint" in groups:
        yield from footprint_figures(jobs, rounds, tidy=tidy)
    if "scale" in groups:
        yield from scale_figures(jobs, rounds, arguments.crowd, arguments.tasks, tidy=tidy)
    if "copy" in groups:
        yield from copy_figures(jobs)


@contextmanager
def store_url(store: str) -> Iterator[str]:
    """A server that this starts syncs every write to disk."""
    # Not the system's temporary folder, which is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as name:
        folder = Path(name).absolute()
        if store in ("postgres", "redis"):
            from support.servers import PostgresServer, RedisServer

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
