"""The OPTIONS that say how each Django task runs: ISOLATED, and TASKS, which has options by module path."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings

from treadle import Backoff, InvalidOption
from treadle.contrib.django.options import backend_options, job_options
from treadle.extensions import suggest

# What a job gets when no option says otherwise.
_UNSET = {
    "backoff": Backoff.exponential(),
    "timeout": None,
    "expires": None,
    "keep": 24 * 3600,
    "keep_failed": None,
    "archive": False,
}
_OF_A_JOB = "attempts", *_UNSET, "dedupe"
# The name, the queue and the priority are Django's to give.
_OF_A_TASK = *_OF_A_JOB, "limits", "schedule", "retry_on", "isolated", "logs"


def task_options() -> dict[str, Mapping[str, Any]]:
    """The options of single tasks, from all of Treadle's backends."""
    merged: dict[str, Mapping[str, Any]] = {}
    for options in backend_options():
        if not isinstance(given := options.get("TASKS", {}), Mapping):
            raise InvalidOption(f"The option TASKS must map the module paths of tasks to options, not {given!r:.80}.")
        for path, own in given.items():
            _check_entry(path, own)
            if merged.setdefault(path, own) != own:
                raise InvalidOption(f"Two backends give options for {path!r}. Give them in one: they apply in all.")
    return merged


def options_of_backend(task: Any) -> Mapping[str, Any]:
    """The OPTIONS of the backend that a task is declared for, or none if that backend is not Treadle."""
    entry = settings.TASKS.get(task.backend, {})
    options: Mapping[str, Any] = entry.get("OPTIONS", {}) if entry.get("BACKEND", "").startswith("treadle.") else {}
    return options


def enqueue_options(backend: Mapping[str, Any], task: Any) -> dict[str, Any]:
    """The job options for an enqueue on a backend with these OPTIONS, which need not be the task's own backend."""
    unset = {name: _UNSET.get(name) for name in job_options(options_of_backend(task))}
    own = task_options().get(task.module_path, {})
    return unset | job_options(backend) | {name: own[name] for name in _OF_A_JOB if name in own}


def isolates(backend: Mapping[str, Any]) -> bool:
    """Whether a backend's OPTIONS have each `def` task run in a process of its own."""
    if not isinstance(isolated := backend.get("ISOLATED", True), bool):
        raise InvalidOption(f"The option ISOLATED must be True or False, not {isolated!r:.80}.")
    return isolated


def _check_entry(path: object, own: object) -> None:
    if not isinstance(path, str) or "." not in path or not all(map(str.isidentifier, path.split("."))):
        raise InvalidOption(f"The option TASKS takes module paths, such as 'shop.tasks.welcome', not {path!r:.80}.")
    if not isinstance(own, Mapping):
        raise InvalidOption(f"The option TASKS must give {path!r} a mapping of options, not {own!r:.80}.")
    for name in own:
        if name not in _OF_A_TASK:
            advice = suggest(str(name).lower(), _OF_A_TASK) or f" It takes {', '.join(_OF_A_TASK)}."
            raise InvalidOption(f"The option TASKS cannot give {path!r} the option {name!r}.{advice}")
