"""A handle on one queue."""

from typing import Any

from treadle.client.hub import Hub
from treadle.client.jobs import Jobs
from treadle.client.stats import Stats, read_stats
from treadle.client.twin import twin
from treadle.lifecycle.backlog import paused_among
from treadle.model.records import PAUSED, Change, Put


class Queue:
    def __init__(self, hub: Hub, name: str) -> None:
        self._hub = hub
        self.name = name
        self.jobs: Jobs[Any] = Jobs(hub).filter(queue=name)

    def pause(self) -> None:
        """No worker starts its jobs. Those that are running go on, and enqueues are accepted."""
        self._hub.store.apply(Change(puts=[Put(PAUSED, self.name, "true")]))

    def resume(self) -> None:
        self._hub.store.apply(Change(puts=[Put(PAUSED, self.name, None)]))

    def is_paused(self) -> bool:
        return bool(paused_among(self._hub.store, [self.name]))

    def stats(self) -> Stats:
        return read_stats(self._hub, self.name)

    apause = twin(pause)
    aresume = twin(resume)
    ais_paused = twin(is_paused)
    astats = twin(stats)

    def __repr__(self) -> str:
        return f"<Queue {self.name}>"
