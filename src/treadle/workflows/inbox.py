"""A job's inbox: the values that were sent to it and that no wait has taken, and the wait that they would end.

These records are in the job's scope. GENERATION is the spec's `inbox`, and LENGTH is the bytes in SIGNAL.

    inbox:GENERATION                       [values ever sent, values untaken, their bytes]
    inbox:GENERATION:LENGTH:SIGNAL:NUMBER  the time that a value was sent, a space and its JSON
    sent:ID                                marks a send's id as used

Each write here comes with a patch that raises the job's version. So a patch under the version that was read before the
inbox lands only if the inbox is unchanged. That is why no value is taken twice, and no wake-up is lost: a send wakes a
job that is suspended, and one that came before the attempt's outcome is found by the follow-up of that outcome.

`send` in PostgreSQL's signals.sql repeats `delivery`.
"""

import json
from typing import NamedTuple

from treadle.jobs.spec import read_spec
from treadle.model.constants import INBOX_BYTES, INBOX_VALUES
from treadle.model.errors import InboxFull
from treadle.model.stored import to_text
from treadle.model.times import to_datetime
from treadle.stores.protocol import Reader
from treadle.stores.types import Change, Fields, Micros, Patch, Put, StoredJob, job_scope


class SignalWait(NamedTuple):
    """What a suspended job waits for."""

    signal: str
    until: Micros | None

    def describe(self) -> str:
        """The wait in words."""
        until = "" if self.until is None else f", until {to_datetime(self.until):%Y-%m-%d %H:%M:%S} UTC"
        return f"signal {self.signal!r}{until}"


class SentValue(NamedTuple):
    """A value in an inbox."""

    record: str
    sent_at: Micros
    text: str


def signal_wait(job: StoredJob) -> SignalWait | None:
    """The wait in which the job is suspended, if any. One that an earlier claim began no longer counts."""
    if job.state not in ("waiting", "scheduled"):
        return None
    workflow = read_spec(job.spec).workflow
    if workflow.wait_signal is None or workflow.wait_token != job.token:
        return None
    return SignalWait(workflow.wait_signal, workflow.wait_until)


def oldest(store: Reader, job: StoredJob, signal: str) -> SentValue | None:
    """The oldest untaken value of a signal."""
    for record, value in store.records(job_scope(job.id), _prefix(job, signal), limit=1).items():
        sent_at, _, text = value.partition(" ")
        return SentValue(record, int(sent_at), text)
    return None


def removal(store: Reader, job: StoredJob, value: SentValue) -> list[Put]:
    """The writes that take a value out of the inbox."""
    scope = job_scope(job.id)
    sent, untaken, size = _counts(store, job)
    counts = to_text([sent, untaken - 1, size - len(value.text.encode())])
    return [Put(scope, value.record, None), Put(scope, _counts_name(job), counts)]


def delivery(store: Reader, job: StoredJob, signal: str, text: str, id: str | None, now: Micros) -> Change | None:
    """The change that adds a value, and wakes the job if it waits for that. None if the job does not take it."""
    if job.state in ("completed", "cancelled") or job.request in ("cancel", "remove"):
        return None
    scope = job_scope(job.id)
    if id is not None and store.lookup([(scope, f"sent:{id}")]) != [None]:
        return None
    sent, untaken, size = _counts(store, job)
    size += len(text.encode())
    if untaken >= INBOX_VALUES or size > INBOX_BYTES:
        raise InboxFull(
            f"Job {job.id} has no room for this value: it may hold {INBOX_VALUES} values that no wait has taken, "
            f"of {INBOX_BYTES} bytes in all. Nothing was sent."
        )
    puts = [
        Put(scope, f"{_prefix(job, signal)}{sent:016}", f"{now} {text}"),
        Put(scope, _counts_name(job), to_text([sent + 1, untaken + 1, size])),
    ]
    if id is not None:
        puts.append(Put(scope, f"sent:{id}", "sent"))
    fields: Fields = {"has_followup": job.has_followup}  # only raises the version
    if (wait := signal_wait(job)) and wait.signal == signal:
        fields = {"state": "ready", "run_at": now}
    return Change([Patch(job.id, job.version, fields)], puts)


def review(store: Reader, job: StoredJob, wait: SignalWait, now: Micros) -> Patch:
    """The follow-up of a job that has begun a wait: it is woken, or scheduled for its timeout, or left waiting."""
    fields: Fields = {"needs_followup": False}
    if oldest(store, job, wait.signal) or (wait.until is not None and wait.until <= now):
        fields |= {"state": "ready", "run_at": now}
    elif wait.until is not None:
        fields |= {"state": "scheduled", "run_at": wait.until}
    return Patch(job.id, job.version, fields)


def _counts(store: Reader, job: StoredJob) -> list[int]:
    [text] = store.lookup([(job_scope(job.id), _counts_name(job))])
    return list(json.loads(text)) if text else [0, 0, 0]


def _counts_name(job: StoredJob) -> str:
    return f"inbox:{read_spec(job.spec).workflow.inbox}"


def _prefix(job: StoredJob, signal: str) -> str:
    return f"{_counts_name(job)}:{len(signal.encode())}:{signal}:"  # so that no prefix starts another
