"""The thread that does a worker's upkeep, so that none of it delays a claim."""

import threading
import time

from treadle.client.hub import Hub
from treadle.lifecycle.upkeep import NEWCOMER_PATIENCE, keep_up
from treadle.worker.dispatcher import Dispatcher

_LONGEST_REST = 1.0
_PRUNING_PAUSE = 0.005  # between batches, so that a backlog of old jobs leaves room for new ones


class Caretaker:
    def __init__(self, hub: Hub, dispatcher: Dispatcher, poll: float) -> None:
        self._hub = hub
        self._dispatcher = dispatcher
        self._rest = min(poll, _LONGEST_REST)
        self._closing = False
        self._settled_at = time.monotonic() + NEWCOMER_PATIENCE
        self._thread = threading.Thread(target=self._run, name="treadle-upkeep", daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> None:
        self._closing = True
        self._dispatcher.attention.set()
        self._thread.join(timeout)

    def _trusts_leases(self) -> bool:
        return time.monotonic() >= self._settled_at and self._dispatcher.lease.trusts_others()

    def _run(self) -> None:
        dispatcher = self._dispatcher
        prune_at = 0.0
        while not self._closing:
            dispatcher.attention.clear()
            prune = time.monotonic() >= prune_at
            try:
                swept = keep_up(self._hub, self._trusts_leases, prune=prune)
                next_tick = time.monotonic() + (dispatcher.ticker.tick() if dispatcher.ticker else self._rest)
            except Exception as error:
                self._hub.report(error)
                time.sleep(self._rest)
                continue
            if prune:
                prune_at = time.monotonic() + (_PRUNING_PAUSE if swept.more else self._rest)
            if swept.attention or swept.expired or swept.lost:
                dispatcher.changed.set()
            elif not self._closing:
                dispatcher.attention.wait(min(prune_at, next_tick) - time.monotonic())
