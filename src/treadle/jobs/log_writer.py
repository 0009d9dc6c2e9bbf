"""Storing what a handler logs, from a thread, so that logging never waits for the store."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context

from treadle.context import AppContext
from treadle.jobs.log_records import MAX_BYTES, KeptLines, StoredLine, line_text, read_lines, to_records
from treadle.model.errors import StoreSealed, StoreUnavailable
from treadle.stores.protocol import Reader
from treadle.stores.types import Change, Claim, Patch, Put, job_scope

_PAUSE_SECONDS = 0.1  # between two writes, so that lines share them
_RETRY_SECONDS = 0.5
_PATIENCE = 5.0  # seconds for which an outcome waits for the last lines
_LATE_SECONDS = 300.0  # after the attempt's end, for which the thread waits out an outage
_LEAST_BYTES = 16 << 10  # for each member of a batch, which share MAX_BYTES
_FORMATTER = logging.Formatter()


class LogWriter:
    """The log of one call of a handler. Each member of a batch gets all its lines.

    A write sets whole records, so it may be repeated. It lands until the job is claimed again, so lines that come
    after `complete`, or that an outage held up, are kept too.
    """

    def __init__(self, context: AppContext, claims: Sequence[Claim]) -> None:
        self._context = context
        self._store = context.store
        self._claims = claims
        self._most = max(MAX_BYTES // len(claims), _LEAST_BYTES)
        self._lock = threading.RLock()  # a signal handler or a finalizer may log while its thread has this
        self._pending = KeptLines(self._most)
        self._logs: dict[str, _JobLog] | None = None  # by job id; only the thread uses these
        self._is_writing = False
        self._is_stored = threading.Event()
        self._is_stored.set()
        self._hurry = threading.Event()
        self._closed_at: float | None = None

    def add(self, record: logging.LogRecord) -> None:
        """Queues a record. It never raises an error, and never waits for the store."""
        with suppress(Exception):
            text = line_text(self._context.local_now(), record.levelname, str(record.name), _message(record))
            with self._lock:
                if self._closed_at is None:
                    self._pending.add(StoredLine(self._pending.last + 1, 0, record.levelno, text))
                    self._start_thread()

    def flush(self, deadline: float | None) -> None:
        """Waits a few seconds at most until the lines are stored, and never so long that the attempt would time out."""
        left = 0 if deadline is None else deadline - time.monotonic()
        self._hurry.set()
        self._is_stored.wait(min(left / 2, _PATIENCE) if left > 0 else _PATIENCE)

    def close(self) -> bool:
        """Takes no more records. Returns whether any have yet to be stored."""
        with self._lock:
            self._closed_at = time.monotonic()
            return not self._is_stored.is_set()

    def _start_thread(self) -> None:
        if not self._is_writing:
            # The empty context keeps what the store's driver logs out of the job's log.
            threading.Thread(target=Context().run, args=[self._serve], name="treadle-job-log", daemon=True).start()
            self._is_writing = True
        self._is_stored.clear()

    def _serve(self) -> None:
        while True:
            self._write_through_outage()
            with self._lock:
                if not self._pending.last:
                    self._is_stored.set()
            if self._closed_at is None and self._hurry.wait(_PAUSE_SECONDS):
                self._hurry.clear()
            with self._lock:
                if not self._pending.last:
                    self._is_writing = False
                    return

    def _write_through_outage(self) -> None:
        while True:
            try:
                return self._write()
            except Exception as error:
                self._context.report(error)
                is_late = self._closed_at is not None and time.monotonic() > self._closed_at + _LATE_SECONDS
                if is_late or not isinstance(error, StoreUnavailable | StoreSealed):
                    self._logs = {}  # so that the rest are dropped
                    self._take_pending()
                    return None
                time.sleep(_RETRY_SECONDS)

    def _take_pending(self) -> list[StoredLine]:
        with self._lock:
            pending, self._pending = self._pending, KeptLines(self._most)
        return list(pending)

    def _write(self) -> None:
        store = self._store
        if self._logs is None:
            self._logs = {claim.id: _JobLog(store, claim, self._most) for claim in self._claims}
        lines = self._take_pending()
        for log in self._logs.values():
            log.extend(lines)
        while self._logs:
            jobs = store.get(list(self._logs), payloads=False)
            self._logs = {id: log for id, log in self._logs.items() if id in jobs and jobs[id].token == log.token}
            patches = [Patch(id, jobs[id].version, {}) for id in self._logs]
            puts = [put for log in self._logs.values() for put in log.changes()]
            if not puts or store.apply(Change(patches, puts)) is not None:
                break
        for log in self._logs.values():
            log.note_stored()


class _JobLog:
    """One job's lines, those of earlier attempts included, and the records in which the store differs from them."""

    def __init__(self, store: Reader, claim: Claim, most: int) -> None:
        earlier = read_lines(store, claim.id)
        self.token = claim.token
        self._claim = claim
        self._records = to_records(earlier)
        self._kept = KeptLines(most, earlier)
        self._unstored: set[str] = set()

    def extend(self, lines: Sequence[StoredLine]) -> None:
        last = self._kept.last
        for line in lines:
            self._kept.add(StoredLine(last + line.number, self._claim.attempt, line.severity, line.text))
        before, self._records = self._records, to_records(self._kept)
        self._unstored |= {name for name in before | self._records if before.get(name) != self._records.get(name)}

    def changes(self) -> list[Put]:
        return [Put(job_scope(self._claim.id), name, self._records.get(name)) for name in sorted(self._unstored)]

    def note_stored(self) -> None:
        self._unstored.clear()


def _message(record: logging.LogRecord) -> str:
    """The record's message and traceback. `Formatter.format` would change the record, which other handlers share."""
    try:
        message = record.getMessage()
    except Exception as error:
        message = f"{record.msg} [could not be formatted: {type(error).__name__}]"
    trace = record.exc_text or (_FORMATTER.formatException(record.exc_info) if record.exc_info else None)
    return "\n".join([message, *filter(None, (trace, record.stack_info))])
