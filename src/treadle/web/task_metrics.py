"""The Prometheus series that have a `task` label."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from treadle.context import AppContext
from treadle.jobs.history import read_totals
from treadle.jobs.history_counts import Counts, Histogram
from treadle.stores.types import SECOND, STATES, State

MAX_TASKS = 200  # that have series, of which each has 41

_EDGES = 0.01, 0.05, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0, 3000.0, 10_000.0  # seconds; all are history's too


def task_metrics(context: AppContext) -> Iterator[Metric]:
    """Yields the metrics of the tasks that have had most jobs."""
    stored: defaultdict[str, Counter[State]] = defaultdict(Counter)
    sizes = Counter[str]()
    for lane in context.store.stats().lanes:
        task = context.aliases.current(lane.task)
        stored[task].update(lane.counts)
        sizes[task] += lane.totals.started + lane.counts.get("ready", 0)
    tasks = sorted(task for task, _ in sizes.most_common(MAX_TASKS))
    yield GaugeMetricFamily("treadle_tasks_left_out", "Tasks that have no series.", value=len(sizes) - len(tasks))

    jobs = GaugeMetricFamily("treadle_task_jobs", "Jobs in the store.", labels=["task", "state"])
    for task in tasks:
        for state in STATES:
            jobs.add_metric([task, state], stored[task][state])
    yield jobs

    found = read_totals(context)
    totals = {task: found.get(task, Counts()) for task in tasks}
    yield _counter("completed", "Jobs that completed.", {task: each.completed for task, each in totals.items()})
    yield _counter("failed", "Jobs that failed for good.", {task: each.failed for task, each in totals.items()})
    yield _counter("retried", "Attempts that led to a retry.", {task: each.retried for task, each in totals.items()})
    runs = {task: each.run_time for task, each in totals.items()}
    yield _histogram("run", "Run time of the attempts that completed.", runs)
    waits = {task: each.wait for task, each in totals.items()}
    yield _histogram("wait", "From due to started, for each attempt.", waits)


def _counter(name: str, meaning: str, by_task: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"treadle_task_{name}", meaning, labels=["task"])
    for task, count in by_task.items():
        family.add_metric([task], count)
    return family


def _histogram(name: str, meaning: str, by_task: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"treadle_task_{name}_seconds", meaning, labels=["task"])
    for task, histogram in by_task.items():
        buckets = [(str(edge), histogram.up_to(round(edge * SECOND))) for edge in _EDGES]
        family.add_metric([task], [*buckets, ("+Inf", histogram.size)], histogram.total / SECOND)
    return family
