"""The OPTIONS of the TASKS setting."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from django.conf import settings

from treadle import InvalidOption
from treadle.extensions import check_job_options, suggest

_OF_THE_STORE = "URL", "DATABASE", "NAMESPACE"
_OF_THE_APP = "NAME", "DEFAULTS", "INHERIT", "LIFESPAN", "MAX_PAYLOAD", "MIGRATE", "TEST_URL"
_OF_TASKS = "ISOLATED", "TASKS"
_OF_JOBS = "ATTEMPTS", "BACKOFF", "TIMEOUT", "EXPIRES", "KEEP", "KEEP_FAILED", "ARCHIVE"


class StoreLocation(NamedTuple):
    """Where the jobs are kept."""

    url: str | None
    database: str
    namespace: str

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "StoreLocation":
        """Reads the location from one backend's OPTIONS."""
        return cls(options.get("URL") or None, options.get("DATABASE", "default"), options.get("NAMESPACE", "treadle"))


def backend_options() -> list[Mapping[str, Any]]:
    """The OPTIONS of each of Treadle's backends in the TASKS setting."""
    entries = getattr(settings, "TASKS", {}).values()
    return [each.get("OPTIONS", {}) for each in entries if each.get("BACKEND", "").startswith("treadle.")]


def project_location() -> StoreLocation:
    """Where the project's settings keep the jobs."""
    return StoreLocation.of(next(iter(backend_options()), {}))


def app_option(name: str, default: Any = None) -> Any:
    """An option of the project's app, which any of the backends may give."""
    given = [each[name] for each in backend_options() if each.get(name) is not None]
    if any(each != given[0] for each in given):
        raise InvalidOption(f"Treadle's backends share one app, so they must agree on {name}.")
    return next(iter(given), default)


def job_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The job options that a backend's OPTIONS give. One attempt is the default, as django.tasks expects."""
    known = (*_OF_THE_APP, *_OF_THE_STORE, *_OF_JOBS, *_OF_TASKS)
    for name in options:
        if name not in known:
            advice = suggest(str(name).upper(), known) or f" Its options are {', '.join(known)}."
            raise InvalidOption(f"Treadle's backend has no option {name!r}.{advice}")
    chosen = {"attempts": 1} | {name.lower(): options[name] for name in _OF_JOBS if name in options}
    check_job_options(chosen, "OPTIONS")
    return chosen
