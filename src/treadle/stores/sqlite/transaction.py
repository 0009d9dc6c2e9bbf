"""What one write gathers as it goes, and the job rows that it changes."""

from dataclasses import dataclass, fields
from operator import attrgetter

from treadle.stores.sqlite.access import check_access
from treadle.stores.sqlite.counts import Counts
from treadle.stores.sqlite.gates import Gates
from treadle.stores.sqlite.lines import Lines
from treadle.stores.sqlite.ranks import Ranks
from treadle.stores.sqlite.statements import Row, Sql
from treadle.stores.types import Micros, State, StopRequest

MAX_INLINE_CHARS = 16_384  # a longer payload is kept out of batches, and longer args out of the job's row


@dataclass(slots=True)
class JobRow:
    """The columns of a job that its changes of state depend on."""

    seq: int
    id: str
    lane: int
    state: State
    version: int
    attempt: int
    enqueued_at: Micros
    run_at: Micros
    started_at: Micros | None
    finished_at: Micros | None
    expires_at: Micros | None
    prune_at: Micros | None
    followup_since: Micros | None
    holder: str | None
    token: str | None
    outcome: State | None
    request: StopRequest | None
    has_followup: bool
    keep_completed: Micros | None
    keep_cancelled: Micros | None
    keep_failed: Micros | None
    parked_on: str | None
    woken_from: str | None
    permits: str | None
    dedupe: str | None
    keys: str | None
    ordered_gates: str | None
    priority: int
    rank: int
    line: str | None
    fair_line: str | None
    direct: int | None
    stored: Row  # all of the above, as loaded


_COLUMNS = [field.name for field in fields(JobRow) if field.name != "stored"]
_values = attrgetter(*_COLUMNS)


class Transaction:
    """A write in progress. Its caller begins and commits it, and calls `finish` in between."""

    def __init__(self, sql: Sql, now: Micros, where: str) -> None:
        self.sql = sql
        self.now = now
        self.where = where  # the store's description, for errors
        self.counts = Counts(sql, now)
        self.gates = Gates(sql, now)
        self.ranks = Ranks(sql, now)
        self.lines = Lines(sql, self.ranks)
        self.signal = False  # whether to wake the workers that wait for work
        self._lanes: dict[tuple[str, str], int] = {}

    def check_access(self) -> None:
        """Raises IncompatibleStore if a seal or a later release has closed the store to this write."""
        check_access(self.where, *self.sql.run("access")[0])

    def lane(self, queue: str, task: str) -> int:
        """Returns the id of the lane, which it creates if need be."""
        if (queue, task) not in self._lanes:
            found = self.sql.value("find_lane", queue, task)
            self._lanes[queue, task] = found or self.sql.value("add_lane", queue, task)
        return self._lanes[queue, task]

    def reserve(self, count: int) -> int:
        """Takes `count` new seqs, and returns the first. It does the work of `check_access` too."""
        last, format, oldest_release, seal = self.sql.run("reserve", count)[0]
        check_access(self.where, format, oldest_release, seal)
        return int(last) - count + 1

    def load(self, id: str) -> JobRow | None:
        """Reads a job's row, to change and then `save`."""
        for row in self.sql.run("load_job", id):
            return JobRow(*row, stored=row)  # type: ignore[misc]
        return None

    def save(self, job: JobRow, **payloads: object) -> None:
        """Writes only the columns that changed, since SQLite rewrites the index entries of all that it is given."""
        job.version += 1
        changed = {name: new for name, new, old in zip(_COLUMNS, _values(job), job.stored, strict=True) if new != old}
        changed.update(payloads)
        assignments = ", ".join(f"{name} = ?" for name in changed)
        self.sql.execute(self.sql.text["save_job"].replace("<assignments>", assignments), (*changed.values(), job.seq))

    def place_args(self, seq: int, args: str) -> str | None:
        """Stores large arguments apart, and returns what belongs in the job's own row."""
        if len(args) <= MAX_INLINE_CHARS:
            return args
        self.sql.run("put_args", seq, args)
        return None

    def replace_args(self, seq: int, args: str) -> str | None:
        """Does as `place_args`, for a job that has arguments already."""
        self.sql.run("drop_args", seq)
        return self.place_args(seq, args)

    def finish(self) -> None:
        """Writes what was gathered, and raises the counter if workers should wake."""
        self.lines.flush()
        self.ranks.flush()
        self.gates.flush()
        self.counts.flush()
        self.signal |= self.gates.opened
        if self.signal:
            self.sql.run("signal")
