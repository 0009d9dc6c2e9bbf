"""What a gather stores about itself, in records of its job's scope. None of them grows with the number of children.

| Name                   | Value                                                                                  |
|------------------------|----------------------------------------------------------------------------------------|
| the step's own         | the GatherPlan                                                                         |
| gather:KEY:calls:PAGE  | the id and the task of each call in one page                                           |
| gather:KEY:chunk:INDEX | a Chunk that is yet to be stored; afterwards, the job that absorbed each absorbed child |
| gather:KEY:failure:N   | the Input of a child that did not complete, and that child as the handler saw it        |
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple, Self

from treadle.model.constants import DIGEST_LENGTH
from treadle.model.stored import to_text
from treadle.stores.protocol import Store
from treadle.stores.types import Dedupe, JobTemplate, Micros, NewJob, OrderedGate, Put, Retention, StoredJob, job_scope
from treadle.workflows import links
from treadle.workflows.steps import StepLog

_RECORDS_PER_READ = 20
_MOST_KEPT_CHARS = 8192


def records_key(name: str) -> str:
    """The part of a gather's record names that stands for its step's name."""
    return sha256(name.strip().encode()).hexdigest()[:DIGEST_LENGTH]


@dataclass
class GatherPlan:
    """How far a gather has come. It is the text of the gather's step."""

    key: str = ""  # tells its records from those of the job's other gathers
    pages: int = 0  # of calls
    chunks: int = 0
    stored: int = 0  # how many chunks are done with
    is_unconfirmed: bool = False  # the next chunk's jobs are stored, and what follows from that is still to do
    aliases: dict[str, list[str]] = field(default_factory=dict)  # the names of each task, for code that has older ones
    deadline: Micros | None = None
    timed_out: bool = False
    failures: int = 0  # how many children's failures are stored, after which no retry of a child changes the answer
    calls: list[list[str]] = field(default_factory=list)  # ids and tasks, if there are no pages: few, or of format 1
    results: list[list[str]] = field(default_factory=list)  # each call's id, task and result; see `keep_results`

    @classmethod
    def read(cls, text: str) -> Self:
        """Reads a step's text."""
        value = json.loads(text)
        if isinstance(value, dict):
            return cls(**value)
        return cls(calls=[list(call) for call in zip(*value, strict=True)])

    def keep_results(self, results: list[list[str]]) -> None:
        """Keeps the results if they are small, so that a replay reads nothing. Every child must have completed."""
        if sum(len(text) for each in results for text in each) <= _MOST_KEPT_CHARS:
            self.results = results

    @property
    def text(self) -> str:
        """The text to store in the step."""
        return to_text(vars(self))


class ChildFailure(NamedTuple):
    """A child that did not complete, as the handler saw it. It may have been retried or pruned since."""

    id: str
    input: links.Input
    job: StoredJob | None  # None if it was deleted

    @classmethod
    def read(cls, value: list[Any]) -> Self:
        """Reads what `text` gave, once parsed."""
        id, input, fields = value
        job = fields and StoredJob(**fields)._replace(
            keys=tuple(map(tuple, fields["keys"])),
            ordered_gates=tuple(OrderedGate(*each) for each in fields["ordered_gates"]),
            needs=tuple(fields["needs"]),
        )
        return cls(id, links.Input(*input), job)

    @property
    def text(self) -> str:
        """The failure as JSON."""
        return to_text([self.id, self.input, self.job and self.job._asdict()])


class Chunk(NamedTuple):
    """The new jobs of one write."""

    jobs: list[NewJob]
    gathered: list[str]  # the ids to link; any other job is only a child's dependency
    needed_later: list[str]  # its jobs that a later chunk depends on
    last_needed: list[str]  # jobs of earlier chunks that no later chunk depends on

    @classmethod
    def read(cls, text: str) -> Self:
        """Reads what `text` gave."""
        templates, jobs, *ids = json.loads(text)
        templates = list(map(_read_template, templates))
        return cls([NewJob(id, args, templates[at], custom) for id, args, at, custom in jobs], *ids)

    @property
    def text(self) -> str:
        """The chunk as JSON, with each distinct template once."""
        templates: dict[JobTemplate, int] = {}
        jobs = [(j.id, j.args, templates.setdefault(j.template, len(templates)), j.custom_id) for j in self.jobs]
        return to_text([[each._asdict() for each in templates], jobs, *self[1:]])


def _read_template(fields: dict[str, Any]) -> JobTemplate:
    return JobTemplate(**fields)._replace(
        keep=Retention(*fields["keep"]),
        dedupe=fields["dedupe"] and Dedupe(*fields["dedupe"]),
        keys=tuple(map(tuple, fields["keys"])),
        ordered_gates=tuple(OrderedGate(*each) for each in fields["ordered_gates"]),
        needs=tuple(fields["needs"]),
    )


class GatherRecords:
    """Reads one gather's pages and chunks, and builds the writes for them."""

    def __init__(self, log: StepLog, plan: GatherPlan) -> None:
        self._store: Store = log.attempt.context.store
        self._scope = job_scope(log.attempt.claim.id)
        self._plan = plan

    def put_calls(self, calls: list[list[str]]) -> list[Put]:
        """One write for each page of ids and tasks."""
        return [Put(*self._key("calls", at), to_text(page)) for at, page in enumerate(links.pages(calls))]

    def put_chunk(self, index: int, chunk: Chunk) -> Put:
        """Keeps a chunk for a later attempt to store."""
        return Put(*self._key("chunk", index), chunk.text)

    def put_absorbed(self, index: int, absorbed: dict[str, str]) -> Put:
        """Replaces a chunk that is done with."""
        return Put(*self._key("chunk", index), to_text(absorbed))

    def put_failure(self, index: int, failure: ChildFailure) -> Put:
        """Keeps a child's failure for every replay."""
        return Put(*self._key("failure", index), failure.text)

    def failures(self) -> list[ChildFailure]:
        """Reads the stored failures."""
        return [ChildFailure.read(each) for each in self._read("failure", self._plan.failures)]

    def chunk(self, index: int) -> Chunk:
        """Reads a chunk that is not done with."""
        [text] = self._store.lookup([self._key("chunk", index)])
        return Chunk.read(str(text))

    def calls(self) -> list[list[str]]:
        """Reads each call's id and task, as they were before any child was absorbed."""
        return self._plan.calls + [call for page in self._read("calls", self._plan.pages) for call in page]

    def absorbed(self) -> dict[str, str]:
        """Reads the id of the job that absorbed each absorbed child, by the child's id."""
        chunks = self._read("chunk", self._plan.stored)  # a small gather has none if nothing could absorb a job
        return {id: other for found in chunks for id, other in (found or {}).items()}

    def _read(self, kind: str, count: int) -> Iterator[Any]:
        for keys in links.pages([self._key(kind, at) for at in range(count)], _RECORDS_PER_READ):
            yield from (json.loads(text or "null") for text in self._store.lookup(keys))

    def _key(self, kind: str, index: int) -> tuple[str, str]:
        return self._scope, f"gather:{self._plan.key}:{kind}:{index}"
