"""How a step is stored: as a record in its job's scope, named `step:RUN:NAME`.

The value is a header, a space and the step's own text. The header is a JSON object with no space in it, or only the
step's kind, which stands for a step that has stored no state or times.
"""

import json
from typing import Any, Literal, NamedTuple

from treadle.stores.protocol import Reader
from treadle.stores.records import all_records
from treadle.stores.types import Micros, Put, job_scope

StepKind = Literal["step", "sleep", "gather", "wait", "undo"]
StepState = Literal["running", "waiting", "completed", "failed"]


class StepRecord(NamedTuple):
    """One stored step."""

    kind: StepKind
    text: str  # what it holds depends on the kind. For a "step", it is the result or else the last error
    state: StepState = "completed"
    order: int = 0  # rises as the job's steps begin
    started_at: Micros | None = None
    finished_at: Micros | None = None
    tries: int = 0  # how many of its own attempts a step has begun; 0 once its error is stored for good
    retried: int = 0  # the job's `retried` when `tries` was counted
    due_at: Micros | None = None  # the end of a step's own backoff
    wakes: int = 0  # the job's `wakes` when that backoff began

    def encode(self) -> str:
        """The record's value."""
        header = {name: value for name, value in self._asdict().items() if name != "text" and value}
        return f"{json.dumps(header, separators=(',', ':'))} {self.text}"


def decode_step(value: str) -> StepRecord:
    """Parses a record's value."""
    header, _, text = value.partition(" ")
    fields: dict[str, Any] = json.loads(header) if header.startswith("{") else {"kind": header}
    return StepRecord(text=text, **{name: fields[name] for name in StepRecord._fields if name in fields})


def read_steps(store: Reader, id: str, run: int) -> dict[str, StepRecord]:
    """The steps of one run of a job, by name, in the order that they began."""
    prefix = _prefix(run)
    found = all_records(store, job_scope(id), prefix)
    steps = {name.removeprefix(prefix): decode_step(value) for name, value in found.items()}
    return dict(sorted(steps.items(), key=lambda each: each[1].order))


class ListedStep(NamedTuple):
    """A step of which only the place and the state have been read, which is far quicker than `decode_step`."""

    order: int
    name: str
    is_completed: bool
    value: str  # its record's


def list_steps(store: Reader, id: str, run: int, most: int, most_chars: int) -> tuple[list[ListedStep], bool]:
    """A run's steps in order, up to about so many steps or characters; and whether those are all."""
    prefix, chars, limit = _prefix(run), 0, 20
    found: dict[str, str] = {}
    while page := store.records(job_scope(id), prefix, next(reversed(found), ""), limit):
        if len(found) >= most or chars >= most_chars:
            break
        found |= page
        chars += sum(map(len, page.values()))
        limit = min(max((most_chars - chars) * len(found) // chars, 1), 4 * limit, 2000)
    headers = ",".join(value.partition(" ")[0] if value.startswith("{") else "{}" for value in found.values())
    steps = [
        ListedStep(header.get("order", 0), name[len(prefix) :], header.get("state", "completed") == "completed", value)
        for (name, value), header in zip(found.items(), json.loads(f"[{headers}]"), strict=True)
    ]
    return sorted(steps), not page


def put_step(id: str, run: int, name: str, step: StepRecord | None) -> Put:
    """The write that stores a step, or with None forgets it."""
    return Put(job_scope(id), _prefix(run) + name, step.encode() if step else None)


def _prefix(run: int) -> str:
    return f"step:{run}:"
