"""The jobs of the messages that this process sent last. No index of a store finds a job by Celery's id."""

from collections import OrderedDict

_KEPT = 1000
_jobs: OrderedDict[str, str] = OrderedDict()  # threads share it with no lock, since each of its calls is atomic


def note_job(task_id: str, job_id: str) -> None:
    """Notes the job of a task's latest message."""
    _jobs[task_id] = job_id
    if len(_jobs) > _KEPT:
        _jobs.popitem(last=False)


def job_of(task_id: str) -> str | None:
    """The id of the task's job, if this process sent it lately."""
    return _jobs.get(task_id)
