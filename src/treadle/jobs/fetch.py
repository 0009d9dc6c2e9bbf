"""Claiming jobs with no worker."""

import random
import threading

from treadle.context import AppContext
from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import Work
from treadle.jobs import outcomes
from treadle.jobs.attempt import Attempt
from treadle.jobs.history_counts import Counts, Histogram
from treadle.jobs.history_records import put_report, report_name
from treadle.jobs.maintenance import run_maintenance, run_maintenance_until_idle
from treadle.jobs.running import RunningJob
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import update_with_retry
from treadle.limits.retry_pauses import write_pauses
from treadle.model.constants import FETCHER_PREFIX
from treadle.model.errors import InvalidArguments, InvalidOption, StoreUnavailable, TreadleError
from treadle.model.names import check_count, new_id
from treadle.model.times import Duration, to_micros
from treadle.schedules.scheduler import Scheduler
from treadle.stores.protocol import Reader, TransactionalStore, UserTransaction
from treadle.stores.types import NEEDS_KEYS, Change, Claim, ClaimRequest, LeaseOwner, Micros, Outcome, Patch, StoredJob
from treadle.tasks.declarations import declare
from treadle.tasks.definition import TaskDefinition
from treadle.workflows.failed_steps import final_outcome


def fetch(context: AppContext, definition: TaskDefinition, limit: int, lease: Duration) -> list[RunningJob]:
    """Does the maintenance that a worker would, then claims up to `limit` jobs of one task under a new lease."""
    check_count(limit, "The limit")
    owner = LeaseOwner(FETCHER_PREFIX + new_id(), to_micros(lease, "The lease", positive=True))
    held = declare(context.store, context.declarations([definition.name]))
    run_maintenance_until_idle(context, Scheduler(context, [definition.manifest]))
    claims: list[Claim] = []
    waits: list[Micros] = []
    number = 0
    while len(claims) < limit:
        number += 1
        request = ClaimRequest([definition.name], None, limit - len(claims), random.randrange(2**30))
        reply = context.aliases.exchange(context.store, owner, number, [], [request])
        claims += held.adopt(reply.claims)
        waits += [reply.now - max(claim.enqueued_at, claim.run_at) for claim in reply.claims]
        if reply.next_at is not None and reply.next_at <= reply.now:
            continue
        # The claim may have met jobs that lack a limit's key. They can start once follow-up has given them one.
        if len(claims) >= limit or not reply.needs_followup or not _gave_keys(context):
            break
    if waits:
        _write_report(context, _report(context, definition.name, Counts(wait=Histogram.of(waits))))
    context.announce("started", [claim.id for claim in claims])
    fetched = [FetchedAttempt(context, definition, claim) for claim in claims]
    return [RunningJob(attempt) for attempt in fetched if attempt.check_arguments()]


def _report(context: AppContext, task: str, counts: Counts) -> Change:
    return Change(puts=[put_report(report_name(context.local_now()), {task: counts})])


def _write_report(context: AppContext, report: Change) -> None:
    """Adds to the task's history at once, since a caller of `fetch` has no shutdown at which to do so."""
    try:
        context.store.apply(report)
    except TreadleError as error:  # what it counts has landed, so the caller must not see a failure
        context.report(error)


def _gave_keys(context: AppContext) -> bool:
    swept = run_maintenance(context, lambda: False, prune=False)
    return any(job.parked_on == NEEDS_KEYS for job in swept.needs_followup)


class FetchedAttempt(Attempt):
    """A job that `fetch` claimed. It has no heartbeats, so it learns that it should stop only when it extends."""

    def __init__(self, context: AppContext, definition: TaskDefinition, claim: Claim) -> None:
        super().__init__(context, definition, claim)
        self.started_at = context.local_now()
        self._unwritten: str | None = None
        self._lock = threading.Lock()
        self._writer: threading.Thread | None = None

    def fail(self, error: BaseException) -> None:
        """Records the error as a worker would if the handler had raised it."""
        if not isinstance(error, BaseException):
            raise InvalidOption(f"fail() takes an exception, such as Fail('reason'), not {error!r:.80}.")
        now = self.context.local_now()
        outcome = outcomes.raised(self.claim, now, error, retry=self.definition.retries)
        outcome = final_outcome(self.claim, now, error, self.failed_steps or {}) or outcome
        self._settle(write_pauses(self.context, [outcome])[0])

    def extend(self, lease: Duration) -> None:
        """Moves the job to a lease of its own, which ends this long from now."""
        # Jobs that were fetched together share a lease owner, so this one moves to its own.
        owner = LeaseOwner(FETCHER_PREFIX + new_id(), to_micros(lease, "The lease", positive=True))
        self.context.store.heartbeat(owner)

        def hand_over(job: StoredJob) -> Patch | None:
            if job.state != "running" or job.token != self.claim.token:
                return None
            if job.request:
                self.ask_to_stop("cancel")
            return Patch(job.id, job.version, {"holder": owner.id})

        self._flush()
        if not update_with_retry(
            self.context, list(self.context.store.get([self.claim.id], payloads=False).values()), hand_over
        ):
            self.ask_to_stop("lost")
            raise self.lease_lost()

    def check_arguments(self) -> bool:
        """Returns whether the arguments fit the task. If not, it records that as the attempt's error."""
        try:
            self.check_app(read_spec(self.claim.spec).app)
            _ = self.args
        except (InvalidArguments, outcomes.Fail) as error:
            self._settle(outcomes.raised(self.claim, self.context.local_now(), error, retry=True))
            return False
        return True

    def _settle(self, outcome: Outcome) -> None:
        self._flush()
        report = self._report_of(outcome, self.context.store)
        super()._settle(outcomes.with_start(outcome, self.started_at))
        if report:
            _write_report(self.context, report)
        if outcome.state in ("completed", "retrying", "failed"):
            self.context.announce(outcome.state, [self.claim.id])

    def _settle_in(self, outcome: Outcome) -> Work[bool]:
        settle = super()._settle_in(outcome)

        def settle_and_report(store: TransactionalStore, user: UserTransaction) -> bool:
            report = self._report_of(outcome, reader_in(self.context, user))
            if (landed := settle(store, user)) and report:
                store.apply_in(user, report)
            return landed

        return settle_and_report

    def _report_of(self, outcome: Outcome, reader: Reader) -> Change | None:
        """What the outcome adds to the task's history. None if an earlier outcome of this attempt has landed."""
        if self._is_settled:
            return None
        if self.completed_in_tx:  # that transaction may have rolled back
            job = reader.get([self.claim.id], payloads=False).get(self.claim.id)
            if job is None or job.state != "running":
                return None
        counts = Counts(failed=int(outcome.state == "failed"), retried=int(outcome.state == "retrying"))
        if outcome.state == "completed":
            counts = Counts(completed=1, run_time=Histogram.of([self.context.local_now() - (self.started_at or 0)]))
        return _report(self.context, self.definition.name, counts)

    def report_progress(self, progress: str) -> None:
        """Has a thread write the progress."""
        with self._lock:
            self._unwritten = self._latest_progress = progress
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_unwritten, name="treadle-progress", daemon=True)
                self._writer.start()

    def _write_unwritten(self) -> None:
        while True:
            with self._lock:
                progress, self._unwritten = self._unwritten, None
                if progress is None:
                    self._writer = None
                    return
            try:
                self._write_progress(progress)
                self.context.announce("progress", [self.claim.id])
            except StoreUnavailable as error:
                self.context.report(error)

    def _flush(self) -> None:
        """Waits until the latest progress is written."""
        if (writer := self._writer) and writer is not threading.current_thread():
            writer.join()
