"""How a supervisor learns that a handler with a timeout has begun.

The child must say so before the handler can take the GIL and keep it. A message for each job would cost more than all
the rest of a short job, so the child writes to memory that the two share, and the supervisor reads that now and then.
"""

from collections.abc import Iterable
from hashlib import blake2s
from multiprocessing.context import SpawnContext
from typing import Any

from treadle.worker.executor import AttemptKey

_CELL_BYTES = 32


class TimedJobs:
    """A cell for each running handler of one child that has a timeout, with a digest of its key.

    A cell is not cleared when its handler ends, since the supervisor asks only about the jobs that the child still has.
    """

    def __init__(self, memory: Any) -> None:
        self._cells = memoryview(memory).cast("B")
        self._free = list(range(0, len(self._cells), _CELL_BYTES))[::-1]  # offsets; the lowest are used first
        self._taken: dict[AttemptKey, int] = {}

    @staticmethod
    def new_memory(spawn: SpawnContext, most_jobs: int) -> Any:
        """Makes the memory for one child, which can be passed to it as an argument."""
        return spawn.RawArray("B", most_jobs * _CELL_BYTES)

    def add(self, key: AttemptKey) -> None:
        """In the child, says that a handler is about to begin. Any thread may call this."""
        self._taken[key] = start = self._free.pop()
        self._cells[start : start + _CELL_BYTES] = _digest(key)

    def discard(self, keys: Iterable[AttemptKey]) -> None:
        """In the child, frees the cells that these attempts have. Call it before the supervisor hears of their end."""
        self._free += [self._taken.pop(key) for key in keys if key in self._taken]

    def begun(self, keys: Iterable[AttemptKey]) -> list[AttemptKey]:
        """In the supervisor, those of the attempts that the child has added."""
        cells = self._cells.tobytes()
        written = {cells[start : start + _CELL_BYTES] for start in range(0, len(cells.rstrip(b"\0")), _CELL_BYTES)}
        return [key for key in keys if _digest(key) in written] if written else []


def _digest(key: AttemptKey) -> bytes:
    return blake2s("\n".join(key).encode()).digest()
