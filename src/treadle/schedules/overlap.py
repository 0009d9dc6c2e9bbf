"""The jobs that a schedule has made, which `overlap="skip"` waits for, and which no other timing makes again.

They are kept under the schedule's name, apart from its cursor, so they outlast a change of timing and a removal.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from treadle.model.names import check_name
from treadle.model.stored import parsed, to_text
from treadle.stores.protocol import Reader, Store
from treadle.stores.types import FINISHED, Change, Micros, Put

JOBS = "schedule_jobs"  # the record scope for each schedule's jobs, oldest first: each id with its `TickMade`
OUTCOMES = "schedule_outcomes"  # for each schedule, the id and the final state of its last job to finish
_REMOVED = "removed_schedules"  # the names whose record of jobs is kept only until those have finished
_MANUAL = "manual"
_KEPT = 50  # ids that are left when a record of twice as many is trimmed


class TickMade(NamedTuple):
    """What a schedule's job was made for."""

    tick: Micros
    work: str  # a fingerprint of the job's task, queue and arguments
    timing: str  # a fingerprint of the schedule's timing

    @classmethod
    def manual(cls, now: Micros) -> Self:
        """Stands for a run that a person asked for, which is no tick's twin."""
        return cls(now, "", _MANUAL)


class RecentJobs:
    """One reading of a schedule's jobs. The writes that it returns land only if nobody has written since."""

    def __init__(
        self, store: Reader, names: Sequence[str], last_job: str | None = None, texts: Sequence[str | None] = ()
    ) -> None:
        """`texts` are the records under these names, if the caller has read them already."""
        self._store = store
        self._texts = dict(zip(names, texts or store.lookup([(JOBS, name) for name in names]), strict=True))
        self._made: dict[str, TickMade] = {}
        for text in self._texts.values():
            self._made |= read_jobs(text)
        if last_job and not self._made:  # a cursor of format 1 has only this
            self._made[last_job] = TickMade(0, "", "")
        self._ids = list(self._made)

    def __contains__(self, id: str) -> bool:
        return id in self._made

    @property
    def last(self) -> tuple[str, Micros] | None:
        """The id of the latest job, and its tick, which is 0 if it is not known."""
        return (self._ids[-1], self._made[self._ids[-1]].tick) if self._ids else None

    @property
    def last_manual(self) -> str | None:
        """The id of the latest job that a person asked for."""
        return next((id for id in reversed(self._ids) if self._made[id].timing == _MANUAL), None)

    def ids_to_read(self, checks_overlap: bool) -> Sequence[str]:
        """The jobs that `adding` will read, or `unfinished` too."""
        return self._ids if checks_overlap or len(self._ids) >= 2 * _KEPT else ()

    def has_twin(self, new: TickMade) -> bool:
        """Whether another timing of the schedule has made the same job for the same moment."""
        return any(
            (each.tick, each.work) == (new.tick, new.work) and each.timing != new.timing for each in self._made.values()
        )

    def unfinished(self, now: Micros) -> str | None:
        """The id of one of the jobs that runs, or may yet. A finished job that a person has retried counts."""
        jobs = self._store.get(self._ids, payloads=False).values() if self._ids else ()
        left = (job for job in jobs if job.state not in FINISHED and (job.expires_at is None or job.expires_at > now))
        return next((job.id for job in left), None)

    def adding(self, jobs: Mapping[str, TickMade]) -> list[Put]:
        """The writes that note new jobs."""
        kept = self._ids if len(self._ids) < 2 * _KEPT else self._trimmed()
        return self._writes({**{id: self._made[id] for id in kept}, **jobs}) + [in_use(name) for name in self._texts]

    def replacing(self, absorbed: Mapping[str, str]) -> list[Put]:
        """The writes that put, in place of each job that was absorbed, the job that absorbed it."""
        jobs: dict[str, TickMade] = {}
        for id, made in self._made.items():
            jobs.pop(absorbed.get(id, id), None)  # so that the latest stays last
            jobs[absorbed.get(id, id)] = made
        return self._writes(jobs)

    def removing(self, now: Micros) -> list[Put]:
        """The writes for a schedule that is gone. Its unfinished jobs stay noted, since it may be added again."""
        keeps = self.unfinished(now)
        marks = [Put(_REMOVED, name, "true" if keeps else None) for name in self._texts]
        return self._writes(self._made if keeps else {}) + marks + [Put(OUTCOMES, name, None) for name in self._texts]

    def _trimmed(self) -> list[str]:
        """The newest ids, with unfinished jobs preferred, and then those that a person is likely to retry."""
        jobs = self._store.get(self._ids, payloads=False)
        ids = [id for id in self._ids if id in jobs]
        ranked = sorted(ids, key=lambda id: (jobs[id].state not in FINISHED, jobs[id].state != "completed"))
        kept = set(ranked[-_KEPT:])
        return [id for id in ids if id in kept]

    def _writes(self, jobs: Mapping[str, TickMade]) -> list[Put]:
        return [Put(JOBS, name, to_text(jobs) if jobs else None, text) for name, text in self._texts.items()]


def read_jobs(text: str | None) -> dict[str, TickMade]:
    """Parses a schedule's record of jobs. A corrupt one has none."""
    return parsed(text, _jobs) or {}


def _jobs(found: Any) -> dict[str, TickMade]:
    return {check_name(id, "A job's id"): TickMade(*made) for id, made in found.items()}


def in_use(name: str) -> Put:
    """The write that keeps `forget_removed` from a schedule which has come back."""
    return Put(_REMOVED, name, None)


def forget_removed(store: Store, now: Micros) -> None:
    """Deletes the records of jobs that removed schedules left, once those jobs have finished."""
    for name, mark in store.records(_REMOVED, limit=200).items():
        recent = RecentJobs(store, [name])
        if not recent.unfinished(now):
            store.apply(
                Change(
                    puts=[put._replace(expect=mark) if put.scope == _REMOVED else put for put in recent.removing(now)]
                )
            )
