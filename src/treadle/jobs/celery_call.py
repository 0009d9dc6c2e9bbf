"""The arguments of an adopted Celery task, read from its job with no need of Celery."""

from typing import Any

from treadle.jobs.info import JobInfo, stored_job_of
from treadle.model.stored import parsed


def celery_call(job: JobInfo[Any]) -> str | None:
    """The call as Python would write it, or None for a job that holds no Celery message.

    It is made from `argsrepr` and `kwargsrepr`, so it hides what the sender hid, and loads no pickle.
    """
    if job.meta.get("framework") != "celery" or not (args := stored_job_of(job).args):
        return None

    def call(envelope: Any) -> str:
        given, named = (str(envelope["headers"][name]) for name in ("argsrepr", "kwargsrepr"))
        if given[:1] + given[-1:] in ("()", "[]"):
            given = given[1:-1].removesuffix(",")
        return f"{job.task}({', '.join(filter(None, (given, '' if named == '{}' else f'**{named}')))})"

    return parsed(args, lambda message: parsed(message["envelope"], call))
