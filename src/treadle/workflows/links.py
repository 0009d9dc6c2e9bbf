"""The records that link a dependant to each of its dependencies. `resolver.py` explains how they are used.

Each record lives in one job's scope, and is deleted with that job.

| In the scope of | Name         | Value          | Exists                                                           |
|-----------------|--------------|----------------|------------------------------------------------------------------|
| the dependency  | dependant:ID | the LinkKind   | until the dependency has completed and its follow-up is done     |
| the dependant   | need:ID      | the LinkKind   | until the link is met                                            |
| the dependant   | input:ID     | "STATE RESULT" | once the link is met, unless its kind is "after" or "undo"       |
| a gatherer      | spared:ID    | its `retried`  | once an upstream cancel has found that another job needs a child |

For a gather, STATE is followed by "@" and the time that the dependency finished.

Each pair of jobs has its own records, with no shared list or counter, so the cost of a wide fan-in is linear.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar, cast

from treadle.model.constants import DEPENDANT_PREFIX, NEED_PREFIX
from treadle.stores.protocol import Reader, ScopeSearchingStore, Store
from treadle.stores.types import FINISHED, MAX_WRITE_CHARS, Micros, Put, StoredJob, job_scope

T = TypeVar("T")

LinkKind = Literal[
    "after",  # met when the dependency completes
    "result",  # the same, and the dependant gets the result, for a placeholder in its arguments
    "gather",  # met however the dependency ends, since the dependant's handler deals with a failure itself
    "undo",  # met however the dependency ends. It is an undo job, which the dependant's next undo call waits for
]

PAGE = 500  # links that are read or written at once
PAYLOAD_PAGE = 20  # a whole PAGE of large payloads would not arrive within one call's deadline

_FEW = 8  # jobs whose links are read with no search first
_DEPENDANT, _NEED, _INPUT = DEPENDANT_PREFIX, NEED_PREFIX, "input:"


class Input(NamedTuple):
    """The dependant's own copy of how a dependency ended, which lasts after the dependency is pruned."""

    state: str
    result: str  # JSON
    finished_at: Micros | None = None  # known only for a gathered job


class Link(NamedTuple):
    """Says that the job `dependant` waits for the job `dependency`. Its methods build writes, and apply none."""

    dependency: str
    dependant: str
    kind: LinkKind

    @property
    def dependant_key(self) -> tuple[str, str]:
        """The scope and name of the record by which the dependency finds the dependant."""
        return job_scope(self.dependency), _DEPENDANT + self.dependant

    @property
    def need_key(self) -> tuple[str, str]:
        """The scope and name of the record that says the link is unmet."""
        return job_scope(self.dependant), _NEED + self.dependency

    def is_met_by(self, dependency: StoredJob | None) -> bool:
        """Whether the dependency, as it was read, meets this link. None is a dependency that has been deleted."""
        if self.kind in ("gather", "undo"):
            return dependency is None or dependency.state in FINISHED
        return dependency is not None and dependency.state == "completed"

    def create(self) -> list[Put]:
        """Writes the `dependant:` and `need:` records."""
        return [Put(*self.dependant_key, self.kind), Put(*self.need_key, self.kind)]

    def delete(self) -> list[Put]:
        """Deletes what `create` wrote."""
        return [self.delete_dependant_record(), Put(*self.need_key, None)]

    def expect_unmet(self) -> Put:
        """Changes nothing, but makes its Change stale if the link has been met."""
        return Put(*self.need_key, self.kind, expect=self.kind)

    def restore_dependant_record(self) -> list[Put]:
        """Writes the `dependant:` record again, provided that the link is still unmet."""
        return [Put(*self.dependant_key, self.kind), self.expect_unmet()]

    def meet(self, dependency: StoredJob | None) -> list[Put]:
        """Replaces the `need:` record with the input, for which the dependency must have been read with payloads.

        The write expects the `need:` record, so it lands once, and never for a dependant that has been deleted.
        """
        met = Put(*self.need_key, None, expect=self.kind)
        if self.kind in ("after", "undo"):
            return [met]
        if not dependency:
            return [met, self._put_input(Input("cancelled", "null"))]
        finished_at = dependency.finished_at if self.kind == "gather" else None
        return [met, self._put_input(Input(dependency.state, dependency.result or "null", finished_at))]

    def close(self, completed: Input) -> list[Put]:
        """Replaces both records with the input, whether or not a follow-up has met the link already."""
        return [*self.delete(), self._put_input(completed)]

    def delete_dependant_record(self) -> Put:
        """Deletes the `dependant:` record, so that the dependency's later changes no longer reach the dependant."""
        return Put(*self.dependant_key, None)

    def _put_input(self, input: Input) -> Put:
        when = f"@{input.finished_at}" if input.finished_at else ""
        return Put(*input_key(self.dependant, self.dependency), f"{input.state}{when} {input.result}")


def pages(items: list[T], size: int = PAGE) -> Iterator[list[T]]:
    """Divides a list into the parts that are read or written at once."""
    return (items[start : start + size] for start in range(0, len(items), size))


def input_key(dependant: str, dependency: str) -> tuple[str, str]:
    """The scope and name of the record that holds an Input."""
    return job_scope(dependant), _INPUT + dependency


def spared_key(gatherer: str, child: str) -> tuple[str, str]:
    """The scope and name of the record that keeps a child from being cancelled with its gatherer."""
    return job_scope(gatherer), f"spared:{child}"


def with_dependants(store: Store, ids: Collection[str]) -> Collection[str]:
    """Those of the jobs that may have dependants. Most jobs of schedules have none, and so need no more reads."""
    if len(ids) < _FEW or not isinstance(store, ScopeSearchingStore):
        return ids
    scopes = set(store.scopes_with(list(map(job_scope, ids)), _DEPENDANT))
    return [id for id in ids if job_scope(id) in scopes]


def to_dependants(store: Store, dependency: str) -> Iterator[list[Link]]:
    """Reads the links from a job to its dependants, in pages."""
    for page in _read_pages(store, dependency, _DEPENDANT, PAGE):
        yield [Link(dependency, dependant, kind) for dependant, kind in page.items()]


def unmet(store: Store, dependant: str, size: int = PAGE) -> Iterator[list[Link]]:
    """Reads the links that a job still waits on, in pages."""
    for page in _read_pages(store, dependant, _NEED, size):
        yield [Link(dependency, dependant, kind) for dependency, kind in page.items()]


def first_unmet(store: Store, dependant: str) -> Link | None:
    """Reads one link that a job still waits on. None if all are met."""
    return next((link for page in unmet(store, dependant, 1) for link in page), None)


def still_unmet(store: Store, links: list[Link]) -> list[Link]:
    """Reads the links' `need:` records again, and returns the links that have one, each of the kind now stored."""
    kinds = store.lookup([link.need_key for link in links]) if links else []
    return [link._replace(kind=cast(LinkKind, kind)) for link, kind in zip(links, kinds, strict=True) if kind]


def linked_ids(store: Store, id: str, limit: int) -> Iterator[str]:
    """Reads the ids that a job's records name, in either direction: up to `limit` for each of the three records."""
    for prefix in _DEPENDANT, _INPUT, _NEED:
        yield from (name.removeprefix(prefix) for name in store.records(job_scope(id), prefix, limit=limit))


def read_inputs(store: Reader, dependant: str, dependencies: list[str]) -> Iterator[Input | None]:
    """Reads a job's input from each of these dependencies, in order. None where it has none."""
    for start in range(0, len(dependencies), PAYLOAD_PAGE):
        for text in store.lookup([input_key(dependant, id) for id in dependencies[start : start + PAYLOAD_PAGE]]):
            if text is None:
                yield None
            else:
                ending, _, result = text.partition(" ")
                state, _, when = ending.partition("@")
                yield Input(state, result, int(when) if when else None)


def read_with_payloads(store: Store, ids: Collection[str]) -> dict[str, StoredJob]:
    """Reads jobs with their `args`, `result` and `needs`, a few at a time."""
    ids = list(ids)
    found: dict[str, StoredJob] = {}
    for start in range(0, len(ids), PAYLOAD_PAGE):
        found |= store.get(ids[start : start + PAYLOAD_PAGE])
    return found


def split_by_size(groups: Iterable[list[Put]]) -> Iterator[list[Put]]:
    """Joins groups of puts into writes of a size that a store accepts. A group is never divided."""
    write: list[Put] = []
    size = 0
    for puts in groups:
        write += puts
        size += sum(len(put.value or "") for put in puts)
        if size >= MAX_WRITE_CHARS:
            yield write
            write, size = [], 0
    if write:
        yield write


def _read_pages(store: Store, id: str, prefix: str, size: int) -> Iterator[dict[str, LinkKind]]:
    after = ""
    while page := store.records(job_scope(id), prefix, after, size):
        yield {name.removeprefix(prefix): cast(LinkKind, kind) for name, kind in page.items()}
        if len(page) < size:
            return
        after = next(reversed(page))
