"""The records of paused schedules. A paused schedule's cursor still moves, but its ticks make no jobs."""

from collections.abc import Sequence

from treadle.model.stored import parsed, to_text
from treadle.stores.protocol import Reader
from treadle.stores.types import Put

PAUSES = "schedule_pauses"  # a pause has a record under each of its schedule's `pause_names`, and each lists them all


def pausing(names: Sequence[str]) -> list[Put]:
    """The writes that pause the schedule which has these `pause_names`."""
    return [Put(PAUSES, name, to_text(names)) for name in names]


def unpausing(store: Reader, names: Sequence[str]) -> list[Put]:
    """The writes that delete a schedule's pause, under the names that it had then too. Empty if it is not paused."""
    texts = dict(zip(names, store.lookup([(PAUSES, name) for name in names]), strict=True))
    listed = {name for text in texts.values() for name in parsed(text, lambda found: [*map(str, found)]) or ()}
    return [Put(PAUSES, name, None) for name in listed | {name for name, text in texts.items() if text is not None}]
