"""How a job holds a call of a Django task."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from treadle import JobInfo, RunningJob
from treadle.contrib.django.lookup import find_task
from treadle.contrib.django.parameters import Layout, Parameters
from treadle.contrib.django.values import from_stored, to_stored

BY_PATH = "django.task"  # the task whose jobs name their Django task in an argument


class StoredCall(NamedTuple):
    """A call, with the options that Django's results report and a job does not have."""

    task: Any
    args: list[Any]
    kwargs: dict[str, Any]
    backend: str
    priority: int
    run_after: datetime | None
    enqueued_at: datetime  # by the caller's clock, since the store gives its own time only to a later read

    def own_arguments(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The arguments and the meta for a job under the task's own name."""
        parameters = Parameters(self.task)
        values = parameters.by_name(self.args, self.kwargs)
        meta = {
            "django.enqueued_at": self.enqueued_at.isoformat(),
            "django.backend": self.backend,
            "django.priority": str(self.priority),
            "django.layout": json.dumps(parameters.layout(len(self.args))),
        }
        if self.run_after:
            meta["django.run_after"] = self.run_after.isoformat()
        return {name: to_stored(value) for name, value in values.items()}, meta

    def path_arguments(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The arguments and the meta for a job of BY_PATH."""
        values = {
            "path": self.task.module_path,
            "args": to_stored(self.args),
            "kwargs": to_stored(self.kwargs),
            "backend": self.backend,
            "priority": self.priority,
            "run_after": self.run_after and self.run_after.isoformat(),
        }
        return values, {"django.enqueued_at": self.enqueued_at.isoformat()}

    @classmethod
    def of(cls, job: RunningJob | JobInfo[Any], values: Mapping[str, Any]) -> "StoredCall":
        """Reads a job that has these arguments. One from a schedule or the command line has no meta."""
        meta = job.meta
        enqueued_at = _moment(meta.get("django.enqueued_at")) or job.enqueued_at
        values = {name: from_stored(value) for name, value in values.items()}
        if job.task == BY_PATH:
            task, args, kwargs = find_task(values["path"]), values["args"], values["kwargs"]
            backend, priority, run_after = values["backend"], values["priority"], values["run_after"]
        else:
            task = find_task(job.task)
            stored = meta.get("django.layout")
            layout = Layout(*json.loads(stored)) if stored else Parameters(task).layout_for(values)
            args, kwargs = layout.as_call(values)
            backend, run_after = meta.get("django.backend", task.backend), meta.get("django.run_after")
            priority = int(meta.get("django.priority", task.priority))
        return cls(task, args, kwargs, backend, priority, _moment(run_after), enqueued_at)


def _moment(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
