"""A sleep that a job's change cuts short, for code that polls something which the job writes."""

import threading
from typing import Self

from treadle.jobs.waiters import Waiter, add_waiter, remove_waiter
from treadle.model.errors import TreadleError
from treadle.stores.protocol import Store
from treadle.stores.types import FINISHED, StoredJob


class JobSleep:
    """The sleeps between one caller's polls. One waiter lasts through them, so that its reads can slow down."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._id: str | None = None
        self._waiter: Waiter | None = None
        self._watch(None)

    def sleep(self, seconds: float, id: str | None) -> None:
        """Sleeps, but ends early once if the job `id` ends or has ended. It may do so for any other change too."""
        if id != self._id:
            self._id = id
            job = self._read(id) if id else None
            self._watch(job)
            if job and job.state in FINISHED:
                return
        if self._unwoken.acquire(timeout=seconds) and (waiter := self._waiter):
            self._watch(None if waiter.error else waiter.job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self._watch(None)

    def _read(self, id: str) -> StoredJob | None:
        try:
            return self._store.get([id], payloads=False).get(id)
        except TreadleError:  # the caller's own poll decides what an outage means
            return None

    def _watch(self, job: StoredJob | None) -> None:
        if self._waiter:
            remove_waiter(self._store, self._waiter)
        self._waiter, self._unwoken = None, threading.Lock()
        self._unwoken.acquire()
        if job and job.state not in FINISHED:
            self._waiter = Waiter(job, self._unwoken.release, sees_all=False)
            add_waiter(self._store, self._waiter)
