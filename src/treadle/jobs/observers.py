"""Observers, such as error trackers, which see the enqueues, attempts and errors of every app in the process."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

from treadle.enqueue.middleware import OutgoingJob
from treadle.jobs.outcomes import ErrorInfo, error_text, read_errors
from treadle.jobs.spec import read_spec
from treadle.model.logs import GuardedLogger
from treadle.stores.types import Claim, Outcome, StoredJob

OBSERVED = "treadle_observed"  # the attribute of a log record that says what the observers have been told
_FINAL = "failed", "completed"


class AttemptError(NamedTuple):
    """An attempt that ended in an error, a timeout or a crash."""

    id: str
    task: str
    queue: str
    attempt: int
    meta: Mapping[str, str]
    args: str | None  # as JSON, if they were read
    error: ErrorInfo
    raised: BaseException | None  # None unless the handler's own exception ended the attempt
    is_final: bool  # the job gets no further attempt


class Observer(Protocol):
    """Sees the jobs of every app in this process, and changes no outcome."""

    def sending(self, jobs: list[OutgoingJob]) -> AbstractContextManager[object]:
        """Surrounds a write of new jobs, inside the app's enqueue middleware."""

    def running(self, job: Any) -> AbstractContextManager[object]:
        """Surrounds the attempt of a RunningJob: its middleware, its handler and the calls of `erred` for it."""

    def erred(self, attempt: AttemptError) -> None:
        """Learns of an error. After a crash, the call comes in the process that noticed."""


OBSERVERS: list[Observer] = []


def observe_attempt(logger: GuardedLogger, job: object) -> ExitStack:
    """Tells the observers that a RunningJob's attempt begins. Closing the result tells them that it has ended."""
    stack = ExitStack()
    for observer in OBSERVERS:
        stack.enter_context(_logging_errors(logger))  # for the end
        with _logging_errors(logger):
            stack.enter_context(observer.running(job))
    return stack


def observe_error(
    logger: GuardedLogger, job: Claim | StoredJob, outcome: Outcome, raised: BaseException | None
) -> None:
    """Tells the observers of the error that ended an attempt, if one did."""
    if outcome.state == "completed" and raised is not None:  # after `complete`, so no error is stored
        errors: str | None = error_text(job.attempt, time.time_ns() // 1000, raised)
    else:
        errors = None if outcome.state == "cancelled" else outcome.errors
    for observer in OBSERVERS if errors else ():
        with _logging_errors(logger):
            about = job.id, job.task, job.queue, job.attempt, read_spec(job.spec).meta, job.args
            observer.erred(AttemptError(*about, read_errors(errors)[-1], raised, outcome.state in _FINAL))


def is_observed(record: logging.LogRecord) -> bool:
    """Whether the log record repeats what `Observer.erred` was told."""
    return getattr(record, OBSERVED, False)


@contextmanager
def _logging_errors(logger: GuardedLogger) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        logger.error("An observer of jobs raised", exc_info=error)
