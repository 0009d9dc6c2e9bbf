"""The bound on one enqueue. It is one script, and after 5 s of a script Redis answers every other caller with BUSY."""

from collections.abc import Sequence

from treadle.model.errors import PayloadTooLarge
from treadle.stores.types import NewJob

_MOST_PLAIN_JOBS = 250_000
_OPTIONS_WEIGHT = 5  # a job that is not plain takes about as long as this many plain ones
_MOST_CHARS = 256 << 20


def check_size(jobs: Sequence[NewJob]) -> None:
    """Raises PayloadTooLarge if storing these jobs could hold the server for too long."""
    if len(jobs) == 1:
        return
    weight = chars = 0
    template, each = None, 0
    for job in jobs:
        if job.template is not template:
            template = job.template
            each = 1 if template.is_plain else _OPTIONS_WEIGHT + len(template.needs)
        weight += each
        chars += len(job.args)
        if weight > _MOST_PLAIN_JOBS or chars > _MOST_CHARS:
            raise PayloadTooLarge(
                f"These {len(jobs):,} jobs are too much for one write to Redis, which serves nobody else meanwhile. "
                f"A write takes {_MOST_PLAIN_JOBS:,} plain jobs, or {_MOST_PLAIN_JOBS // _OPTIONS_WEIGHT:,} with "
                f"options such as a delay or a key, and {_MOST_CHARS >> 20} MiB of arguments. Nothing was stored. "
                "Call enqueue_many with fewer at a time, such as 10,000."
            )
