"""Counts what the store's replies say became of jobs, and writes that as reports for the tasks' history."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

from treadle.context import AppContext
from treadle.jobs.history_counts import Counts, Histogram, add_counts
from treadle.jobs.history_records import RECEIPT_KEEP, RECEIPTS, put_report, report_name, time_of
from treadle.stores.protocol import Store
from treadle.stores.types import Change, ExchangeReply, Micros, Outcome, Patch, Put


class HistoryRecorder:
    """One worker's counts. One thread may call `note` while another calls the rest."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], tuple[str, Micros]] = {}  # each attempt's task and start, by id and token
        self._lock = threading.Lock()  # for the next four
        self._waits: defaultdict[str, list[Micros]] = defaultdict(list)
        self._run_times: defaultdict[str, list[Micros]] = defaultdict(list)
        self._errors: Counter[tuple[str, bool]] = Counter()  # by task, and whether the job failed for good
        self._now: Micros = 0
        self._unwritten: dict[str, Counts] = {}
        self._unconfirmed: Put | None = None  # a report whose write raised, and so may have landed
        self._receipt: str | None = None  # of the last report

    def note(self, outcomes: Sequence[Outcome], reply: ExchangeReply) -> None:
        """Counts an exchange's outcomes as the store took them, and its claims. This runs for every job."""
        now, running, overruled = reply.now, self._running, reply.overruled
        with self._lock:
            self._now, waits, run_times = now, self._waits, self._run_times
            for outcome in outcomes:
                key = outcome.id, outcome.token
                if not (attempt := running.pop(key, None)):
                    continue
                task, started_at = attempt
                state = overruled.get(key, outcome.state) if overruled else outcome.state
                if state == "completed":
                    run_times[task].append(now - started_at)
                elif state in ("failed", "retrying") or (state == "ready" and outcome.errors):
                    self._errors[task, state == "failed"] += 1
            for claim in reply.claims:
                task, due, enqueued_at = claim.task, claim.run_at, claim.enqueued_at
                running[claim.id, claim.token] = task, now
                waits[task].append(now - (due if due > enqueued_at else enqueued_at))

    def write(self, store: Store) -> None:
        """Writes what has been noted. If this raises, a later call writes it, and nothing counts twice."""
        now = self._collect()
        if self._unconfirmed:
            if time_of(self._unconfirmed.name) > store.now() - RECEIPT_KEEP // 2:  # or its receipt may be gone
                self._send(store, self._unconfirmed)
            self._unconfirmed = None
        if self._unwritten:
            self._unconfirmed, self._unwritten = put_report(report_name(now), self._unwritten), {}
            self._send(store, self._unconfirmed)
            self._unconfirmed = None

    def close(self, store: Store) -> None:
        """Writes what is left, and deletes the last receipt."""
        self.write(store)
        if self._receipt:
            store.apply(Change(puts=[Put(RECEIPTS, self._receipt, None)]))
            self._receipt = None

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
