"""Counts what the store's replies say became of jobs, and writes that as reports for the tasks' history."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

from treadle.context import AppContext
from treadle.jobs.history_counts import Counts, Histogram, add_counts
from treadle.jobs.history_records import RECEIPT_KEEP, RECEIPTS, put_report, report_name, time_of
from treadle.stores.protocol import Store
from treadle.stores.types import Change, ExchangeReply, Micros, Outcome, Patch, Put, State


class HistoryRecorder:
    """One worker's counts. One thread may call `note` while another calls the rest."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        # By the token that one exchange's claims share: when they started, and the task of each that has yet to end.
        self._running: dict[str, tuple[Micros, dict[str, str]]] = {}
        self._lock = threading.Lock()  # for the next four
        self._waits: defaultdict[str, list[Micros]] = defaultdict(list)
        self._run_times: defaultdict[str, list[Micros]] = defaultdict(list)
        self._errors: Counter[tuple[str, bool]] = Counter()  # by task, and whether the job failed for good
        self._now: Micros = 0
        self._unwritten: dict[str, Counts] = {}
        self._unconfirmed: Put | None = None  # a report whose write raised, and so may have landed
        self._receipt: str | None = None  # of the last report

    def note(self, outcomes: Sequence[Outcome], reply: ExchangeReply) -> None:
        """Counts an exchange's outcomes as the store took them, and its claims."""
        with self._lock:
            self._now = reply.now
            if outcomes:
                self._note_outcomes(outcomes, reply)
            if reply.claims:
                self._note_claims(reply)

    def write(self) -> None:
        """Writes what has been noted. If this raises, a later call writes it, and nothing counts twice."""
        store, now = self._context.store, self._collect()
        if self._unconfirmed:
            if time_of(self._unconfirmed.name) > store.now() - RECEIPT_KEEP // 2:  # or its receipt may be gone
                self._send(store, self._unconfirmed)
            self._unconfirmed = None
        if self._unwritten:
            self._unconfirmed, self._unwritten = put_report(report_name(now), self._unwritten), {}
            self._send(store, self._unconfirmed)
            self._unconfirmed = None

    def close(self) -> None:
        """Writes what is left, and deletes the last receipt."""
        self.write()
        if self._receipt:
            self._context.store.apply(Change(puts=[Put(RECEIPTS, self._receipt, None)]))
            self._receipt = None

    def _note_claims(self, reply: ExchangeReply) -> None:
        now, waits = reply.now, self._waits
        tasks: dict[str, str] = {}
        self._running[reply.claims[0].token] = now, tasks
        for claim in reply.claims:
            tasks[claim.id] = task = claim.task
            run_at, enqueued_at = claim.run_at, claim.enqueued_at
            waits[task].append(now - (run_at if run_at > enqueued_at else enqueued_at))

    def _note_outcomes(self, outcomes: Sequence[Outcome], reply: ExchangeReply) -> None:
        now, running, run_times = reply.now, self._running, self._run_times
        may_differ = bool(reply.overruled or self._context.is_retry_result)
        for outcome in outcomes:
            state: State | None = outcome.state
            if may_differ or state == "ready":
                state = self._counted_state(outcome, reply)
            try:
                started_at, tasks = running[outcome.token]
                task = tasks.pop(outcome.id)
            except KeyError:  # a second outcome of one attempt
                continue
            if state == "completed":
                run_times[task].append(now - started_at)
            elif state in ("failed", "retrying"):
                self._errors[task, state == "failed"] += 1
            if not tasks:
                del running[outcome.token]

    def _counted_state(self, outcome: Outcome, reply: ExchangeReply) -> State | None:
        """The state that the job took, or "retrying" for any other way to run again after an error."""
        state, is_retry = reply.overruled.get((outcome.id, outcome.token), outcome.state), self._context.is_retry_result
        if state == "completed" and outcome.result and is_retry and is_retry(outcome.result):
            return "retrying"
        return "retrying" if state == "ready" and outcome.errors else state

    def _collect(self) -> Micros:
        """Moves what has been noted into `_unwritten`, and returns the time of the latest reply."""
        with self._lock:
            now, waits, run_times, errors = self._now, self._waits, self._run_times, self._errors
            self._waits, self._run_times, self._errors = defaultdict(list), defaultdict(list), Counter()
        for task in {*waits, *run_times, *(task for task, _ in errors)}:
            times = Histogram.of(run_times[task]), Histogram.of(waits[task])
            counts = Counts(len(run_times[task]), errors[task, True], errors[task, False], *times)
            add_counts(self._unwritten, task, counts)
        return now

    def _send(self, store: Store, report: Put) -> None:
        """The receipt makes the change stale if it has landed before."""
        puts = [report, Put(RECEIPTS, report.name, "", None)]
        if self._receipt:
            puts.append(Put(RECEIPTS, self._receipt, None))
        store.apply(Change(puts=puts))
        self._receipt = report.name


def report_patches(context: AppContext, patches: Sequence[Patch]) -> list[Put]:
    """A report of the jobs that these patches fail, or rerun after a lost attempt. It must land with the patches."""
    states = {
        id: state
        for id, _, fields in patches
        if fields and ((state := fields.get("state")) == "failed" or (state == "ready" and fields.get("errors")))
    }
    ends = Counter(
        (job.task, states[job.id])
        for job in (context.store.get(list(states), payloads=False).values() if states else ())
        if job.state == "running" or states[job.id] == "failed" != job.state
    )
    by_task = {task: Counts(failed=ends[task, "failed"], retried=ends[task, "ready"]) for task, _ in ends}
    return [put_report(report_name(context.local_now()), by_task)] if by_task else []
