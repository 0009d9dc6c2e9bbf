"""How the dashboard and the command line order, compare and word the tasks' history."""

from collections.abc import Callable, Iterable
from typing import Literal

from treadle.jobs.history import PERCENTILES, Comparison, Percentile, TaskHistory

Measure = Literal["run", "wait"]
Figure = Callable[[TaskHistory], float | None]  # gives None if nothing was timed

_SAME = 1.2  # percentiles that differ by less may be those of neighbouring buckets


def seconds(history: TaskHistory, measure: Measure, percentile: Percentile) -> float | None:
    """A percentile of run time or of wait, or None if nothing was timed."""
    size, times = (history.completed, history.run_time) if measure == "run" else (history.started, history.wait)
    return times[percentile].total_seconds() if size else None


def _timing(measure: Measure, percentile: Percentile) -> Figure:
    return lambda history: seconds(history, measure, percentile)


FIGURES: dict[str, Figure] = {
    "completed": lambda history: history.completed,
    "failed": lambda history: history.failed,
    "retried": lambda history: history.retried,
    **{f"run-{each}": _timing("run", each) for each in PERCENTILES},
    **{f"wait-{each}": _timing("wait", each) for each in PERCENTILES},
}
SORTS = "task", *FIGURES, "change"


def ratio(comparison: Comparison, figure: str = "run-p95") -> float | None:
    """The latest figure over the one before. None if either is missing, or the one before is zero."""
    latest, before = map(FIGURES[figure], comparison)
    return latest / before if latest is not None and before else None


def trend(factor: float | None) -> str | None:
    """A ratio of durations in words, such as "2.0x slower"."""
    if not factor:
        return None
    if 1 / _SAME < factor < _SAME:
        return "about the same"
    return f"{factor:,.1f}x slower" if factor > 1 else f"{1 / factor:,.1f}x faster"


def sort_tasks(tasks: Iterable[Comparison], by: str) -> list[Comparison]:
    """Sorts by one of SORTS: names from A, and figures from the highest, with the busier task first in a tie."""

    def key(each: Comparison) -> tuple[float, int, str]:
        figure = None if by == "task" else ratio(each) if by == "change" else FIGURES[by](each.latest)
        activity = 0 if by == "task" else each.latest.started + each.latest.failed
        return 1 if figure is None else -figure, -activity, each.latest.task

    return sorted(tasks, key=key)


def duration_text(length: float | None) -> str:
    """A duration with at least two digits, since rounding to one would lose more than the histogram does."""
    if length is None:
        return "\N{EN DASH}"
    units = ("d", 86_400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)
    unit, size = next(((unit, size) for unit, size, least in units if length >= size * least), ("ms", 0.001))
    value = length / size
    return f"{value:.{0 if value >= 10 or not value else 1 if value >= 1 else 2}f} {unit}"


def rate_text(per_second: float) -> str:
    """A throughput, in the shortest unit of time that has a whole job."""
    units = ("a second", 1), ("a minute", 60), ("an hour", 3600)
    unit, size = next((each for each in units if per_second * each[1] >= 1), ("a day", 86_400))
    value = per_second * size
    return f"{value:,.{0 if value >= 10 or not value else 1 if value >= 1 else 2}f} {unit}"
