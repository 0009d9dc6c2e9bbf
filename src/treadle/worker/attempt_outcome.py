"""Turns what a handler returned or raised into its attempt's outcome."""

from typing import Any

from treadle.jobs import outcomes
from treadle.jobs.attempt import Attempt
from treadle.jobs.spec import read_spec
from treadle.model.errors import InvalidArguments, JobCancelled, TreadleError
from treadle.model.exception_trees import leaves
from treadle.stores.types import Outcome, to_outcome
from treadle.workflows.failed_steps import final_outcome
from treadle.workflows.steps import StepTimeout
from treadle.workflows.uncommitted_steps import StepNotCommitted


def outcome_of(attempt: Attempt, value: Any, error: BaseException | None, *, had_arguments: bool) -> Outcome:
    """The outcome of an attempt that began. `had_arguments` is false if it ended before they were decoded."""
    claim, context = attempt.claim, attempt.context
    if attempt.replay_error and not attempt.stop_reason:
        return outcomes.failed(claim, context.local_now(), "StepError", attempt.replay_error)
    # Another task may begin a wait just as a timeout ends the handler, and that must not put off the failure.
    if attempt.suspension and not (error is not None and any(isinstance(each, StepTimeout) for each in leaves(error))):
        return attempt.suspension  # even if the handler caught the exception that unwinds it
    if attempt.stop_reason:
        return outcomes.stopped(claim, context.local_now(), attempt.stop_reason, error)
    gather_error = attempt.gather_error
    if gather_error is not None and error is not None and any(each is gather_error for each in leaves(error)):
        # Another attempt would meet the same child. Retrying that child revives this job.
        outcome = outcomes.raised(claim, context.local_now(), gather_error, retry=False)
        outcome = outcomes.noting_gather(outcome, by_gather=True)
        return outcome._replace(state="cancelled") if isinstance(gather_error, JobCancelled) else outcome
    if error is not None:
        if attempt.failed_steps and (final := final_outcome(claim, context.local_now(), error, attempt.failed_steps)):
            return final
        # Arguments that this worker rejects may suit a newer one.
        retry = not had_arguments or isinstance(error, StepNotCommitted) or attempt.definition.retries
        outcome = outcomes.raised(claim, context.local_now(), error, retry=retry)
        has_caught_one = gather_error is not None or read_spec(claim.spec).workflow.ended_by
        return outcomes.noting_gather(outcome, by_gather=False) if has_caught_one else outcome
    if attempt.completed_in_tx:
        # Only the store knows whether the transaction committed. If it did, this outcome is overruled.
        undone = TreadleError("The handler returned, but the transaction of its complete(tx=…) did not commit.")
        return outcomes.raised(claim, context.local_now(), undone, retry=True)
    try:
        result = attempt.definition.signature.result.encode_result(value, context.max_payload)
    except InvalidArguments as invalid:
        return outcomes.raised(claim, context.local_now(), invalid, retry=False)  # a retry would repeat its effects
    return to_outcome((claim.id, claim.token, "completed", result, None, 0, False, ()))
