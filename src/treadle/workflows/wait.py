"""`wait`: a step that takes a value from the job's inbox, and suspends the attempt while there is none.

The step stores a JSON object: its `signal`, the time that it waits `until`, and the text of any `value` taken.
"""

import json
from typing import Any

from treadle.jobs.first_start import with_first_start
from treadle.jobs.outcomes import add_error
from treadle.jobs.spec import with_workflow
from treadle.model.errors import InvalidArguments, StoreUnavailable
from treadle.model.stored import to_text
from treadle.stores.types import SECOND, Change, Fields, Micros, Patch, Put, StoredJob
from treadle.workflows import inbox
from treadle.workflows.awaited import put_awaited
from treadle.workflows.inbox import SentValue, SignalWait
from treadle.workflows.signals import Signal, codec_of
from treadle.workflows.step_records import StepState
from treadle.workflows.steps import StepError, StepLog, StepTimeout


def wait(log: StepLog, name: str, signal: Signal[Any], timeout: Micros | None) -> Any:
    """Returns the value that the step has taken, or takes now. Otherwise it times out, or suspends the attempt."""
    codec = codec_of(signal)
    if (text := log.recall("wait", name)) is None:
        until = None if timeout is None else log.attempt.context.store.now() + timeout
        return _OpenWait(log, name, signal, until).run()
    stored = json.loads(text)
    if log.state_of(name) == "waiting":
        return _OpenWait(log, name, signal, stored["until"]).run()
    if stored["signal"] != signal.name:
        raise StepError(
            f"The wait {name!r} was for signal {stored['signal']!r}, and is now for {signal.name!r}. Rename the wait."
        )
    if "value" not in stored:
        raise _timeout(name, signal)
    try:
        return codec.decode(stored["value"])
    except InvalidArguments as error:
        raise StepError(f"The value that the wait {name!r} took no longer fits. {error}") from None


class _OpenWait:
    """A wait that has neither a value nor a timeout yet."""

    def __init__(self, log: StepLog, name: str, signal: Signal[Any], until: Micros | None) -> None:
        self._log = log
        self._store = log.attempt.context.store
        self._name = name
        self._signal = signal
        self._until = until

    def run(self) -> Any:
        """Looks in the inbox and stores what follows. If a send comes in between, it looks again."""
        attempt, signal, until = self._log.attempt, self._signal, self._until
        self._log.writer.flush()  # a replay repeats no output from before a stored step
        while True:
            job = attempt.held_job(attempt.context.store)
            sent = inbox.oldest(self._store, job, signal.name)
            is_over = until is not None and self._store.now() >= until
            if sent and (not is_over or self._came_in_time(sent)):
                try:
                    value = codec_of(signal).decode(sent.text)
                except Exception as error:  # a user's validator may raise anything at a value of the wrong shape
                    self._refuse(job, sent, error)
                    continue
                puts = [self._record("completed", value=sent.text), *inbox.removal(self._store, job, sent)]
                if self._write(job, puts, {"has_followup": job.has_followup}):  # which only raises the version
                    return value
            elif is_over:
                if self._write(job, [self._record("failed")], {}):
                    raise _timeout(self._name, signal)
            else:
                spec = with_workflow(job.spec, wait_token=job.token, wait_signal=signal.name, wait_until=until)
                if self._write(job, [self._record("waiting"), put_awaited(job.id, signal)], {"spec": spec}):
                    self._log.suspend("waiting")

    def _came_in_time(self, sent: SentValue) -> bool:
        """A value sent at the very deadline, as on a still clock, is late, unless the wait begins only then."""
        if sent.sent_at == self._until:
            return self._log.state_of(self._name) != "waiting"
        return self._until is None or sent.sent_at < self._until

    def _refuse(self, job: StoredJob, sent: SentValue, error: Exception) -> None:
        """Drops a value that does not fit, and says so among the job's errors."""
        attempt = self._log.attempt
        message = f"A value of signal {self._signal.name!r} was dropped, since it does not fit. {error}"
        errors = add_error(job.errors, job.attempt, attempt.context.local_now(), "SignalRefused", message)
        if self._write(job, inbox.removal(self._store, job, sent), {"errors": errors}):
            attempt.claim = attempt.claim._replace(errors=errors)  # an outcome adds its error to these
            attempt.context.logger.warning(
                "Job %s dropped a value of signal %r that does not fit", job.id, self._signal.name
            )

    def _record(self, state: StepState, **value: str) -> Put:
        text = to_text(SignalWait(self._signal.name, self._until)._asdict() | value)
        return self._log.record("wait", self._name, text, state=state)

    def _write(self, job: StoredJob, puts: list[Put], fields: Fields) -> bool:
        fields = with_first_start(job, fields)
        try:
            return self._store.apply(Change([Patch(job.id, job.version, fields)], puts)) is not None
        except StoreUnavailable:  # a sender's long transaction has the job locked, say, which must cost it no attempt
            self._log.suspend("scheduled", SECOND)


def _timeout(name: str, signal: Signal[Any]) -> StepTimeout:
    return StepTimeout(f"The wait {name!r} got no value of signal {signal.name!r} in time.")
