"""Reads what became of each task's jobs over the last 30 days, whether or not the jobs are still stored."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Literal, NamedTuple

from treadle.context import AppContext
from treadle.jobs.history_counts import Counts, Histogram, add_counts, unpack
from treadle.jobs.history_records import (
    CHECKPOINTS,
    LONGEST_SPAN,
    MINUTE,
    REPORTS,
    TOTALS,
    checkpoint_name,
    parse_reports,
    parse_totals,
    read_scope,
    step_at,
)
from treadle.model.errors import InvalidOption
from treadle.model.stored import parsed
from treadle.model.times import Duration, to_datetime, to_micros
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Micros

Percentile = Literal["p50", "p95", "p99"]
PERCENTILES: dict[Percentile, int] = {"p50": 50, "p95": 95, "p99": 99}

_MAX_STEPS = 60  # in a chart


@dataclass(frozen=True)
class TaskHistory:
    """What became of one task's jobs between two times. A percentile is within 10%, and zero if nothing was timed."""

    task: str
    since: datetime
    until: datetime
    started: int  # attempts
    completed: int
    failed: int  # for good
    retried: int  # attempts that ended in an error or were lost, and left their job to run again
    throughput: float  # jobs completed a second
    run_time: Mapping[Percentile, timedelta]  # of the attempts that completed
    wait: Mapping[Percentile, timedelta]  # of each attempt, from when its job was due until it started


class Comparison(NamedTuple):
    """A task's history over a span that ends now, and over the span before that."""

    latest: TaskHistory
    before: TaskHistory


def read_totals(context: AppContext) -> dict[str, Counts]:
    """Each task's counts since its history began. They never go down, but a task that is idle for 60 days drops out."""
    return {task: total for task, [total] in _totals_at(context, None, [], context.store.now()).items()}


def read_history(context: AppContext, task: str, span: Duration) -> TaskHistory:
    """One task's history over a span that ends now."""
    now = context.store.now()
    return _between(context, task, [_start(now, _minutes(span))], now)[0]


def known_tasks(context: AppContext) -> set[str]:
    """The tasks that the app declares, and those that the store has ever had a job of."""
    return {*context.definitions, *(context.aliases.current(lane.task) for lane in context.store.stats().lanes)}


def compare_tasks(context: AppContext, span: Duration, task: str | None = None) -> list[Comparison]:
    """Compares the latest span with the one before, for one task or for all that are known, in order of name."""
    now, minutes = context.store.now(), _minutes(span)
    starts = [_start(now, 2 * minutes), _start(now, minutes)]
    found = _totals_at(context, task, starts, now)
    names = sorted({*found, *known_tasks(context)}) if task is None else [context.aliases.current(task)]
    pairs = (_differences(name, found.get(name), starts, now) for name in names)
    return [Comparison(latest, before) for before, latest in pairs]


def read_steps(context: AppContext, task: str, span: Duration) -> list[TaskHistory]:
    """One task's history in equal steps, oldest first. The last step ends now."""
    now, minutes = context.store.now(), _minutes(span)
    step = step_at(2 * minutes)
    step *= -(-minutes // (step * _MAX_STEPS))
    first = (now // MINUTE - minutes) // step * step
    return _between(context, task, range(first, now // MINUTE + 1, step), now)


def _minutes(span: Duration) -> int:
    minutes = -(-to_micros(span, "The span", positive=True) // MINUTE)
    if minutes > LONGEST_SPAN:
        raise InvalidOption(f"The span can be at most 30 days, not {timedelta(minutes=minutes)}.")
    return minutes


def _start(now: Micros, age: int) -> int:
    """The latest minute that is at least `age` minutes ago and whose totals are kept."""
    step = step_at(age)
    return (now // MINUTE - age) // step * step


def _between(context: AppContext, task: str, starts: Sequence[int], now: Micros) -> list[TaskHistory]:
    task = context.aliases.current(task)
    return _differences(task, _totals_at(context, task, starts, now).get(task), starts, now)


def _differences(task: str, totals: list[Counts] | None, starts: Sequence[int], now: Micros) -> list[TaskHistory]:
    times = [*(minute * MINUTE for minute in starts), now]
    return [
        _history(task, later.minus(earlier), since, until)
        for (since, earlier), (until, later) in pairwise(zip(times, totals or [Counts()] * len(times), strict=True))
    ]


def _history(task: str, counts: Counts, since: Micros, until: Micros) -> TaskHistory:
    return TaskHistory(
        task,
        to_datetime(since),
        to_datetime(until),
        started=counts.wait.size,
        completed=counts.completed,
        failed=counts.failed,
        retried=counts.retried,
        throughput=counts.completed * SECOND / max(until - since, SECOND),
        run_time=_percentiles(counts.run_time),
        wait=_percentiles(counts.wait),
    )


def _percentiles(histogram: Histogram) -> dict[Percentile, timedelta]:
    found = histogram.percentiles(list(PERCENTILES.values()))
    return {name: timedelta(microseconds=each) for name, each in zip(PERCENTILES, found, strict=True)}


def _totals_at(context: AppContext, task: str | None, minutes: Sequence[int], now: Micros) -> dict[str, list[Counts]]:
    """For one task or all, the totals from before each minute, and then the present ones. Aliases count as the task."""
    store, names = context.store, None if task is None else context.aliases.all_names([context.aliases.current(task)])
    reports, texts = _read_together(store, names)
    merged = _merged_at(store, texts, minutes)
    columns: list[dict[str, Counts]] = [{} for _ in range(len(minutes) + 1)]
    for name, totals in merged.items():
        for column, counts in zip(columns, totals, strict=True):
            add_counts(column, context.aliases.current(name), counts)
    for minute, by_task in parse_reports(reports, now):
        for name in by_task.keys() & (names or by_task):
            for column in columns[bisect_left(minutes, minute + 1) :]:
                add_counts(column, context.aliases.current(name), by_task[name])
    return {name: [column.get(name, Counts()) for column in columns] for name in columns[-1]}


def _read_together(store: Store, tasks: Sequence[str] | None) -> tuple[dict[str, str], Mapping[str, str | None]]:
    """Reads the reports and the totals. It reads again if a merge came in between, since a report might be in both."""
    totals: Mapping[str, str | None]
    while True:
        reports = read_scope(store, REPORTS)
        if tasks is None:
            totals = read_scope(store, TOTALS)
        else:
            totals = dict(zip(tasks, store.lookup([(TOTALS, task) for task in tasks]), strict=True))
        if None not in store.lookup([(REPORTS, name) for name in reports]):
            return reports, totals


def _merged_at(store: Store, texts: Mapping[str, str | None], minutes: Sequence[int]) -> dict[str, list[Counts]]:
    totals = {task: parse_totals(text) for task, text in texts.items()}
    # Nothing was counted between a minute and the next checkpoint, so that one has the minute's totals.
    wanted = {
        (task, minute): (CHECKPOINTS, checkpoint_name(task, kept[at]))
        for task, (_, kept) in totals.items()
        for minute in minutes
        if (at := bisect_left(kept, minute)) < len(kept)
    }
    found = dict(zip(wanted, store.lookup(list(wanted.values())), strict=True))
    result = {}
    for task, (present, _) in totals.items():
        row = [present]
        for minute in reversed(minutes):  # the span after a damaged checkpoint reads as empty
            row.append(parsed(found.get((task, minute)), unpack) or row[-1])
        result[task] = row[::-1]
    return result
