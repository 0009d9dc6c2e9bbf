"""What a store does. The values that it takes and returns are in `treadle.stores.types`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from treadle.stores.types import (
    SECOND,
    Change,
    ClaimRequest,
    Contents,
    Enqueued,
    ExchangeReply,
    Gate,
    HeldJob,
    LeaseOwner,
    Micros,
    NewJob,
    Outcome,
    Progress,
    RateState,
    Record,
    Seal,
    Selection,
    Snapshot,
    StoredJob,
    SweepResult,
    WholeJob,
    WorkerRecord,
)

DEADLINE = 10.0  # seconds that one call may try to reach the store before it raises StoreUnavailable


class WorkSubscription(Protocol):
    """Tells one worker when there may be new work. One thread waits on it, and the same thread closes it."""

    def wait(self, timeout: float) -> bool:
        """Blocks for up to `timeout` seconds. True if another exchange may find something new.

        That is so if, since `listen` or the last True, any process stored a job, applied a change, or settled an
        outcome that left its job unfinished or opened a gate. A stray True is harmless. It never raises for
        an outage: it waits, and reconnects.
        """

    def close(self) -> None:
        """Ends the subscription, and frees its connection."""


class EndSubscription(Protocol):
    """Tells one process when the jobs that it has marked end. One thread waits on it, and the same thread closes it."""

    def is_connected(self) -> bool:
        """Whether notifications can arrive just now. Any thread may ask."""

    def mark(self, ids: Sequence[str], seconds: float) -> None:
        """Asks for one notification of each job's end, if that comes within `seconds`. Any thread may call it.

        It changes no job, waits for no job's lock, and wakes no worker. A write that is under way may miss the mark.
        """

    def wait(self, timeout: float) -> Sequence[str] | None:
        """Blocks for up to `timeout` seconds, and returns the ids of jobs that may have finished or been deleted.

        A stray id is harmless, and spends that job's mark. None says that the connection was made or lost, so that
        marks and notifications may be missing. It never raises for an outage.
        """

    def close(self) -> None:
        """Ends the subscription, and frees its connection."""


@runtime_checkable
class Store(Protocol):
    """Keeps one namespace's jobs.

    Each method is blocking and atomic, safe across threads and forks, and connects at first use. It raises
    StoreUnavailable for an outage, and IncompatibleStore for what waiting cannot mend. A store that resends a write
    after a lost reply makes it take effect once, and returns what the first would have.

    Every change of a job's state, by an outcome or by a patch, has these effects:

    - Leaving "running" clears `holder`, and releases the permits that the claim took.
    - Finishing sets `finished_at`, adds to the totals, frees the dedupe key and leaves ordered gates as `Dedupe` and
      `OrderedGate` say, and sets `needs_followup` on a job with `has_followup`. Moving from one finished state to
      another is finishing again. Becoming unfinished clears `finished_at`.

    Deleting a job releases all that it holds. A change of its `queue` or `keys` frees it from a gate that no longer
    applies, and a change of `keep` moves its pruning.
    """

    description: str  # for people to read, with no password
    shared: bool  # whether another process can open the same jobs
    clock: Callable[[], Micros] | None  # None, unless the test kit sets it to replace the store's own clock

    @property
    def client(self) -> Any:
        """The driver's own client or pool."""

    def now(self) -> Micros:
        """Returns the time on the store's clock."""

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        """Stores the jobs as if one by one, all or none.

        A stored job with the same id absorbs a new one, in any state, and JobIdTaken is raised if its task
        differs. Next, the job that holds its dedupe key absorbs it. An absorbed job never raises QueueFull.

        A job with `needs` is stored waiting and needing follow-up. An id in `needs` that was absorbed earlier in
        the batch is replaced by that of the job that absorbed it, and one that names no job raises JobNotFound.
        Any other job is ready if it is due, and scheduled if not.
        """

    def exchange(
        self, owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], requests: Sequence[ClaimRequest]
    ) -> ExchangeReply:
        """Settles the outcomes, then makes due scheduled and retrying jobs ready, then claims for each request.

        An owner numbers its exchanges from 1. Repeating a number that claimed jobs claims nothing more,
        and returns those jobs that still run under it. Claiming renews the owner's lease, and leaves its `about`
        as it is.

        A request's limit is shared evenly among the queues that have work for it and are not paused, starting
        with the one whose turn it is. What one cannot use goes to the others. Within a queue, jobs go by
        priority, lowest first, then any fair rule, and then seq, whatever their task. A job whose
        `expires_at` has come is never claimed.

        A request that is `ahead` is the only one of its exchange. It ends, in all its queues, at the first job that is
        unfit to wait, and leaves that job as it is. Such a job is of one of the `unfit_tasks`, or has an `expires_at`,
        a dedupe key that its start frees, keys, ordered gates or a LIMITS record, or is due its last attempt: its
        spec's "attempts", or DEFAULT_ATTEMPTS.

        A job starts only at the front of all its ordered gates, and with all the permits that the LIMITS records
        of its task and its queue ask for. Otherwise it takes none, and is parked on a gate that is shut, where claims
        do not read it. No job stays parked on an open gate behind a job that is paused, has no worker, or
        waits on another gate. A new record in LIMITS, OVERRIDES or GATE_PAUSES governs parked jobs too.

        Jobs of one lane that a shut gate or a fair rule holds back together do not use up an exchange's bound on
        work: a job that could start is claimed however many of those are ahead of it. So a store may keep a job in line
        behind an earlier one that is held for the same reason, and its `parked_on` may then be None or a name of the
        store's own.

        A LIMITS record that cannot be read parks the jobs that it governs, and no others. See DAMAGED_PREFIX.

        While the record that `owner.declared` names is absent, it claims nothing. So a worker whose limits the store
        has lost starts no job until it has declared them again.

        A job that has no key for one of its keyed rules cannot start. It is parked on NEEDS_KEYS, gets
        `needs_followup` and a new version, and stays there until a patch sets its `keys`, `queue` or `state`.
        """

    def heartbeat(self, owner: LeaseOwner, progress: Sequence[Progress] = ()) -> list[HeldJob]:
        """Sets the lease to end `owner.lease` from now, writes the progress of jobs that run or have completed
        under their token, and returns every job that the owner holds. A lease of 0 says that the owner has left."""

    def apply(self, change: Change) -> list[Enqueued] | None:
        """Writes all of the change, and returns what `enqueue` would for its jobs. Patches land first, in order.

        If a patch's job is gone or has another version, a job in `held` is not running under its token, or a record is
        not as expected, it writes nothing and returns None.
        """

    def sweep(self, limit: int, *, recover: bool = True, prune: bool = True) -> SweepResult:
        """Returns up to `limit` jobs of each kind that needs the caller's work, without payloads. It looks for
        lost jobs only if `recover`.

        With `prune`, it first deletes a bounded batch of what is over: jobs past their retention (to within a
        second) with their records, expired dedupe keys, idle gates, old metric buckets, and lease owners with no
        lease and no jobs. It keeps a job that holds a dedupe key or needs follow-up. It also keeps a job whose
        retention ended while some other job already needed the follow-up that it still needs, since that follow-up
        may read the result.
        """

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]:
        """Returns those of the jobs that exist, by id."""

    def page(self, selection: Selection, before: int | None, limit: int, *, payloads: bool = True) -> list[StoredJob]:
        """Returns the matching jobs with a seq below `before`, highest first. It may stop short of `limit` to bound the
        size of its reply, so only an empty page is the end.
        """

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]:
        """Returns the value of the record at each (scope, name), or None where there is no record."""

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]:
        """Returns a scope's first records whose names start with `prefix` and follow `after`, in code point order."""

    def stats(self, span: Micros = 0, step: Micros = SECOND) -> Snapshot:
        """Returns every lane as of one moment. Its cost does not grow with the number of jobs.

        Buckets are each queue's totals in the whole seconds that began after now - span, added up in steps of whole
        seconds that are counted from the epoch. Empty ones are left out.
        """

    def workers(self) -> list[WorkerRecord]:
        """Lists the lease owners that have an `about` and a lease that has not run out."""

    def gates(self, names: Sequence[str] | None = None, limit: int = 100) -> list[Gate]:
        """Returns the named gates in order, an idle one as zeros. With no names, it returns the `limit` gates that have
        most jobs parked, leaving out those with none.
        """

    def listen(self) -> WorkSubscription:
        """Starts a subscription to the store's wake-ups."""

    def close(self) -> None:
        """Closes its connections. A later call connects again, and finds the same jobs."""


# The optional abilities. Each has only methods, so `isinstance` finds it without reading `client`, which connects.


@runtime_checkable
class MigratingStore(Protocol):
    """A store that has tables to create. `App.migrate` uses it."""

    def migrate(self, *, force: bool = False) -> None:
        """Creates or upgrades its tables now, on its own connection, even if it was opened with migrate=False.

        Unless `force`, it raises IncompatibleStore while a worker is live that the upgrade would cut off.
        """


@runtime_checkable
class NotifyingStore(Protocol):
    """A store that can tell a waiter when its job ends. Without that, `Job.result` polls."""

    def listen_for_ends(self) -> EndSubscription:
        """Returns a subscription, which connects when it is first waited on."""


@runtime_checkable
class ScopeSearchingStore(Protocol):
    """A store that can look into many scopes in one call. Follow-up uses it to pass over jobs with no dependants."""

    def scopes_with(self, scopes: Sequence[str], prefix: str) -> list[str]:
        """Returns, in any order, those of the scopes that have a record whose name starts with `prefix`."""


@runtime_checkable
class PoolingStore(Protocol):
    """A store whose server allows few connections. A worker's child processes use it."""

    def keep_no_connection(self) -> None:
        """From now on, closes all of this process's connections once they have gone unused for some seconds."""


@runtime_checkable
class SelfCreatingStore(Protocol):
    """A store whose first write makes its namespace, even with migrate=False. `--store` uses it to refuse a typo."""

    def exists(self) -> bool:
        """Whether the namespace has ever been written to or migrated. It creates nothing."""


@runtime_checkable
class PortableStore(Protocol):
    """A store whose contents can move to another. `treadle copy`, `export` and `import` use it.

    Each `dump_` method may stop short of `limit` to bound the size of its reply, so only an empty page is the end.
    """

    def seal(self, seal: Seal | None) -> None:
        """Sets the seal, or lifts it. It holds for every process once this returns, so it waits out open writes.

        Under a seal on "claims", an exchange records its outcomes and claims nothing. Under one on "writes", every
        method that writes raises StoreSealed, except this one and `restore`.
        """

    def sealed(self) -> Seal | None:
        """Returns the seal, if there is one."""

    def dump_jobs(self, after: int, limit: int) -> list[WholeJob]:
        """Returns the first jobs whose seq is above `after`, lowest first. Each is read whole, at one moment."""

    def dump_records(self, after: tuple[str, str] | None, limit: int) -> list[Record]:
        """Returns the records that follow this scope and name in the store's own order, but for those of jobs."""

    def dump_rates(self, after: str, limit: int) -> list[RateState]:
        """Returns the gates that follow this one in the store's own order, of those whose past starts still matter."""

    def restore(self, contents: Contents) -> None:
        """Writes what another store dumped, all or none. Writing it again changes nothing.

        A job keeps every field, its seq and its places, and later ones get higher numbers. One whose id is stored is
        passed over. It arrives unparked, and a running one holds no permit and is lost unless its owner has a lease
        here. For pruning, a job that needs follow-up has needed it since it was enqueued.
        """


@runtime_checkable
class SqlScriptStore(Protocol):
    """A store whose migration can be run by hand. `treadle migrate --sql` uses it."""

    def migration_sql(self, *, force: bool = False) -> str:
        """Returns the script that does what `migrate` does with this `force`, and connects to nothing."""


@runtime_checkable
class PipeliningStore(Protocol):
    """A store that can have two exchanges of one worker under way at once."""

    def pipelines(self) -> bool:
        """Whether it pays for a holder to send an exchange, from a second thread, before the last has its reply.

        A worker asks before each exchange. If the later one lands first, the earlier may claim nothing.
        """


class UserTransaction(Protocol):
    """A transaction that the user has open, on any driver."""

    @property
    def dialect(self) -> Literal["postgresql", "sqlite"]:
        """The kind of database that the transaction is on."""

    def execute(self, sql: str, params: Sequence[Any]) -> Sequence[Sequence[Any]]:
        """Runs one statement, and returns its rows as tuples. Parameters are marked `?` for SQLite. For PostgreSQL
        they are marked `%s` and are all text, and the statement has no other `%`."""


@runtime_checkable
class TransactionalStore(Protocol):
    """A store that can write inside a user's transaction. `tx=` uses it.

    These methods are never resent, and never migrate. They raise InvalidOption for a transaction on another
    database. That and every other refusal of Treadle's leave the transaction usable, with nothing written.
    """

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        """Stores jobs as `enqueue` does. A job that absorbs one of them does not start before the transaction ends."""

    def apply_in(self, tx: UserTransaction, change: Change) -> list[Enqueued] | None:
        """Writes a change as `apply` does, or nothing if it is stale. Subscriptions are woken at the commit.

        Until the transaction ends, no other write changes a job or a record that the change names.
        """

    def settle_in(self, tx: UserTransaction, outcome: Outcome, progress: str | None = None) -> bool:
        """Settles as `exchange` does. If the outcome would be overruled, it writes nothing and returns False.

        `progress` is the attempt's last report. It is written by the time that the outcome can be read.
        """


@runtime_checkable
class JoiningStore(Protocol):
    """A store that joins the calling thread's transaction by itself, since that has its only write lock."""

    @property
    def find_transaction(self) -> Callable[[], UserTransaction | None]:
        """Gives that transaction, if one is open."""


class Reader(Protocol):
    """The reads that an enqueue may make. Every Store is one, and says what they return."""

    def get(self, ids: Sequence[str], *, payloads: bool = True) -> dict[str, StoredJob]: ...

    def lookup(self, keys: Sequence[tuple[str, str]]) -> list[str | None]: ...

    def records(self, scope: str, prefix: str = "", after: str = "", limit: int = 1000) -> dict[str, str]: ...


@runtime_checkable
class TransactionReadingStore(Protocol):
    """A TransactionalStore whose own reads could have to wait for a user's transaction."""

    def reader_in(self, tx: UserTransaction) -> Reader:
        """Returns a reader that reads inside this transaction, sees its writes, and leaves it able to write."""
