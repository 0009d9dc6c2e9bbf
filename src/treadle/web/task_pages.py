"""The list of tasks, and the page of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from treadle import TaskHistory
from treadle.app import context_of
from treadle.jobs.history import compare_tasks, known_tasks, read_steps
from treadle.jobs.history_summary import FIGURES, SORTS, duration_text, rate_text, ratio, sort_tasks, trend
from treadle.model.errors import suggest
from treadle.web.display import number
from treadle.web.rendering import render


class Span(NamedTuple):
    """A span that the pages offer."""

    seconds: int
    label: str


_SPANS = {
    "1h": Span(3600, "hour"),
    "1d": Span(86_400, "day"),
    "7d": Span(7 * 86_400, "week"),
    "30d": Span(30 * 86_400, "30 days"),
}
_HELPERS = {"FIGURES": FIGURES, "duration": duration_text, "rate": rate_text, "ratio": ratio, "trend": trend}


class Step(NamedTuple):
    """One step of a chart: the height of each series, from 0 to 100."""

    heights: list[float]
    label: str


class Chart(NamedTuple):
    """A chart whose series are drawn over each other, the first at the back."""

    title: str
    series: Sequence[str]  # keys of FIGURES
    peak: str
    steps: list[Step]


def tasks(request: Request) -> Response:
    """Lists the tasks, each with its history over a span."""
    span, sort = _choice(request, "span", list(_SPANS), "1d"), _choice(request, "sort", SORTS, "completed")
    found = sort_tasks(compare_tasks(context_of(request.app.state.treadle), _SPANS[span].seconds), sort)
    return render(request, "tasks", tasks=found, span=span, spans=_SPANS, sort=sort, sorts=SORTS, **_HELPERS)


def task(request: Request) -> Response:
    """Shows one task's history over a span, beside the span before."""
    context, span = context_of(request.app.state.treadle), _choice(request, "span", list(_SPANS), "1d")
    name = context.aliases.current(request.path_params.get("name") or request.query_params.get("name", ""))
    if name not in (known := known_tasks(context)):
        detail = f"The store knows of no task {name!r:.300}.{suggest(name, known)}"
        return render(request, "error", 404, title="No such task", detail=detail, code=404)
    [comparison] = compare_tasks(context, _SPANS[span].seconds, name)
    steps = read_steps(context, name, _SPANS[span].seconds)
    charts = [
        _chart("Completed", ["completed"], steps, _count),
        _chart("Failed", ["failed"], steps, _count),
        _chart("Retried", ["retried"], steps, _count),
        _chart("Run time", ["run-p99", "run-p95", "run-p50"], steps, duration_text),
        _chart("Wait", ["wait-p99", "wait-p95", "wait-p50"], steps, duration_text),
    ]
    values = {"comparison": comparison, "charts": charts, "first": steps[0]}
    return render(request, "task", name=name, span=span, spans=_SPANS, **values, **_HELPERS)


def _choice(request: Request, name: str, choices: Sequence[str], default: str) -> str:
    if (given := request.query_params.get(name) or default) not in choices:
        raise HTTPException(400, f"The {name} must be one of {', '.join(choices)}, not {given!r:.80}.")
    return given


def _count(value: float | None) -> str:
    return number(value or 0)


def _chart(title: str, series: list[str], steps: Sequence[TaskHistory], show: Callable[[float | None], str]) -> Chart:
    rows = [[FIGURES[name](step) for name in series] for step in steps]
    peak = max(row[0] or 0 for row in rows)

    def draw(step: TaskHistory, row: list[float | None]) -> Step:
        figures = [f"{name.rpartition('-')[2]} {show(value)}" for name, value in zip(series, row, strict=True)]
        heights = [round(max(value / peak * 100, 2), 1) if value else 0 for value in row]
        return Step(heights, f"From {step.since:%b %d %H:%M} UTC: {', '.join(reversed(figures))}")

    return Chart(title, series, show(peak), list(map(draw, steps, rows)))
