"""The store's figures in Prometheus's text format."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry

from treadle import App, QueueInfo
from treadle.app import context_of
from treadle.jobs.lost import Attendance
from treadle.jobs.problems import worker_problems
from treadle.jobs.space import read_space
from treadle.schedules.report import overdue_schedules
from treadle.web.task_metrics import task_metrics

_MAX_OVERDUE = 100


class _QueueMetric(NamedTuple):
    """A metric with one value for each queue."""

    family: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    meaning: str
    read: Callable[[QueueInfo], float]


_BY_QUEUE = [
    _QueueMetric(
        CounterMetricFamily, "attempts_started", "Attempts that started.", lambda queue: queue.stats.total_started
    ),
    _QueueMetric(
        CounterMetricFamily, "jobs_completed", "Jobs that completed.", lambda queue: queue.stats.total_completed
    ),
    _QueueMetric(
        CounterMetricFamily, "jobs_failed", "Jobs that failed for good.", lambda queue: queue.stats.total_failed
    ),
    _QueueMetric(
        GaugeMetricFamily,
        "oldest_ready_age_seconds",
        "How long the oldest ready job has waited.",
        lambda queue: queue.stats.oldest_ready.total_seconds(),
    ),
    _QueueMetric(
        GaugeMetricFamily,
        "startable_jobs",
        "Ready jobs that no limit or pause holds back.",
        lambda queue: queue.stats.startable,
    ),
    _QueueMetric(
        GaugeMetricFamily,
        "oldest_startable_age_seconds",
        "How long the oldest job that could start has waited.",
        lambda queue: queue.stats.oldest_startable.total_seconds(),
    ),
    _QueueMetric(GaugeMetricFamily, "queue_paused", "1 if the queue is paused.", lambda queue: queue.paused),
    _QueueMetric(GaugeMetricFamily, "queue_workers", "Live workers that serve the queue.", lambda queue: queue.workers),
    _QueueMetric(
        GaugeMetricFamily, "unserved_tasks", "Tasks with ready jobs and no worker.", lambda queue: len(queue.unserved)
    ),
]


class QueueCollector(Collector):
    """A Prometheus collector that reads the store at each scrape, so one process reports for every worker."""

    def __init__(self, app: App) -> None:
        self._app = app

    def describe(self) -> list[Metric]:
        """Describes no metric, so that registering the collector does not read the store."""
        return []

    def collect(self) -> Iterator[Metric]:
        """Reads the store, and yields each metric."""
        queues = self._app.queues()
        jobs = GaugeMetricFamily("treadle_jobs", "Jobs in the store.", labels=["queue", "state"])
        waits = SummaryMetricFamily("treadle_wait_seconds", "From due to started, for each attempt.", labels=["queue"])
        runs = SummaryMetricFamily("treadle_run_seconds", "Run time of the attempts that completed.", labels=["queue"])
        for queue in queues:
            stats = queue.stats
            for state, count in stats.counts.items():
                jobs.add_metric([queue.name, state], count)
            waits.add_metric([queue.name], stats.total_started, stats.total_wait.total_seconds())
            runs.add_metric([queue.name], stats.total_completed, stats.total_time.total_seconds())
        yield from (jobs, waits, runs)
        for metric in _BY_QUEUE:
            family = metric.family(f"treadle_{metric.name}", metric.meaning, labels=["queue"])
            for queue in queues:
                family.add_metric([queue.name], metric.read(queue))
            yield family
        yield from _worker_metrics(self._app, queues)
        yield from _space_metrics(self._app)
        context = context_of(self._app)
        overdue = len(overdue_schedules(context, _MAX_OVERDUE))
        yield GaugeMetricFamily("treadle_overdue_schedules", "Schedules whose time passed with no job.", value=overdue)
        yield from task_metrics(context)


def _worker_metrics(app: App, queues: list[QueueInfo]) -> Iterator[Metric]:
    attendance, leased = Attendance(app.store), app.workers()
    yield GaugeMetricFamily("treadle_workers", "Live workers.", value=len(leased))
    lost = len(worker_problems(attendance, attendance.lost_workers()))
    yield GaugeMetricFamily("treadle_lost_workers", "Workers that were lost lately, or still hold jobs.", value=lost)

    workers = [worker for worker in leased if worker.id not in attendance.silent]
    yield GaugeMetricFamily("treadle_slots", "Slots of the live workers.", value=sum(each.slots for each in workers))
    in_use = sum(each.slots_in_use for each in workers)
    yield GaugeMetricFamily("treadle_slots_in_use", "Slots that have a job.", value=in_use)
    slots = GaugeMetricFamily("treadle_queue_slots", "Slots of the workers that serve the queue.", labels=["queue"])
    busy = GaugeMetricFamily("treadle_queue_slots_in_use", "Those that have a job, of any queue.", labels=["queue"])
    for queue in queues:
        serving = [each for each in workers if each.queues is None or queue.name in each.queues]
        slots.add_metric([queue.name], sum(each.slots for each in serving))
        busy.add_metric([queue.name], sum(each.slots_in_use for each in serving))
    yield from (slots, busy)


def _space_metrics(app: App) -> Iterator[Metric]:
    space = read_space(app.store)
    yield GaugeMetricFamily("treadle_store_full", "1 if the store is known to be out of space.", value=space.is_full)
    if space.used is not None:
        yield GaugeMetricFamily("treadle_store_used_bytes", "Memory or disk that the store takes.", value=space.used)
    if space.limit is not None:
        yield GaugeMetricFamily("treadle_store_limit_bytes", "The most that the store can take.", value=space.limit)


def render(app: App) -> tuple[bytes, str]:
    """The body of a scrape, and its content type."""
    registry = CollectorRegistry()
    registry.register(QueueCollector(app))
    return generate_latest(registry), CONTENT_TYPE_LATEST
