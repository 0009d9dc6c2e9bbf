"""The records that hold the tasks' history.

Whoever sees attempts end writes a *report*, under a name of its own, so writers never contend. Maintenance merges
reports into each task's totals, which only grow. Before the first report of a minute it keeps a *checkpoint*, a copy of
the totals. So any span is the difference of two records, however long it is, and old checkpoints are simply thinned.
"""

from collections.abc import Mapping, Sequence
from operator import index
from typing import NamedTuple

from treadle.jobs.history_counts import Counts, pack, unpack
from treadle.model.names import new_id
from treadle.model.stored import parsed, to_text
from treadle.stores.protocol import Reader
from treadle.stores.types import SECOND, Micros, Put

REPORTS = "history:reports"  # by `report_name`: counts by task
RECEIPTS = "history:receipts"  # by `report_name`: shows a report's writer that it landed, even once it is merged
TOTALS = "history:totals"  # by task
CHECKPOINTS = "history:checkpoints"  # by `checkpoint_name`
THINNED = "history", "thinned"  # the day on which idle tasks' checkpoints were last thinned

MINUTE: Micros = 60 * SECOND
HOUR, DAY = 60, 1440  # in minutes, which are the unit of checkpoints
LONGEST_SPAN = 30 * DAY
RECEIPT_KEEP: Micros = DAY * MINUTE
# How far back checkpoints are kept, and how far apart. Each reaches twice as far as a span, for the span before it.
TIERS = (2 * HOUR, 1), (2 * DAY, HOUR), (14 * DAY, 6 * HOUR), (2 * LONGEST_SPAN, DAY)

_PAGE = 1000


class Report(NamedTuple):
    """Counts that have yet to be merged."""

    minute: int
    by_task: dict[str, Counts]


class TaskTotals(NamedTuple):
    """All that has been merged for one task."""

    counts: Counts = Counts()
    checkpoints: Sequence[int] = ()  # their minutes since the epoch, oldest first


def report_name(now: Micros) -> str:
    """A new name, which sorts by time."""
    return f"{now:017d} {new_id()}"


def time_of(name: str) -> Micros:
    """The time in a report's name, or 0 if that is damaged."""
    return int(name[:17]) if name[:17].isdecimal() else 0


def put_report(name: str, by_task: Mapping[str, Counts]) -> Put:
    """The write of a report."""
    return Put(REPORTS, name, to_text({task: pack(counts) for task, counts in by_task.items()}))


def parse_reports(texts: Mapping[str, str], now: Micros) -> list[Report]:
    """Reads reports, oldest first. A damaged one is empty, and one from a clock that is ahead counts as new."""
    return [
        Report(
            min(time_of(name), now) // MINUTE,
            parsed(text, lambda found: {task: unpack(each) for task, each in found.items()}) or {},
        )
        for name, text in sorted(texts.items())
    ]


def totals_text(totals: TaskTotals) -> str:
    """The value of a record in TOTALS."""
    return to_text([pack(totals.counts), totals.checkpoints])


def parse_totals(text: str | None) -> TaskTotals:
    """Reads a record in TOTALS. If it is missing or damaged, the task's history begins again."""
    return parsed(text, lambda found: TaskTotals(unpack(found[0]), list(map(index, found[1])))) or TaskTotals()


def checkpoint_name(task: str, minute: int) -> str:
    """The name of the record that has a task's totals from before this minute."""
    return f"{minute} {task}"


def step_at(age: int) -> int:
    """The minutes between the checkpoints that are kept at this age."""
    return next(step for reach, step in TIERS if age <= reach)


def read_scope(reader: Reader, scope: str) -> dict[str, str]:
    """All the records of a scope."""
    found = page = reader.records(scope, limit=_PAGE)
    while len(page) == _PAGE:
        page = reader.records(scope, after=max(page), limit=_PAGE)
        found |= page
    return found
