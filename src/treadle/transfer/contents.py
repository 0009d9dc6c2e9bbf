"""Reading all that a store holds, and filling an empty store with it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from treadle.jobs.roster import stays_behind
from treadle.model.errors import TreadleError
from treadle.stores import Contents, PortableStore, Seal, Selection, State, Store
from treadle.transfer.seals import has_role

Advance = Callable[[int], object]  # gets the number of jobs in each part that is done
Counts = Counter[tuple[str, str, State]]  # of jobs, by queue, task and state

PAGE = 1000


class Namespace(NamedTuple):
    """One end of a move."""

    store: Store
    name: str

    @property
    def portable(self) -> PortableStore:
        """The store, which must be able to dump and restore."""
        if not isinstance(self.store, PortableStore):
            raise TreadleError(f"{self} cannot be copied from or to: its store is no PortableStore.")
        return self.store

    def counts(self) -> Counts:
        """How many jobs the store says that it has."""
        lanes = self.store.stats().lanes
        return +Counter({(lane.queue, lane.task, state): n for lane in lanes for state, n in lane.counts.items()})

    def last_seq(self) -> int:
        """The highest seq of its jobs, or 0 if it has none."""
        return max((job.seq for job in self.store.page(Selection(), None, 1, payloads=False)), default=0)

    def check_whole(self) -> None:
        """Refuses a namespace that a move has only partly filled."""
        if (seal := self.portable.sealed()) and has_role(seal, "target"):
            raise TreadleError(f"The {self} is sealed: {seal.reason}.")

    def __str__(self) -> str:
        return f"namespace {self.name!r} of {self.store.description}"


def read_contents(source: Namespace, after: int = 0) -> Iterator[Contents]:
    """All that a namespace holds, a bounded part at a time, but for the jobs whose seq is `after` or lower."""
    yield from read_all_but_jobs(source)
    while jobs := source.portable.dump_jobs(after, PAGE):
        yield Contents(jobs=jobs)
        after = jobs[-1].job.seq


def read_all_but_jobs(source: Namespace) -> Iterator[Contents]:
    """The records, rates and totals. Read before the jobs, a tick that falls meanwhile is repeated, and not lost."""
    store = source.portable
    last_record = None
    while records := store.dump_records(last_record, PAGE):
        yield Contents(records=[record for record in records if not stays_behind(record)])
        last_record = records[-1].scope, records[-1].name
    last_gate = ""
    while rates := store.dump_rates(last_gate, PAGE):
        yield Contents(rates=rates)
        last_gate = rates[-1].gate
    yield Contents(lanes=source.store.stats().lanes)


def check_can_fill(target: Namespace, seal: Seal) -> None:
    """Refuses a target that is in use, unless it holds an unfinished part of this very move."""
    if (found := target.portable.sealed()) == seal:
        return
    if found:
        raise TreadleError(f"The {target} is sealed by another move. Choose an empty namespace.")
    if target.last_seq():
        raise TreadleError(f"The {target} has jobs already. Choose an empty namespace.")


def begin_filling(target: Namespace, seal: Seal) -> int:
    """Seals the target, so that nothing runs from half a copy. Returns the seq up to which it has the jobs already."""
    check_can_fill(target, seal)
    if target.portable.sealed() != seal:
        target.portable.seal(seal)
        if target.last_seq():  # a producer came in between
            target.portable.seal(None)
            check_can_fill(target, seal)
    return target.last_seq()


def fill(target: Namespace, parts: Iterable[Contents], advance: Advance) -> None:
    """Restores the parts in order, each all or none."""
    for part in parts:
        target.portable.restore(part)
        advance(len(part.jobs))


def check_counts(target: Namespace, expected: Counts) -> None:
    """Raises unless the target's counts by queue, task and state are right."""
    found = target.counts()
    for queue, task, state in sorted((expected - found) + (found - expected)):
        raise TreadleError(
            f"The {target} has {found[queue, task, state]:,} {state} jobs of task {task!r} in queue {queue!r}, and "
            f"should have {expected[queue, task, state]:,}. It stays sealed."
        )
