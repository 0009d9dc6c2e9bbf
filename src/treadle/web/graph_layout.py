"""Lays out a job's graph in columns, each job to the right of those that it comes from."""

from collections import Counter
from typing import Any, NamedTuple

from treadle import Graph, JobInfo

_WIDTH, _HEIGHT = 200, 64  # of a box
_ACROSS, _DOWN = 256, 78  # from one box's corner to the next


class Box(NamedTuple):
    """Where one job is drawn."""

    job: JobInfo[Any]
    x: int
    y: int
    width: int = _WIDTH
    height: int = _HEIGHT


class GraphLayout(NamedTuple):
    """The shapes of a graph's picture."""

    width: int
    height: int
    boxes: list[Box]
    curves: list[str]  # SVG paths
    is_whole: bool
    opening: JobInfo[Any]  # the job to scroll to


def lay_out(graph: Graph, current: str) -> GraphLayout:
    """Places a box for each job, and an arrow for each of the graph's edges.

    The picture opens on the job that failed first, or else on the `current` one.
    """
    columns = {job.id: 0 for job in graph.jobs}
    for _ in graph.jobs:  # bounded, since reused ids can make a cycle
        for source, target in graph.edges:
            columns[target] = min(max(columns[target], columns[source] + 1), len(columns))
    sizes, placed, boxes = Counter(columns.values()), Counter[int](), {}
    tallest = max(sizes.values())
    for job in graph.jobs:
        column = columns[job.id]
        top = (tallest - sizes[column]) * _DOWN // 2 + placed[column] * _DOWN
        boxes[job.id] = Box(job, column * _ACROSS + 2, top + 2)
        placed[column] += 1
    curves = [_curve(boxes[source], boxes[target]) for source, target in graph.edges]
    width, height = max(sizes) * _ACROSS + _WIDTH + 4, (tallest - 1) * _DOWN + _HEIGHT + 4
    failed = [job for job in graph.jobs if job.state == "failed"]
    opening = min(failed, key=lambda job: job.finished_at or job.enqueued_at, default=boxes[current].job)
    return GraphLayout(width, height, list(boxes.values()), curves, graph.is_whole, opening)


def _curve(source: Box, target: Box) -> str:
    x, start, end = source.x + _WIDTH, source.y + _HEIGHT // 2, target.y + _HEIGHT // 2
    middle = (x + target.x) // 2
    return f"M{x} {start}C{middle} {start} {middle} {end} {target.x} {end}m-6 -4l6 4l-6 4"
