"""Maintenance of the tasks' history: merges reports into totals, and deletes what is too old.

Each write expects the records that it read, so any number of processes may do this at once.
"""

from collections.abc import Mapping, Sequence

from treadle.jobs.history_counts import Counts, pack
from treadle.jobs.history_records import (
    CHECKPOINTS,
    DAY,
    MINUTE,
    RECEIPT_KEEP,
    RECEIPTS,
    REPORTS,
    THINNED,
    TIERS,
    TOTALS,
    TaskTotals,
    checkpoint_name,
    parse_reports,
    parse_totals,
    read_scope,
    time_of,
    totals_text,
)
from treadle.model.stored import to_text
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Change, Micros, Put

# A merge rewrites each task's totals, so reports wait until there are this many, or one is this old.
_ENOUGH_REPORTS = 20
_LONGEST_WAIT: Micros = 30 * SECOND
_MAX_REPORTS = 200  # in one write


def merge_history(store: Store) -> None:
    """Merges the reports, if that is due. Once a day, it also thins the history of idle tasks."""
    while texts := store.records(REPORTS, limit=_MAX_REPORTS):
        now = store.now()
        if len(texts) < _ENOUGH_REPORTS and abs(now - time_of(min(texts))) < _LONGEST_WAIT:
            return
        if not _merge(store, texts, now):
            return  # another process is merging
        _thin_daily(store, now)
        if len(texts) < _MAX_REPORTS:
            return


def _merge(store: Store, texts: Mapping[str, str], now: Micros) -> bool:
    additions: dict[str, list[tuple[int, Counts]]] = {}
    for minute, by_task in parse_reports(texts, now):
        for task, counts in by_task.items():
            additions.setdefault(task, []).append((minute, counts))
    puts = [Put(REPORTS, name, None, text) for name, text in texts.items()]
    for task, text in zip(additions, store.lookup([(TOTALS, task) for task in additions]), strict=True):
        puts += _update(task, text, additions[task], now // MINUTE)
    return store.apply(Change(puts=puts)) is not None


def _update(task: str, text: str | None, additions: Sequence[tuple[int, Counts]], now: int) -> list[Put]:
    """The writes that add counts to a task's totals and thin its checkpoints. With no checkpoint left, all goes."""
    counts, stored = parse_totals(text)
    minutes = [minute for minute in stored if minute <= now + 1]  # a later one is from before the clock went back
    new: dict[int, Counts] = {}
    for minute, added in additions:
        if not minutes or minute > minutes[-1]:  # a late report counts in the latest minute
            minutes.append(minute)
            new[minute] = counts
        counts = counts.plus(added)
    kept = _thinned(minutes, now)
    if not additions and kept and kept == stored:
        return []
    return [
        Put(TOTALS, task, totals_text(TaskTotals(counts, kept)) if kept else None, text),
        *(Put(CHECKPOINTS, checkpoint_name(task, minute), None) for minute in set(stored).difference(kept)),
        *(Put(CHECKPOINTS, checkpoint_name(task, minute), to_text(pack(new[minute]))) for minute in new.keys() & kept),
    ]


def _thinned(minutes: Sequence[int], now: int) -> list[int]:
    """The first checkpoint in each step that a tier reaches."""
    kept: set[int] = set()
    for reach, step in TIERS:
        oldest = (now - reach - 1) // step * step  # a minute more, for a read that is under way
        kept.update({minute // step: minute for minute in reversed(minutes) if minute >= oldest}.values())
    return sorted(kept)


def _thin_daily(store: Store, now: Micros) -> None:
    [last], today = store.lookup([THINNED]), str(now // MINUTE // DAY)
    if last == today or store.apply(Change(puts=[Put(*THINNED, today, last)])) is None:
        return
    for task, text in read_scope(store, TOTALS).items():
        if puts := _update(task, text, (), now // MINUTE):
            store.apply(Change(puts=puts))
    while ended := [name for name in store.records(RECEIPTS) if time_of(name) < now - RECEIPT_KEEP]:
        store.apply(Change(puts=[Put(RECEIPTS, name, None) for name in ended]))
