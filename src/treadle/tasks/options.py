"""Checks the options that users give, and converts each to its setting."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import astuple
from typing import Any, cast

from treadle.limits.dedupe import check_dedupe
from treadle.limits.rules import check_limits
from treadle.model.backoff import Backoff
from treadle.model.constants import LARGEST_META
from treadle.model.errors import InvalidOption, suggest
from treadle.model.names import check_count, check_flag, check_id, check_name
from treadle.model.times import Micros, to_micros, to_moment
from treadle.tasks.aliases import check_aliases
from treadle.tasks.settings import Dependency, FailureHandler, Settings

Check = Callable[[Any, str], Any]  # takes a value and what to call it in an error, and returns the value converted


def optional(check: Check) -> Check:
    """The same check, which also lets None through."""
    return lambda value, what: None if value is None else check(value, what)


def as_given(value: object, what: str) -> object:
    """The check for an option that takes anything."""
    return value


def check_meta(value: object, what: str) -> dict[str, str]:
    """A copy of a mapping of strings that is within the limit of size."""
    if not isinstance(value, Mapping) or not all(isinstance(text, str) for pair in value.items() for text in pair):
        raise InvalidOption(f"{what} must map strings to strings.")
    if sum(len(key) + len(text) for key, text in value.items()) > LARGEST_META:
        raise InvalidOption(f"{what} must have at most {LARGEST_META} characters in all. Pass more as an argument.")
    return dict(value)


def check_inherit(value: object, what: str) -> list[str]:
    """Checks a list of the names of meta entries."""
    if not isinstance(value, list | tuple):
        raise InvalidOption(f"{what} must be a list of names in meta, such as ['tenant'], not {value!r:.80}.")
    return [check_id(name, f"A name in {what}") for name in value]


def check_arguments(value: object, what: str) -> dict[str, Any]:
    """A copy of a mapping from parameter names to values."""
    if not isinstance(value, Mapping):
        raise InvalidOption(f"{what} must map parameter names to values.")
    return dict(value)


def _period(value: object, what: str) -> Micros:
    return to_micros(value, what, positive=True)


def _priority(value: object, what: str) -> int:
    return check_count(value, what, least=-(2**31))


def _backoff(value: object, what: str) -> list[Any]:
    if not isinstance(value, Backoff):
        raise InvalidOption(f"{what} must be a Backoff, such as Backoff.fixed(5), not {value!r:.80}.")
    return list(astuple(value))


def _exception_types(value: object, what: str) -> tuple[type[Exception], ...]:
    types = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
        raise InvalidOption(f"{what} must be a tuple of exception classes, not {value!r:.80}.")
    return types


def _on_failure(value: object, what: str) -> FailureHandler:
    if not isinstance(value, FailureHandler):
        raise InvalidOption(f"{what} must be a task that takes a job's id, or a prepared call, not {value!r:.80}.")
    return value


def _after(value: object, what: str) -> tuple[Dependency, ...]:
    dependencies = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for each in dependencies:
        if not isinstance(each, Dependency):
            raise InvalidOption(f"{what} takes jobs and prepared calls, not {each!r:.80}. For an id, use app.job(id).")
    return dependencies


JOB_CHECKS: dict[str, Check] = {
    "queue": check_name,
    "priority": _priority,
    "attempts": check_count,
    "backoff": _backoff,
    "timeout": optional(_period),
    "expires": optional(_period),
    "keep": optional(to_micros),
    "keep_failed": optional(to_micros),
    "archive": check_flag,
    "dedupe": optional(check_dedupe),
    "on_failure": optional(_on_failure),
}
_DEFAULT_CHECKS: dict[str, Check] = JOB_CHECKS | {"logs": check_flag}
TASK_CHECKS: dict[str, Check] = _DEFAULT_CHECKS | {
    "name": check_name,
    "aliases": check_aliases,
    "retry_on": _exception_types,
    "limits": check_limits,
    "isolated": check_flag,
}
ENQUEUE_CHECKS: dict[str, Check] = JOB_CHECKS | {
    "id": check_id,
    "delay": to_micros,
    "at": to_moment,
    "correlation_id": optional(check_name),
    "trace_id": optional(check_name),
    "meta": check_meta,
    "tx": as_given,
    "on_commit": as_given,
    "after": _after,
}

# What other queues call these options, for users who type them from habit.
_ELSEWHERE = {"retries": "attempts", "max_retries": "attempts", "countdown": "delay", "eta": "at", "task_id": "id"}


def check_options(options: Mapping[str, Any], checks: Mapping[str, Check], where: str) -> dict[str, Any]:
    """Runs each option through its check, and refuses a name that has none. `where` names the caller in errors."""
    if not isinstance(options, Mapping):
        raise InvalidOption(f"{where} must be a mapping of options, not {options!r:.80}.")
    checked = {}
    for name, value in options.items():
        if name not in checks:
            raise InvalidOption(f"{where} has no option {name!r}.{_advice(name, checks)}")
        checked[name] = checks[name](value, f"The option {name}")
    return checked


def check_job_options(options: Mapping[str, Any], where: str) -> Settings:
    """The settings for some JobOptions."""
    return cast(Settings, check_options(options, JOB_CHECKS, where))


def check_defaults(options: Mapping[str, Any], where: str) -> Settings:
    """The settings for an app's defaults."""
    return cast(Settings, check_options(options, _DEFAULT_CHECKS, where))


def check_enqueue_options(options: Mapping[str, Any], where: str) -> Settings:
    """The settings for some EnqueueOptions."""
    settings = cast(Settings, check_options(options, ENQUEUE_CHECKS, where))
    if "delay" in settings and "at" in settings:
        raise InvalidOption(f"{where} takes delay or at, not both.")
    return settings


def _advice(name: str, known: Collection[str]) -> str:
    if name not in JOB_CHECKS and (name in TASK_CHECKS or name == "schedule"):
        return " Give it where the task is declared."
    if name not in JOB_CHECKS and name in ENQUEUE_CHECKS:
        return " Give it to task.using(), for one job."
    return suggest(_ELSEWHERE.get(name, name), known) or f" Its options are {', '.join(known)}."
