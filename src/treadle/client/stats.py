"""Figures about jobs, and who is working on them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from treadle.client.hub import Hub
from treadle.lifecycle.declarations import TOPICS, all_records
from treadle.model.recipe import QUEUES
from treadle.model.records import PAUSED, SECOND, STATES, State
from treadle.model.times import to_datetime

_THROUGHPUT_SPAN = 60


@dataclass(frozen=True)
class Stats:
    counts: Mapping[State, int]
    total_completed: int  # the totals outlive pruning
    total_failed: int
    total_time: timedelta  # of the attempts that completed
    mean_time: timedelta
    throughput: float  # jobs completed a second, over the last 60 s
    oldest_ready: timedelta
    queues: Sequence[str]
    topics: Sequence[str]


@dataclass(frozen=True)
class WorkerInfo:
    id: str
    host: str
    pid: int
    queues: Sequence[str] | None
    tasks: Sequence[str]
    running: int
    seen_at: datetime


def read_stats(hub: Hub, queue: str | None = None) -> Stats:
    snapshot = hub.store.stats(_THROUGHPUT_SPAN * SECOND, _THROUGHPUT_SPAN * SECOND)
    lanes = [lane for lane in snapshot.lanes if queue in (None, lane.queue)]
    completed = sum(lane.totals.completed for lane in lanes)
    total_time = timedelta(microseconds=sum(lane.totals.run_time for lane in lanes))
    recent = sum(pulse.totals.completed for pulse in snapshot.pulses if queue in (None, pulse.queue))
    ready_since = min((lane.ready_since for lane in lanes if lane.ready_since is not None), default=snapshot.now)
    named = [queue] if queue else [*hub.queues, *all_records(hub.store, QUEUES), *all_records(hub.store, PAUSED)]
    return Stats(
        counts={state: sum(lane.counts.get(state, 0) for lane in lanes) for state in STATES},
        total_completed=completed,
        total_failed=sum(lane.totals.failed for lane in lanes),
        total_time=total_time,
        mean_time=total_time / max(completed, 1),
        throughput=recent / _THROUGHPUT_SPAN,
        oldest_ready=timedelta(microseconds=max(0, snapshot.now - ready_since)),
        queues=sorted({*named, *(lane.queue for lane in lanes)}),
        topics=[] if queue else sorted({*hub.subscriptions, *all_records(hub.store, TOPICS)}),
    )


def read_workers(hub: Hub) -> list[WorkerInfo]:
    workers = []
    for each in sorted(hub.store.workers()):
        about = json.loads(each.about)
        seen_at = to_datetime(each.seen_at)
        workers.append(
            WorkerInfo(each.id, about["host"], about["pid"], about["queues"], about["tasks"], each.running, seen_at)
        )
    return workers
