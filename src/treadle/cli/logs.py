"""Logging for a worker whose app has set up none."""

import json
import logging
import re
from datetime import UTC, datetime

from treadle.jobs.attempt import CURRENT

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ABOUT_A_JOB = "job_id", "task", "attempt"


def printable(text: str) -> str:
    """Escapes control characters, so that a job's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _TextFormatter(logging.Formatter):
    """Formats a record for people, with the job that logged it."""

    def format(self, record: logging.LogRecord) -> str:
        attempt = None if hasattr(record, "job_id") else CURRENT.get()
        record.job = f" [{attempt.claim.task} {attempt.claim.id} #{attempt.claim.attempt}]" if attempt else ""
        return printable(super().format(record))


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if attempt := CURRENT.get():  # so that a handler's own records say which job they are from
            entry |= dict(zip(_ABOUT_A_JOB, (attempt.claim.id, attempt.claim.task, attempt.claim.attempt), strict=True))
        entry |= {name: getattr(record, name) for name in _ABOUT_A_JOB if hasattr(record, name)}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def set_up_logging(level: str | None, format: str) -> None:
    """Logs to standard error, unless the app has set up logging. A level or JSON overrides even the app's set-up."""
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s%(job)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=format == "json")
    if level:
        logging.getLogger().setLevel(level.upper())
