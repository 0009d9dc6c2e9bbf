"""What the work in this package needs from the app around it."""

import logging
from collections.abc import Sequence
from typing import Literal, Protocol

from treadle.stores.protocol import Store

EventKind = Literal[
    "enqueued", "started", "progress", "completed", "retrying", "failed", "cancelled", "stalled", "timeout", "error"
]


class Site(Protocol):
    store: Store
    logger: logging.Logger
    max_payload: int

    def announce(self, kind: EventKind, ids: Sequence[str]) -> None:
        """Tells this process's listeners, if it has any."""
