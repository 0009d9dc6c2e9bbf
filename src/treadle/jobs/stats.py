"""Figures about jobs, queues and topics, for dashboards and alerts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from treadle.context import AppContext
from treadle.jobs.backlog import paused_among
from treadle.jobs.lost import Attendance
from treadle.jobs.startable import LaneName, Startable, read_startable
from treadle.model.constants import QUEUES
from treadle.model.errors import InvalidOption
from treadle.model.times import Duration, to_datetime, to_micros
from treadle.stores.records import all_records
from treadle.stores.types import BUCKET_KEEP, PAUSED, SECOND, STATES, Snapshot, State, Totals
from treadle.tasks.subscriptions import TOPICS, topic_scope

_THROUGHPUT_SPAN = 60


@dataclass(frozen=True)
class Stats:
    """The counts and totals of one queue, or of all."""

    counts: Mapping[State, int]
    total_started: int  # attempts; the totals outlive pruning
    total_completed: int
    total_failed: int
    total_wait: timedelta  # of the attempts that started, since each was due
    total_time: timedelta  # of the attempts that completed
    mean_time: timedelta
    throughput: float  # jobs completed a second, over the last 60 s
    oldest_ready: timedelta
    queues: Sequence[str]
    tasks: Sequence[str]  # that have had a job
    topics: Sequence[str]
    startable: int = 0  # ready jobs that no limit or pause holds back; under limits with keys, at least this many
    oldest_startable: timedelta = timedelta()  # how long the oldest of those has waited


@dataclass(frozen=True)
class QueueInfo:
    """One queue's state and figures."""

    name: str
    paused: bool
    workers: int  # the live ones that serve it
    unserved: Sequence[str]  # tasks with ready jobs here that no live worker would take
    stats: Stats


@dataclass(frozen=True)
class Activity:
    """What happened in one step of time."""

    at: datetime  # the start of its step
    started: int
    completed: int
    failed: int
    mean_wait: timedelta  # of the attempts that started
    mean_time: timedelta  # of those that completed


def read_stats(context: AppContext, queue: str | None = None) -> Stats:
    """Reads the figures of one queue, or of all."""
    snapshot, queues = _take_snapshot(context)
    startable = read_startable(context.store, snapshot, paused_among(context.store, queues))
    if queue:
        return _sum_stats(snapshot, startable, [queue], [])
    topics = sorted({*context.subscriptions, *all_records(context.store, TOPICS)})
    return _sum_stats(snapshot, startable, queues, topics)


def _take_snapshot(context: AppContext) -> tuple[Snapshot, list[str]]:
    """Reads the store's figures, and the name of every queue that has had a job, or is declared or paused."""
    snapshot = context.store.stats(_THROUGHPUT_SPAN * SECOND, _THROUGHPUT_SPAN * SECOND)
    named = {*context.queues, *all_records(context.store, QUEUES), *all_records(context.store, PAUSED)}
    return snapshot, sorted(named | {lane.queue for lane in snapshot.lanes})


def _sum_stats(
    snapshot: Snapshot, startable: Mapping[LaneName, Startable], queues: list[str], topics: list[str]
) -> Stats:
    wanted = set(queues)
    lanes = [lane for lane in snapshot.lanes if lane.queue in wanted]
    totals = _sum_totals(lane.totals for lane in lanes)
    recent = sum(bucket.totals.completed for bucket in snapshot.buckets if bucket.queue in wanted)
    ready_since = min((lane.ready_since for lane in lanes if lane.ready_since is not None), default=snapshot.now)
    could_start = [each for (queue, _), each in startable.items() if queue in wanted]
    startable_since = min((each.since for each in could_start), default=snapshot.now)
    return Stats(
        counts={state: sum(lane.counts.get(state, 0) for lane in lanes) for state in STATES},
        total_started=totals.started,
        total_completed=totals.completed,
        total_failed=totals.failed,
        total_wait=timedelta(microseconds=totals.wait_time),
        total_time=timedelta(microseconds=totals.run_time),
        mean_time=timedelta(microseconds=totals.run_time) / max(totals.completed, 1),
        throughput=recent / _THROUGHPUT_SPAN,
        oldest_ready=timedelta(microseconds=max(0, snapshot.now - ready_since)),
        queues=queues,
        tasks=sorted({lane.task for lane in lanes}),
        topics=topics,
        startable=sum(each.jobs for each in could_start),
        oldest_startable=timedelta(microseconds=max(0, snapshot.now - startable_since)),
    )


def _sum_totals(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


def read_queues(context: AppContext) -> list[QueueInfo]:
    """Reads each queue's state and figures, by name."""
    snapshot, names = _take_snapshot(context)
    paused, workers = paused_among(context.store, names), Attendance(context.store).present
    startable = read_startable(context.store, snapshot, paused)
    queues = []
    for name in names:
        serving = [worker for worker in workers if worker.queues is None or name in worker.queues]
        served = {task for worker in serving for task in worker.tasks}
        ready = {lane.task for lane in snapshot.lanes if lane.queue == name and lane.counts.get("ready")}
        stats = _sum_stats(snapshot, startable, [name], [])
        queues.append(QueueInfo(name, name in paused, len(serving), sorted(ready - served), stats))
    return queues


def read_activity(context: AppContext, span: Duration, step: Duration, queue: str | None) -> list[Activity]:
    """Reads the last `span` of activity in steps, oldest first, with the empty steps too."""
    length, stride = to_micros(span, "The span", positive=True), to_micros(step, "The step", positive=True)
    if length > BUCKET_KEEP or stride % SECOND:
        raise InvalidOption("The span must be an hour at most, and the step a whole number of seconds.")
    snapshot = context.store.stats(length, stride)
    steps: defaultdict[int, list[Totals]] = defaultdict(list)
    for bucket in snapshot.buckets:
        if queue in (None, bucket.queue):
            steps[bucket.at].append(bucket.totals)
    found = []
    for at in range(((snapshot.now - length) // stride + 1) * stride, snapshot.now + 1, stride):
        totals = _sum_totals(steps[at])
        wait = timedelta(microseconds=totals.wait_time / max(totals.started, 1))
        time = timedelta(microseconds=totals.run_time / max(totals.completed, 1))
        found.append(Activity(to_datetime(at), totals.started, totals.completed, totals.failed, wait, time))
    return found


def read_topics(context: AppContext) -> dict[str, list[str]]:
    """Reads each topic's subscribed tasks, from the store and from this app."""
    return {
        topic: sorted(
            {
                *map(context.aliases.current, all_records(context.store, topic_scope(topic))),
                *context.subscriptions.get(topic, ()),
            }
        )
        for topic in sorted({*context.subscriptions, *all_records(context.store, TOPICS)})
    }
