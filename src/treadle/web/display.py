"""Values as the pages show them."""

import json
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from treadle import JobInfo, TreadleError
from treadle.jobs.arguments import readable_arguments
from treadle.jobs.celery_call import celery_call
from treadle.jobs.info import stored_job_of

# "job ID" as reasons, errors and placeholders write it. What follows the id tells it from prose such as "job is".
_MENTION = re.compile(
    r"""
    (?<=\b[Jj]ob[ ])
    (
        (?:(?!\b[Jj]ob[ ]|,[ ]which[ ])[^"\n]){1,200}?  # a custom id may have spaces
        (?=\)"|[ ]is[ ]ahead,|[ ]of[ ]\S+(?:,[ ]which[ ]|[ ]failed|[ ]was[ ]cancelled))
      | [^\s"]{1,200}?(?=,[ ]which[ ]|,[ ]but[ ]both|[ ]of[ ][^,]{1,200},[ ]which[ ])
    )
    """,
    re.VERBOSE,
)


def span(length: timedelta | float) -> str:
    """A length of time in the largest unit that suits it."""
    seconds = abs(length.total_seconds() if isinstance(length, timedelta) else length)
    for unit, size in ("d", 86_400), ("h", 3600), ("min", 60):
        if seconds >= size * 2:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def relative(moment: datetime) -> str:
    """A time in words, such as "5 min ago" or "in 3 s"."""
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return "just now" if abs(seconds) < 2 else f"{span(seconds)} ago" if seconds > 0 else f"in {span(seconds)}"


def exact(moment: datetime) -> str:
    """A time to the second, with its zone."""
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"


def job_mentions(text: str) -> list[tuple[str, str]]:
    """The text in parts: some words, and then the id of a job that it names, or "" at the end."""
    parts = [*_MENTION.split(text), ""]
    return list(zip(parts[::2], parts[1::2], strict=True))


def number(count: float) -> str:
    """A number, rounded, with commas."""
    return f"{count:,.0f}"


def cut(text: str, most: int) -> str:
    """The text, cut to `most` characters with an ellipsis."""
    return text if len(text) <= most else text[: most - 1] + "…"


def payload(job: JobInfo[Any], part: str, most: int = 20_000, indent: int | None = 2) -> str:
    """A job's "args" or "result" as JSON. Encoding stops at `most` characters, since a value can be megabytes."""
    if part == "args" and (call := celery_call(job)):
        return cut(call, most)
    text = ""
    try:
        value = readable_arguments(stored_job_of(job)) if part == "args" else getattr(job, part)
        for piece in json.JSONEncoder(indent=indent, ensure_ascii=False, default=str).iterencode(value):
            text += piece[: most + 1]
            if len(text) > most:
                return cut(text, most) + (f"\n\nCut at {most:,} characters." if indent else "")
    except (TreadleError, RecursionError) as error:
        return str(error)
    return text
