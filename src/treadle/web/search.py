"""A job query, from the fields of a form."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from treadle import App, InvalidOption, Jobs
from treadle.jobs.terms import Terms

_INDEXED = "state", "task", "queue"
_FLAGS = "archived", "dismissed"
_FIELDS = *_INDEXED, "error", "error_group", "args", "meta", "parent", "correlation_id", *_FLAGS, "since", "until"


class Search:
    """The filters that a form or a query string gives."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.given = {name: text for name in _FIELDS if (text := str(fields.get(name, "")).strip())}
        self.is_indexed = all(name in _INDEXED for name in self.given)  # so counting is quick

    def jobs(self, app: App) -> Jobs[Any]:
        """The query for the matching jobs."""
        return app.jobs.filter(**self.filters())

    def candidates(self, app: App) -> Jobs[Any]:
        """The query for the jobs that the search may have to read, which is quick to count."""
        return app.jobs.filter(**{name: value for name, value in self.filters().items() if name in _INDEXED})

    def filters(self) -> dict[str, Any]:
        """The keywords for `Jobs.filter`. Raises InvalidOption for a field that cannot be parsed."""
        return {name: _value(name, text) for name, text in self.given.items()}


def _value(name: str, text: str) -> Any:
    if name in ("args", "meta"):
        return Terms.parse(text, f"The filter {name!r}")
    try:
        match name:
            case "archived" | "dismissed":
                expected = "yes or no"
                return {"yes": True, "no": False}[text]
            case "since" | "until":
                expected = "a time, such as 2030-01-31T09:00"
                moment = datetime.fromisoformat(text)
                return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, KeyError):
        raise InvalidOption(f"The filter {name!r} must be {expected}, not {text!r:.80}.") from None
    return text
