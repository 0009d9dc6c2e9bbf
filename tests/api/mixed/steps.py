"""What a user can do in a history, as plain data. Times are whole seconds from its start."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

TASKS = ("plain", "unique", "throttled", "debounced")
TOPICS = ("placed", "shipped")
PERIOD, MAX_WAIT = 4, 6  # of Throttle and Debounce
LONG_WAIT = 75 * 86_400

Options = dict[str, Any]  # for `using`


@dataclass(frozen=True, order=True)
class Message:
    """Every task's argument. Dedupe goes by the key, and the number tells calls apart."""

    key: str
    number: int


class Run(NamedTuple):
    """One line of the handlers' log."""

    task: str
    message: Message
    queue: str


Count = tuple[Message, bool]  # what `times` is counted by: the arguments, and whether there is no `times`


@dataclass
class Schedule:
    task: str
    message: Message
    options: Options
    period: int
    times: int | None = None
    missed: str = "run"
    overlap: str = "allow"

    @property
    def count(self) -> Count:
        return self.message, self.times is None


@dataclass
class Version:
    """What one release of the app declares. Every release has all of TASKS."""

    subscriptions: dict[tuple[str, str], Options] = field(default_factory=dict)  # by topic and task
    schedule: Schedule | None = None
    app_name: str | None = None


@dataclass
class Enqueue:
    task: str
    message: Message
    options: Options
    has_dependant: bool = False  # a job of `plain` with the same message, on the queue "last"


@dataclass
class Publish:
    topic: str
    message: Message
    options: Options


@dataclass
class Unsubscribe:
    topic: str
    task: str


@dataclass
class Savepoint:
    body: list["Enqueue | Publish | Savepoint"]
    commits: bool
    on_connection: bool  # so the session does not know of it


@dataclass
class Transaction:
    option: str  # "tx" or "on_commit"
    body: list[Enqueue | Publish | Savepoint]
    commits: bool
    catches_error: bool = False  # which aborts it on PostgreSQL
    joined_end: str | None = None  # "flush" or "commit", for a session that joins a connection's transaction


@dataclass
class Add:
    schedule: Schedule


@dataclass
class Remove:
    """Removes the added schedule."""


@dataclass
class Wait:
    seconds: int


@dataclass
class Work:
    """A worker starts, runs what is due and stops. A paused worker of the version `beside` is up all the while."""

    version: Version
    queues: list[str] | None = None
    beside: Version | None = None


Step = Enqueue | Publish | Unsubscribe | Transaction | Add | Remove | Wait | Work
