"""Lets the steps of concurrent jobs share one write, and so one commit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from treadle.model.batcher import RequestBatcher
from treadle.stores.protocol import Store
from treadle.stores.types import Change

_MOST_CHARS = 16_384  # of one caller's values, so that a full batch is still a write that a store accepts


def can_share(change: Change) -> bool:
    """Whether a change is small enough to share a write."""
    return sum(len(put.value or "") for put in change.puts) <= _MOST_CHARS


class SharedWrites:
    """Applies changes that have `held` and no new jobs. Those that arrive during one write share the next.

    Each method says whether the change landed. One stale change keeps all that shared its write from landing, so after
    False a caller must try again on its own.
    """

    def __init__(self, find_store: Callable[[], Store]) -> None:
        self._find_store = find_store
        self._batcher = RequestBatcher(self._apply_together)
        self._writing_in_place = threading.Lock()

    def write(self, change: Change) -> bool:
        """Blocks until the write is done. A caller that is alone makes it in its own thread, which is quicker."""
        if not self._writing_in_place.acquire(blocking=False):
            return self._batcher.submit_from_thread(change).result()
        try:
            return self._find_store().apply(change) is not None
        finally:
            self._writing_in_place.release()

    async def awrite(self, change: Change) -> bool:
        """The async form of `write`. Cancelling it does not stop the write."""
        return await self._batcher.submit(change)

    def after_queued(self) -> Future[bool]:
        """A future that is done once the writes that are queued now are."""
        return self._batcher.submit_from_thread(Change())

    def _apply_together(self, changes: list[Change]) -> list[bool]:
        held: dict[str, str] = {}
        # Two attempts of one job may be here, of which at most one holds it. The later one tries on its own.
        fits = [all(held.setdefault(id, token) == token for id, token in each.held.items()) for each in changes]
        shared = [each for each, is_in in zip(changes, fits, strict=True) if is_in]
        patches = {patch.id: patch for each in shared for patch in each.patches}
        puts = {(put.scope, put.name): put for each in shared for put in each.puts}
        together = Change(list(patches.values()), list(puts.values()), held=held)
        landed = not held or self._find_store().apply(together) is not None
        return [landed and is_in for is_in in fits]
