"""The values that pass between Treadle and a store. Import them from `treadle.stores`.

Times and durations are whole microseconds, and times are on the store's clock. `args`, `spec`, `result`,
`errors` and `progress` are opaque text, with no NUL and no lone surrogate. Ids, names and keys are text of at
most 255 characters with no control character, and may hold any other: quotes, colons, braces, `%`.

Follow-up is work that Treadle does above the store after a job changes, such as releasing the job's dependants.
A store only keeps the flag `needs_followup`, and reports the jobs that have it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, get_args

from treadle.model.constants import DEFAULT_QUEUE
from treadle.model.times import SECOND as SECOND
from treadle.model.times import Micros as Micros

MAX_WRITE_CHARS = 16 << 20  # characters of values that end a batch; a write too large for the store would never land

State = Literal["waiting", "scheduled", "ready", "running", "retrying", "completed", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
FINISHED: frozenset[State] = frozenset({"completed", "failed", "cancelled"})

StopRequest = Literal["cancel", "fail", "remove"]  # asked of a running job, and carried out when its attempt ends

MIN_KEEP: Micros = 60 * SECOND  # so that result() and a resent write still find a job with keep=0
DEFAULT_KEEP: Micros = 86_400 * SECOND  # for completed and cancelled jobs; failed ones stay for ever
BUCKET_KEEP: Micros = 3600 * SECOND  # how long a store keeps metric buckets
READY_SAMPLE = 100  # ready jobs of a lane that are read to find `Lane.ready_since`

# The record scopes that a store itself reads.
PAUSED = "paused"  # a record for each paused queue, by its name
LIMITS = "limits"  # "task:NAME" and "queue:NAME", each a JSON list of LimitRule objects
# A record in the next two scopes is named by a gate, or by a keyed rule for all its gates. Its value is a positive
# integer, or else it is ignored. A bucket whose `max` changes keeps its tokens, and gains more at the new pace.
OVERRIDES = "overrides"  # replaces the rule's `max`; a gate's own record goes before its rule's
GATE_PAUSES = "gate_pauses"  # the time until which the gate is shut, by either record
DECLARED = "declared"  # the limits that live workers declare; see `LeaseOwner.declared`
JOB_SCOPE_PREFIX = "job:"  # followed by a job's id

EXEMPT = ""  # a job's key for a rule that does not apply to its task
NEEDS_KEYS = "needs keys"  # `parked_on` of a job that lacks a key. It is no gate, and `gates` does not list it
COST_PREFIX = "cost "  # before a rule's name in a job's `keys`, where the key is then the job's cost, in digits
DAMAGED_PREFIX = "damaged "  # before the name of a LIMITS record that cannot be read: the gate where its jobs park

STARTED_PLACES = -(2**52)  # added to a new seq, a place in an ordered gate that is ahead of every job yet to start

UNTIL_RESUMED: Micros = 9_000_000_000 * SECOND  # in GATE_PAUSES, for a pause with no end; it is never a `next_at`
RESERVATION_GRACE: Micros = 5 * SECOND  # how long a gate stays reserved for a job after its cost would fit
FAIR_MEMORY: Micros = 3600 * SECOND  # after its last start, when a store may set a key's rank back to 0


def job_scope(id: str) -> str:
    """The scope of the records that are deleted with this job."""
    return JOB_SCOPE_PREFIX + id


class LimitRule(TypedDict):
    """A limit as a claim applies it. Its gate is `name`, or `name#key` if it is keyed.

    A job whose key for a keyed rule is EXEMPT passes it. A gate that both a job's task and its queue name counts
    once. With no `period`, at most `max` jobs hold the gate's permits. With a `period`, a job starts only if fewer
    than `max` started in (now - period, now]. With a `burst` too, the gate is a bucket of that many tokens, full
    at first, which gains one every period / max.

    With a `cost`, a start counts as many times as the job's cost, which may be 0. A job that lacks its cost, or whose
    cost is more than the gate could ever hold, is treated as one that lacks a key. A job that such a gate refuses
    reserves it, if no other has, and the gate is then shut to all others. The reservation ends when that job starts,
    stops being ready or parks elsewhere, or RESERVATION_GRACE after its cost would fit. It then passes to a job that
    was refused meanwhile: queues take turns, and a queue's jobs go in claim order. Gates with costs are tried last,
    keyed ones first and then by name, and a job that waits at one of them keeps its reservations of the earlier ones.

    A rule with a `kind` has no capacity, and only a pause shuts its gates:

    - "ordered" stands for an `OrderedGate` of the same name. A job with no such gate lacks a key, unless it is EXEMPT.
    - "fair" is keyed, and a queue has at most one. Each of its keys, EXEMPT too, has a rank, which is 0 at first.
      Within a priority, jobs go by the rank of their key and then by seq. When a job starts, the rule's front becomes
      the greater of itself and the key's rank, and that rank becomes front + 1 / max. So `max` is the key's weight.
    """

    name: str
    keyed: bool
    per: list[str]  # what the keys are made from; stores do not read this
    max: int
    period: Micros | None
    burst: int | None
    cost: NotRequired[str]  # what costs are made from; stores read only whether it is there
    kind: NotRequired[Literal["ordered", "fair"]]
    skip_failed: NotRequired[bool]  # for the OrderedGate of an "ordered" rule; stores never read it


class OrderedGate(NamedTuple):
    """A gate that lets its jobs start one at a time, in the order that they joined.

    A job joins when it is stored. It leaves when it is completed, cancelled or deleted, and when it fails if
    `skip_failed`. One that left and becomes unfinished again joins at the back.
    """

    gate: str
    skip_failed: bool


class Dedupe(NamedTuple):
    """A key by which a stored job absorbs new jobs, so that they are not stored.

    While a job holds `key`, it absorbs every new job with that key, unless it is bound to end and free the key: its
    `expires_at` has come, or it has a stop request (but for "fail" under a timed key). The new job then takes the key.

    The key is freed when its job first starts, or finishes, or `frees` microseconds after it was stored. A job that
    finishes without starting frees a "started" key too, and cancelling or deleting frees any. No job takes a key after
    it is stored, but a patch can rename the one that it holds.

    Absorbing changes the job that holds the key only if it has never started. Its `expires_at` becomes the later of its
    own and the new job's, where None is the latest. Under a timed key, that is all. Otherwise, with `replace`, it takes
    the new `args`, `keys` and `run_at`, the last at most `max_wait` after its own `enqueued_at`. Without, it takes the
    earlier `run_at`. It becomes ready or scheduled to match. If the job that replaces it has other `ordered_gates`, it
    leaves all its own and joins those at the back. If that job has another queue too, it is not absorbed at all, and
    takes the key: the gates may belong to that queue.
    """

    key: str
    frees: Literal["started", "finished"] | Micros
    replace: bool = False
    max_wait: Micros | None = None


class Retention(NamedTuple):
    """How long a job stays after it finishes in each state, and at least MIN_KEEP. None is for ever."""

    completed: Micros | None = DEFAULT_KEEP
    cancelled: Micros | None = DEFAULT_KEEP
    failed: Micros | None = None


class JobTemplate(NamedTuple):
    """All of a new job but its id and arguments. Plain jobs of one task share one template, so a store can write
    consecutive ones as a set.
    """

    task: str
    queue: str = DEFAULT_QUEUE
    priority: int = 0  # a signed 32-bit number
    spec: str = "{}"
    delay: Micros = 0
    at: Micros | None = None  # run_at is this, or else now + delay
    expires: Micros | None = None  # expires_at is run_at + this
    keep: Retention = Retention()
    max_size: int | None = None  # refuse the job if its queue has this many unfinished jobs
    has_followup: bool = False  # finishing sets `needs_followup`
    dedupe: Dedupe | None = None
    parent: str | None = None  # the enqueuing job; while it runs, the new job takes over its dedupe key
    keys: tuple[tuple[str, str], ...] = ()  # (rule name, key) for each keyed LimitRule
    ordered_gates: tuple[OrderedGate, ...] = ()
    needs: tuple[str, ...] = ()  # ids of its dependencies, which are stored or earlier in the batch

    @property
    def is_plain(self) -> bool:
        """Whether a store may use its fast path: the jobs are due at once, and need only be written and counted.

        Stores read this on every call and never cache it, since tests replace it to turn the fast paths off.
        """
        return _template_extras(self) == _NO_TEMPLATE_EXTRAS


def fields_outside(kind: Any, allowed: frozenset[str]) -> tuple[Callable[[Any], object], object]:
    """Returns a function that reads a NamedTuple's fields outside `allowed`, and its result for their defaults."""
    read = itemgetter(*(at for at, name in enumerate(kind._fields) if name not in allowed))
    return read, read([kind._field_defaults.get(name) for name in kind._fields])


# The fields that every store's fast path handles. Setting any other field sends a job down the general path.
PLAIN_TEMPLATE_FIELDS = frozenset({"task", "queue", "priority", "spec", "keep", "parent"})
_template_extras, _NO_TEMPLATE_EXTRAS = fields_outside(JobTemplate, PLAIN_TEMPLATE_FIELDS)


class NewJob(NamedTuple):
    """A job to be stored."""

    id: str
    args: str
    template: JobTemplate
    custom_id: bool = False  # if not, the id is random, and only a resend of the same job can repeat it


class Enqueued(NamedTuple):
    """What became of one `NewJob`: it was created, or a stored job absorbed it."""

    id: str  # the new job's, or that of the job that absorbed it
    created: bool


class StoredJob(NamedTuple):
    """A job as a store holds it at one moment."""

    id: str
    seq: int  # rises in the order stored, and is never used again
    version: int  # 1 at first; rises with every change but those to `progress` and `parked_on`
    task: str
    queue: str
    state: State
    priority: int
    spec: str
    attempt: int  # 0 until the first claim
    errors: str | None
    progress: str | None  # a claim clears it, unless the last outcome was "scheduled" or "waiting"
    enqueued_at: Micros
    run_at: Micros
    started_at: Micros | None  # of the latest attempt
    finished_at: Micros | None
    expires_at: Micros | None  # a claim clears it, and so does finishing
    holder: str | None  # the id of its lease owner, while it runs
    token: str | None  # of the latest claim; it outlasts the claim's own outcome, but not a patch that ends the run
    request: StopRequest | None
    has_followup: bool  # finishing sets `needs_followup`
    needs_followup: bool
    parked_on: str | None  # the gate that keeps this ready job from claims
    keys: tuple[tuple[str, str], ...]
    ordered_gates: tuple[OrderedGate, ...]
    # A read with payloads=False leaves these three empty.
    args: str = ""
    result: str | None = None
    needs: tuple[str, ...] = ()


class LeaseOwner(NamedTuple):
    """A worker, or a caller of `fetch`. One lease covers all the jobs that it holds."""

    id: str
    lease: Micros
    about: str | None = None  # opaque; only owners that have it are listed as workers
    declared: str | None = None  # names a record in DECLARED, without which this owner's exchanges claim nothing


class ClaimRequest(NamedTuple):
    """What an exchange asks for: up to `limit` ready jobs of these tasks, from these queues."""

    tasks: Sequence[str]
    queues: Sequence[str] | None  # None is all
    limit: int
    turn: int = 0  # of the queues that have work, sorted by name, number `turn` modulo their count goes first
    ahead: bool = False  # the jobs may wait for a slot or be handed back, so take only those that are fit to wait
    unfit_tasks: Sequence[str] = ()  # with `ahead`, those of `tasks` whose jobs are never fit to wait


class Claim(NamedTuple):
    """A job that an exchange has started, with all that a worker needs to run it."""

    id: str
    token: str  # f"{owner.id}:{number}" of the exchange that claimed it
    task: str
    queue: str
    args: str
    spec: str
    attempt: int  # counting this one
    errors: str | None
    enqueued_at: Micros
    run_at: Micros


class Outcome(NamedTuple):
    """How an attempt ended. It lands only on a job that is running under `token`.

    If the job has a `request`, all else here is ignored: it becomes failed for "fail", and otherwise cancelled.
    A "remove" request stays on it and sets `needs_followup`. The others are cleared.
    """

    id: str
    token: str
    state: State  # any but "running"; "waiting" sets `needs_followup`
    result: str | None = None
    errors: str | None = None  # None leaves them as they are
    delay: Micros = 0  # for "retrying" and "scheduled", run_at becomes now + delay
    refund: bool = False  # take one off `attempt`
    pauses: tuple[tuple[str, Micros], ...] = ()  # limits' names and delays, which are carried out above the store

    @property
    def is_plain(self) -> bool:
        """Whether a store may use its fast path: this is a completion, with at most a result.

        Stores read this on every call and never cache it, as for `JobTemplate.is_plain`.
        """
        return self.state == "completed" and _outcome_extras(self) == _NO_OUTCOME_EXTRAS


PLAIN_OUTCOME_FIELDS = frozenset({"id", "token", "state", "result"})
_outcome_extras, _NO_OUTCOME_EXTRAS = fields_outside(Outcome, PLAIN_OUTCOME_FIELDS)


class ExchangeReply(NamedTuple):
    """What `Store.exchange` returns: the jobs that it claimed, and the outcomes that it overruled."""

    now: Micros
    claims: list[Claim]  # for each queue, in the order that they started
    # By (id, token), each outcome that did not land as written. The value is the state that the job took under this
    # token, by a request or an earlier outcome, or None if the token no longer holds. For an owner with an `about`,
    # it may be "running": another transaction has the job locked, and the owner must send the outcome again.
    overruled: dict[tuple[str, str], State | None]
    # Given when a request was not filled: the next time that a job falls due or a gate opens, if any. It is `now` or
    # earlier if the call stopped at its bound on work, and another would get further.
    next_at: Micros | None
    needs_followup: bool  # some job needs follow-up


class Progress(NamedTuple):
    """A running job's report of its progress. It is written only if the job runs or has completed under `token`."""

    id: str
    token: str
    progress: str


class HeldJob(NamedTuple):
    """A running job of a lease owner, as a heartbeat reports it, with any request that it stop."""

    id: str
    token: str
    request: StopRequest | None


class Fields(TypedDict, total=False):
    """What a patch can set. A store derives the rest from the change of state, as it does for an outcome."""

    state: State  # any but "running"
    queue: str
    run_at: Micros
    attempt: int
    args: str
    spec: str
    result: None
    errors: str | None
    progress: None
    keep: Retention
    keys: tuple[tuple[str, str], ...]  # setting them unparks the job, even if they are the same
    # Replaces the job's ordered gates, and unparks it. It keeps its place in those that it had, and leaves those that
    # are not given. It joins a new one at the place that it had in the others, or else by its seq, but behind a job
    # that has started at the front there. A running job joins ahead of all that have not started. A finished job is
    # only in those that it would not have left.
    ordered_gates: tuple[OrderedGate, ...]
    dedupe_key: tuple[str, str]  # if the job holds the first key and no job has the second, it holds that instead
    holder: str  # hands a running job to another lease owner, under the same token
    request: StopRequest | None
    has_followup: bool
    needs_followup: bool  # applied last, so it overrides what finishing would set


class Patch(NamedTuple):
    """A change to one job, which lands only if the job is still at `version`."""

    id: str
    version: int
    fields: Fields | None  # None deletes the job; an empty dict only checks the version, and changes nothing


class Expect(Enum):
    """What a `Put` expects when any current value will do."""

    ANYTHING = "anything"


class Put(NamedTuple):
    """Writes a record, or with no `value` deletes it. A scope or a name is at most 300 characters."""

    scope: str
    name: str
    value: str | None
    expect: str | Expect | None = Expect.ANYTHING  # the value that it must have now; None is absent


@dataclass
class Change:
    """Writes that land together. Its patches name a job, and its puts a record, at most once.

    It lands only while each job in `held` is running under the token given. A store may call it stale, and not wait,
    if another transaction has such a job locked. The puts of a change with `held` need wake no worker.
    """

    patches: list[Patch] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)
    jobs: list[NewJob] = field(default_factory=list)
    held: dict[str, str] = field(default_factory=dict)  # tokens, by job id


class SweepResult(NamedTuple):
    """What `Store.sweep` returns: the jobs that maintenance must deal with."""

    now: Micros
    needs_followup: list[StoredJob]  # those that have needed it longest come first
    expired: list[StoredJob]  # expires_at has come
    lost: list[StoredJob]  # running, and the owner's lease has run out
    more: bool  # pruning stopped at its bound


class Selection(NamedTuple):
    """The part of a query that a store answers from its indexes. None matches all."""

    task: str | None = None
    queue: str | None = None
    states: Sequence[State] | None = None


class Totals(NamedTuple):
    """Sums of the attempts of a lane, or of a metric bucket. Deleting jobs does not lower them."""

    started: int = 0
    completed: int = 0
    failed: int = 0  # moves to "failed"
    run_time: Micros = 0  # of the attempts that completed
    wait_time: Micros = 0  # for each start, since the later of enqueued_at and run_at


class Lane(NamedTuple):
    """The jobs of one task in one queue. A lane stays, with its totals, after its jobs are gone."""

    queue: str
    task: str
    counts: Mapping[State, int]  # may leave out zeros
    totals: Totals
    # Among its first READY_SAMPLE ready jobs by seq, the earliest value of max(enqueued_at, run_at).
    ready_since: Micros | None


class MetricBucket(NamedTuple):
    """One queue's totals over one step of time."""

    queue: str
    at: Micros  # the start of its step
    totals: Totals


class Snapshot(NamedTuple):
    """What `Store.stats` returns: counts and totals as of one moment."""

    now: Micros
    lanes: list[Lane]
    buckets: list[MetricBucket]
    needs_followup: bool  # some job needs follow-up


class WorkerRecord(NamedTuple):
    """A worker whose lease has not run out."""

    id: str
    about: str
    running: int  # jobs that it holds
    seen_at: Micros  # of its latest heartbeat


class Gate(NamedTuple):
    """The present state of a gate: the place where jobs wait for one limit, or for their turn in an order."""

    name: str
    held: int  # permits out; 0 for a rate and for an ordered gate
    parked: int  # jobs that wait at it, or in line behind one that does
    first: str | None  # of an ordered gate: the id of the job at its front


class Seal(NamedTuple):
    """Closes a store for a move. With "claims" it only starts no job, and with "writes" it changes in no way."""

    stops: Literal["claims", "writes"]
    reason: str  # for people to read
    id: str  # of the move


class HeldKey(NamedTuple):
    """A dedupe key that a job holds now."""

    key: str
    frees: Literal["started", "finished"] | Micros  # a number is the time at which it is freed


class WholeJob(NamedTuple):
    """A job with all that belongs to it, as of one moment."""

    job: StoredJob  # with its payloads
    keep: Retention
    held_key: HeldKey | None
    places: dict[str, int]  # in each ordered gate that it has not left; the lowest is the front
    records: dict[str, str]  # of its scope, by name


class Record(NamedTuple):
    """A record outside the jobs' scopes."""

    scope: str
    name: str
    value: str


class RateState(NamedTuple):
    """What a rate's gate remembers of its past starts."""

    gate: str
    starts: list[Micros]  # of a window, oldest first
    drawn: float  # of a bucket: how many tokens it lacked at `drawn_at`
    drawn_at: Micros
    idle_at: Micros  # when all this stops mattering
    costs: tuple[int, ...] = ()  # of each of the starts; empty if they all cost 1


@dataclass
class Contents:
    """A part of what a store holds, for `restore`."""

    jobs: list[WholeJob] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    rates: list[RateState] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)  # only their totals are restored; counts follow from the jobs


# Fast constructors for hot loops, which take all the fields in order. A NamedTuple's own runs Python code for each job.
to_claim: Callable[[Iterable[Any]], Claim] = partial(tuple.__new__, Claim)
to_enqueued: Callable[[Iterable[Any]], Enqueued] = partial(tuple.__new__, Enqueued)
to_new_job: Callable[[Iterable[Any]], NewJob] = partial(tuple.__new__, NewJob)
to_outcome: Callable[[Iterable[Any]], Outcome] = partial(tuple.__new__, Outcome)


def with_args(claims: Sequence[Claim], found: Mapping[str, str | None]) -> list[Claim]:
    """Fills in arguments that a store read apart, by id. None is for a job that has gone since, which is left out."""
    return [claim._replace(args=args) for claim in claims if (args := found.get(claim.id, claim.args)) is not None]
