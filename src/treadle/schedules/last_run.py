"""A schedule's last run. Its job's follow-up notes how it ended, since the job may be pruned before the next tick."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs.spec import read_spec, with_options
from treadle.jobs.updates import update_with_retry
from treadle.model.stored import parsed, to_text
from treadle.schedules.overlap import JOBS, OUTCOMES, RecentJobs, read_jobs
from treadle.stores.protocol import Store
from treadle.stores.types import FINISHED, Micros, Patch, Put, State, StoredJob


class LastRun(NamedTuple):
    """The latest job of a schedule."""

    id: str
    at: Micros | None
    state: State | None  # None if the job went before its end was noted, as one from format 1 does


def last_runs(store: Store, schedules: Sequence[tuple[Sequence[str], str | None]]) -> list[LastRun | None]:
    """Reads the last run of each schedule, which is given as its names and its cursor's `last_job`."""
    keys = [(scope, name) for names, _ in schedules for name in names for scope in (JOBS, OUTCOMES)]
    texts = dict(zip(keys, store.lookup(keys), strict=True))
    lasts = [RecentJobs(store, names, old, [texts[JOBS, name] for name in names]).last for names, old in schedules]
    jobs = store.get(list({last[0] for last in lasts if last}), payloads=False) if any(lasts) else {}

    def run(names: Sequence[str], id: str, tick: Micros) -> LastRun:
        if job := jobs.get(id):
            return LastRun(id, tick or job.enqueued_at, job.state)
        noted = [parsed(texts[OUTCOMES, name], tuple) for name in names]
        return LastRun(id, tick or None, next((state for state in FINISHED if (id, state) in noted), None))

    return [run(names, *last) if last else None for (names, _), last in zip(schedules, lasts, strict=True)]


def last_manual_runs(store: Store, names: Sequence[str]) -> dict[str, str | None]:
    """For each schedule's name, the id of the latest job that `run_now` made."""
    texts = store.lookup([(JOBS, name) for name in names])
    return {name: RecentJobs(store, [name], texts=[text]).last_manual for name, text in zip(names, texts, strict=True)}


def noting_outcomes(store: Store, jobs: Sequence[StoredJob]) -> list[Put]:
    """The writes that note the end of each of these jobs that is finished, and is its schedule's last."""
    ended = [(name, job) for job in jobs if job.state in FINISHED and (name := read_spec(job.spec).schedule_name)]
    if not ended:
        return []
    names = list({name for name, _ in ended})
    texts = dict(zip(names, store.lookup([(JOBS, name) for name in names]), strict=True))
    lasts = {name: next(reversed(read_jobs(text)), None) for name, text in texts.items()}
    puts: list[Put] = []
    for name, job in ended:
        if lasts[name] == job.id:  # the second write only makes sure that the job is still the last
            puts += Put(OUTCOMES, name, to_text([job.id, job.state])), Put(JOBS, name, texts[name], texts[name])
    return puts


def follow(context: AppContext, names: Mapping[str, str]) -> None:
    """Has follow-up note the outcomes of jobs that stand for a schedule's run, though no tick of it made them.

    `names` has each job's schedule, by the job's id.
    """
    update_with_retry(context, list(context.store.get(list(names), payloads=False).values()), partial(_followed, names))


def _followed(names: Mapping[str, str], job: StoredJob) -> Patch | None:
    if read_spec(job.spec).schedule_name:
        return None
    spec, is_due = with_options(job.spec, schedule_name=names[job.id]), job.needs_followup or job.state in FINISHED
    return Patch(job.id, job.version, {"spec": spec, "has_followup": True, "needs_followup": is_due})
