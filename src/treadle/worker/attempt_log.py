"""The log record that says how an attempt ended."""

import logging

from treadle.jobs.observers import OBSERVED, observe_error
from treadle.jobs.outcomes import Fail, Retry, read_errors
from treadle.model.exception_trees import leaves
from treadle.model.logs import GuardedLogger
from treadle.stores.types import Claim, Outcome

_ENDINGS = {
    "completed": (logging.DEBUG, "completed"),
    "retrying": (logging.WARNING, "will be retried"),
    "failed": (logging.ERROR, "failed for good"),
    "scheduled": (logging.DEBUG, "is sleeping"),
    "waiting": (logging.DEBUG, "is waiting for a signal, or for the jobs that it gathered"),
    "cancelled": (logging.INFO, "was stopped"),
}


def log_outcome(logger: GuardedLogger, claim: Claim, outcome: Outcome, error: BaseException | None = None) -> None:
    """Logs the outcome, with a traceback if the handler raised something unexpected, and tells the observers."""
    observe_error(logger, claim, outcome, error)
    level, what = _ENDINGS.get(outcome.state, (logging.INFO, "was handed back"))
    if outcome.state == "completed" and error is not None:  # after `complete`, so the log is the error's only record
        level, what = logging.ERROR, f"completed, and then its handler raised {type(error).__name__}"
    elif outcome.errors is None:
        level, error = min(level, logging.INFO), None
    else:
        last = read_errors(outcome.errors)[-1]
        what += f" after {last.type}: {last.message}"
    is_expected = error is None or all(issubclass(type(each), Retry | Fail) for each in leaves(error))
    logger.log(
        level,
        "Job %s of %s, attempt %d, %s",
        *(claim.id, claim.task, claim.attempt, what),
        exc_info=None if is_expected else error,
        extra={"job_id": claim.id, "task": claim.task, "attempt": claim.attempt, OBSERVED: True},
    )
