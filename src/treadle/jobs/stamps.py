"""A short text for the state in which a person saw a job, so that an action can leave a job that has changed since."""

from hashlib import blake2b

from treadle.jobs.controls import is_archived
from treadle.jobs.spec import read_spec
from treadle.stores.types import StoredJob


def stamp(job: StoredJob) -> str:
    """Differs once the job has started, finished, been retried, moved, archived, asked to stop, or lost its id.

    A job that only falls due keeps its stamp, or a slow answer would spare it from being cancelled. The job's
    `version` would not do: follow-up raises that with no change that a person can see.
    """
    state = "ready" if job.state in ("scheduled", "retrying") else job.state
    times = job.run_at, job.started_at, job.finished_at
    spec = read_spec(job.spec)
    reruns_and_archive = spec.workflow.retried, is_archived(job), spec.reopened
    seen = job.seq, state, job.queue, job.attempt, job.request, times, *reruns_and_archive
    return blake2b(ascii(seen).encode(), digest_size=6).hexdigest()
