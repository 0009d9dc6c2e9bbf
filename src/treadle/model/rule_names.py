"""The names of limit rules. A rule's gates, permits and keys are stored under its name, so the name outlives deploys.

    Concurrency:task:send:              Rate/1000000[customer]:queue:mail:              Ordered[]:name:account:

A name has the kind, a rate's period and whether it is a bucket, its cost, what it is `per`, and its owner. It has
neither the rule's size nor its position, so a deploy can resize, add and reorder limits. The gate
for one key is `NAME#KEY`.
"""

import hashlib
import re
from collections.abc import Sequence

from treadle.model.constants import DIGEST_LENGTH, LONGEST_READABLE_OWNER, LONGEST_READABLE_PER

_READABLE_PER = re.compile(rf"[\w.,@]{{0,{LONGEST_READABLE_PER}}}", re.ASCII)
GATE = re.compile(r"(?P<kind>\w+)[^:]*:(?P<scope>\w+):(?P<owner>.*?):(?:#(?P<key>.*))?")


def digest(text: str) -> str:
    """A short hash, which stands for text that is too long to be part of a name."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:DIGEST_LENGTH]


def rule_name(
    kind: str,
    scope: str,
    owner: str,
    per: Sequence[str],
    period: int | None,
    burst: int | None,
    cost: str | None = None,
) -> str:
    """The name of a rule. `scope` is "task", "queue" or "name", and `owner` is the task, the queue or the given name.

    A named rule leaves out its `per` and its `cost`, since the tasks that share it may call those differently.
    """
    paths = "" if scope == "name" else ",".join(per)
    return "".join(
        (
            kind,
            "" if period is None else f"/{period}",
            "" if burst is None else "/burst",
            "" if cost is None or scope == "name" else f"/cost={_readable(cost)}",
            f"[{_readable(paths)}]" if per else "",
            f":{scope}:{owner if len(owner) <= LONGEST_READABLE_OWNER else digest(owner)}:",
        )
    )


def _readable(paths: str) -> str:
    return paths if _READABLE_PER.fullmatch(paths) else digest(paths)
