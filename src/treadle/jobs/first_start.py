"""When a job first started. A store keeps only the latest start, so other writes carry the first one along.

The job's errors have it once an attempt has failed, and its spec once a step was stored or a person retried the job.
"""

from treadle.jobs.outcomes import start_in_errors
from treadle.jobs.spec import read_spec, with_workflow
from treadle.stores.types import Fields, Micros, StoredJob


def first_start(job: StoredJob) -> Micros | None:
    """The start of the job's first attempt, or None if it has had none."""
    if job.started_at is None:
        return None
    if noted := read_spec(job.spec).workflow.first_started_at:
        return noted
    return min(start_in_errors(job.errors) or job.started_at, job.started_at)


def with_first_start(job: StoredJob, fields: Fields) -> Fields:
    """The fields of a patch, with the first start noted in the spec unless it is there already."""
    if job.started_at is None or read_spec(job.spec).workflow.first_started_at:
        return fields
    return fields | {"spec": with_workflow(fields.get("spec", job.spec), first_started_at=first_start(job))}
