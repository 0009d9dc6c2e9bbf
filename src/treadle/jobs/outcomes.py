"""What becomes of a job when an attempt ends without a result, and the errors that it remembers."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from treadle.jobs.spec import JobSpec, read_spec
from treadle.model.constants import ERRORS_KEPT, LONGEST_ERROR_MESSAGE, WORKER_LOST
from treadle.model.exception_trees import leaves
from treadle.model.names import check_name
from treadle.model.stored import parsed, shaped, to_text
from treadle.model.times import Duration, to_datetime, to_micros
from treadle.stores.types import SECOND, Claim, Micros, Outcome, StoredJob

StopReason = Literal["timeout", "cancel", "lost", "shutdown"]

DEPENDENCY_FAILED = "DependencyFailed"
DEPENDENCY_CANCELLED = "DependencyCancelled"
LEASE_RAN_OUT = "Its worker stopped renewing its lease."
OUTCOME_LOST = "The store lost the outcome of this attempt."
TIMED_OUT = "The attempt ran past its timeout"
_LONGEST_TRACEBACK = 16_000
_BY_GATHER = "by_gather"


class Retry(Exception):
    """Raise to try again, after `delay` or the task's backoff. With spend=False, the attempt is given back.

    `pause` names a limit, and holds this job's key of it for the same time: the answer to a 429.
    """

    delay: Micros | None = None
    spend: bool = True
    pause: str | None = None

    def __init__(self, delay: Duration | None = None, *, spend: bool = True, pause: str | None = None) -> None:
        super().__init__()
        self.delay = None if delay is None else to_micros(delay, "Retry's delay")
        self.spend = spend
        self.pause = None if pause is None else check_name(pause, "Retry's pause")

    def __str__(self) -> str:
        return "The handler asked to try again." + ("" if self.__cause__ is None else f" Cause: {self.__cause__!r}")


class Fail(Exception):
    """Raise to fail for good, with no more attempts."""


@dataclass(frozen=True)
class ErrorInfo:
    """The error that ended one attempt of a job."""

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str


_ERROR = {"attempt": int, "at": int, "type": str, "message": str, "traceback": str}
_STARTED = "started"  # in the oldest entry: when the first attempt that failed began
_UNREADABLE = {"attempt": 0, "at": 0, "type": "Corrupt", "message": "Earlier errors cannot be read.", "traceback": ""}


def _entries(text: str | None) -> list[dict[str, Any]]:
    entries = parsed(text or "[]", lambda found: [_entry(each) for each in found] if isinstance(found, list) else None)
    return [_UNREADABLE] if entries is None else entries


def _entry(fields: Any) -> dict[str, Any]:
    return shaped({name: fields[name] for name in _ERROR}, _ERROR) | shaped(fields, {_STARTED: int, _BY_GATHER: bool})


def read_errors(text: str | None) -> list[ErrorInfo]:
    """Parses a job's stored errors, oldest first. Corrupt text gives one error that says so."""
    return [
        ErrorInfo(each["attempt"], to_datetime(each["at"]), each["type"], each["message"], each["traceback"])
        for each in _entries(text)
    ]


def start_in_errors(text: str | None) -> Micros | None:
    """When the first attempt that failed began. Where nothing noted that, it is when the attempt failed."""
    return _start(_entries(text))


def _start(entries: list[dict[str, Any]]) -> Micros | None:
    return next((each.get(_STARTED, each["at"]) for each in entries if each["attempt"] or _STARTED in each), None)


def with_start(outcome: Outcome, started_at: Micros | None) -> Outcome:
    """The outcome, with its attempt's start in its errors if it is the first attempt to fail."""
    if not outcome.errors or started_at is None:
        return outcome
    entries = _entries(outcome.errors)
    entries[0].setdefault(_STARTED, _start(entries[:-1]) or started_at)
    return outcome._replace(errors=to_text(entries))


def add_error(text: str | None, attempt: int, now: Micros, type: str, message: str, trace: str = "") -> str:
    """Returns a job's stored errors with one more. Only the latest few are kept, and long text is cut."""
    entry = {
        "attempt": attempt,
        "at": now,
        "type": type,
        "message": _printable(message[:LONGEST_ERROR_MESSAGE]),
        "traceback": _printable(_without_middle(trace)),
    }
    entries = [*_entries(text), entry]
    if len(entries) > ERRORS_KEPT and (started := _start(entries)):
        entries[-ERRORS_KEPT] = entries[-ERRORS_KEPT] | {_STARTED: started}
    return to_text(entries[-ERRORS_KEPT:])


def noting_gather(outcome: Outcome, *, by_gather: bool) -> Outcome:
    """The outcome, with a note on its new error of whether `gather` raised that for a child."""
    if outcome.errors is None:
        return outcome
    *earlier, last = _entries(outcome.errors)
    return outcome._replace(errors=to_text([*earlier, {**last, _BY_GATHER: by_gather}]))


def raised_by_gather(errors: str | None) -> bool | None:
    """The note that `noting_gather` left on a job's last error, or None if that has none."""
    note = parsed(errors or "[]", lambda found: found[-1][_BY_GATHER] if found else None)
    return note if isinstance(note, bool) else None


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _without_middle(trace: str) -> str:
    half = _LONGEST_TRACEBACK // 2
    return trace if len(trace) <= _LONGEST_TRACEBACK else f"{trace[:half]}\n…\n{trace[-half:]}"


def _with_exception(claim: Claim, now: Micros, error: BaseException, cause: BaseException) -> str:
    """Adds an error that has the type and message of `cause`, and the traceback of `error`, which may be its group."""
    return add_error(claim.errors, claim.attempt, now, type(cause).__name__, _message(cause), _trace(error))


def error_text(attempt: int, now: Micros, error: BaseException) -> str:
    """One error, in the form that `read_errors` parses."""
    return add_error(None, attempt, now, type(error).__name__, _message(error), _trace(error))


def _message(error: BaseException) -> str:
    with suppress(BaseException):
        return str(error)
    return "<exception str() failed>"


def _trace(error: BaseException) -> str:
    with suppress(BaseException):  # `traceback` calls the exception's own methods, such as __bool__
        return "".join(traceback.format_exception(error))
    return "".join(["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__)])


def _retry_or_fail(claim: Claim | StoredJob, spec: JobSpec, errors: str, delay: Micros | None = None) -> Outcome:
    if claim.attempt >= spec.attempts:
        return Outcome(claim.id, claim.token or "", "failed", errors=errors)
    wait = spec.backoff.after(claim.attempt) if delay is None else delay
    return Outcome(claim.id, claim.token or "", "retrying", errors=errors, delay=wait)


def raised(
    claim: Claim, now: Micros, error: BaseException, *, retry: bool | Callable[[BaseException], bool]
) -> Outcome:
    """The outcome of a handler that raised.

    `retry` says whether the task tries again after an error, and Retry and Fail overrule it. Of the errors in a group,
    the gravest decides: Fail, then one that is not retried, then one that is, and last Retry. Every Retry's pause
    stands, whatever becomes of the job.
    """
    errors = leaves(error, whole=(Fail, Retry))
    outcome = _after_errors(claim, now, error, errors, retry)
    if asked := [(each.pause, each.delay) for each in errors if isinstance(each, Retry) and each.pause]:
        backoff = outcome.delay or read_spec(claim.spec).backoff.after(claim.attempt)
        return outcome._replace(pauses=tuple((name, backoff if delay is None else delay) for name, delay in set(asked)))
    return outcome


def _after_errors(
    claim: Claim,
    now: Micros,
    error: BaseException,
    errors: list[BaseException],
    retry: bool | Callable[[BaseException], bool],
) -> Outcome:
    requests = [each for each in errors if isinstance(each, Retry)]
    faults = [each for each in errors if not isinstance(each, Retry)]
    fatal: list[BaseException] = [each for each in errors if isinstance(each, Fail)]
    if not (retry(error) if callable(retry) else retry):  # `retry_on` may name the group's own type
        fatal += [each for each in faults if not (callable(retry) and retry(each))]
    if fatal:
        return Outcome(claim.id, claim.token, "failed", errors=_with_exception(claim, now, error, fatal[0]))
    spec = read_spec(claim.spec)
    delay = max((each.delay for each in requests if each.delay is not None), default=None)
    if not faults and not any(each.spend for each in requests) and spec.attempts > 1:
        wait = spec.backoff.after(claim.attempt) if delay is None else delay
        return Outcome(claim.id, claim.token, "retrying", delay=wait, refund=True)
    return _retry_or_fail(claim, spec, _with_exception(claim, now, error, (faults or errors)[0]), delay)


def failed(claim: Claim, now: Micros, type: str, message: str, trace: str = "") -> Outcome:
    """The outcome that fails a job for good with this error."""
    return Outcome(
        claim.id, claim.token, "failed", errors=add_error(claim.errors, claim.attempt, now, type, message, trace)
    )


def failed_by_step(claim: Claim, now: Micros, error: BaseException, cause: BaseException, advice: str) -> Outcome:
    """The outcome of a handler that let out a step's final error, which another attempt would only replay."""
    return failed(claim, now, type(cause).__name__, _message(cause), f"{_trace(error)}{advice}\n")


def stopped(claim: Claim, now: Micros, reason: StopReason, error: BaseException | None = None) -> Outcome:
    """The outcome of a handler that was asked to stop. Whatever it returned may be partial, and is ignored."""
    if reason == "cancel":
        return Outcome(claim.id, claim.token, "cancelled")
    spec = read_spec(claim.spec)
    if reason == "timeout":
        message = f"{TIMED_OUT} of {(spec.timeout or 0) / SECOND:g} s."
        trace = "" if error is None else _trace(error)
        return _retry_or_fail(claim, spec, add_error(claim.errors, claim.attempt, now, "TimeoutError", message, trace))
    if spec.attempts == 1:
        message = "Its worker stopped, and a job with attempts=1 never starts twice."
        return Outcome(claim.id, claim.token, "failed", errors=add_error(claim.errors, 1, now, "Interrupted", message))
    return unstarted(claim)


def unstarted(claim: Claim) -> Outcome:
    """The outcome that gives a claimed job back, with no attempt spent."""
    return Outcome(claim.id, claim.token, "ready", refund=True)


def caught_in_kill(claim: Claim, now: Micros) -> Outcome:
    """The outcome of a job whose process was killed to stop another job.

    It spends no attempt. The loss is still recorded, since this job may be what froze the process, and must then run
    alone.
    """
    outcome = stopped(claim, now, "shutdown")
    message = "Its process was frozen, and was killed to stop another job."
    return outcome._replace(errors=outcome.errors or add_error(claim.errors, claim.attempt, now, WORKER_LOST, message))


def crashed(claim: Claim | StoredJob, now: Micros, message: str) -> Outcome:
    """The outcome of a job whose worker or process died.

    The job runs again at once, since it is seldom the cause, and `worker/suspects.py` deals with a job that is.
    """
    errors = add_error(claim.errors, claim.attempt, now, WORKER_LOST, message)
    outcome = _retry_or_fail(claim, read_spec(claim.spec), errors, delay=0)
    return with_start(outcome, claim.started_at if isinstance(claim, StoredJob) else None)
