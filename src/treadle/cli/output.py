"""Tables for people, and JSON lines for scripts.

The commands import rich only where they use it, so that a worker's processes and a health check start without it.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from math import isfinite
from typing import TYPE_CHECKING, Any

import click

from treadle.cli.logs import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")

_GAP = "  "
_COLOURS = {
    "failed": "red",
    "lost": "red",
    "retrying": "yellow",
    "running": "cyan",
    "completed": "green",
    "paused": "yellow",
}


def console() -> "Console":
    """A console for standard output. Into a pipe, it wraps and cuts no line."""
    from rich.console import Console

    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Text":
    """Lays out rows in columns.

    No cell is folded, so that an id can be copied. On a narrow terminal, each note gets a line of its own, and if that
    is not enough, columns of zeros go.
    """
    from rich.text import Text

    lines = [[Text(heading, "bold") for heading in headings], *([*map(cell, row)] for row in rows)]
    widths = {at: max(line[at].cell_len for line in lines) + len(_GAP) for at in range(len(headings))}
    room = console().width + len(_GAP)
    notes_below = headings[-1] == "Note" and sum(widths.values()) > room
    if notes_below:
        widths.popitem()
    if sum(widths.values()) > room:
        widths = {at: width for at, width in widths.items() if any(line[at].plain != "0" for line in lines[1:])}
    printed = []
    for line in lines:
        printed.append(Text().join(line[at] + " " * (width - line[at].cell_len) for at, width in widths.items()))
        printed[-1].rstrip()
        if notes_below and line is not lines[0] and line[-1]:
            printed.append(Text(_GAP) + line[-1])
    return Text("\n").join(printed)


def cell(value: object) -> "Text":
    """Formats one value for a table. It returns `Text`, so that nothing in a job is read as markup."""
    from rich.text import Text

    if isinstance(value, datetime):
        seconds = (datetime.now(UTC) - value).total_seconds()
        text = f"{span(seconds)} ago" if seconds > -0.5 else f"in {span(-seconds)}"
    elif isinstance(value, timedelta):
        text = span(value.total_seconds()) if value else "-"
    else:
        text = "-" if value is None else f"{value:,}" if type(value) is int else str(value)
    return Text(printable(text).replace("\n", " "), style=_COLOURS.get(text, ""))


def span(seconds: float) -> str:
    """A length of time in the largest unit that suits it."""
    for unit, size in ("d", 86_400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size * (1 if unit == "s" else 2):
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def shortened(text: str, width: int) -> str:
    """The text, cut to `width` characters with an ellipsis."""
    return text if len(text) <= width else text[: width - 1] + "…"


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], empty: str) -> None:
    """Prints a table, or the sentence `empty` if there are no rows."""
    if not rows:
        return click.echo(empty)
    screen = console()
    with screen.capture() as captured:
        screen.print(table(headings, rows), soft_wrap=True)
    return click.echo(captured.get(), nl=False, color=screen.is_terminal)


def print_json(value: object) -> None:
    """Prints a value as one line of JSON."""
    click.echo(json.dumps(_plain(value)))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, float) and not isfinite(value):
        return json.dumps(value)  # strict parsers refuse a bare NaN
    return value if isinstance(value, str | int | float | None) else str(value)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, only on a terminal, and gives the function that advances it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.advance(task, done)
