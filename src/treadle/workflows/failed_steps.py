"""What an attempt remembers of a step that raised, and the text that stores the error.

An error is *pending* until a step or wait of another name begins, and the step may be tried again meanwhile. It is
then *stored*, since the handler may have acted on it, and every replay raises it again.
"""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.jobs.outcomes import ErrorInfo, error_text, failed_by_step, read_errors
from treadle.model.exception_trees import leaves
from treadle.model.stored import to_text
from treadle.stores.types import Claim, Micros, Outcome
from treadle.workflows.error_codec import Refuse, decode_error, encode_error


@dataclass(eq=False)
class FailedStep:
    """A step's latest error in this attempt."""

    error: BaseException
    text: str
    is_stored: bool = False
    is_final: bool = False  # the step has no tries left, or its error is stored: a retry of the job would not call it
    task: "asyncio.Task[Any] | None" = None  # in which it was raised

    def is_in(self, error: BaseException) -> bool:
        """Whether `error` is this step's error, or a group that holds it."""
        return error is self.error or any(each is self.error for each in leaves(error))


def final_outcome(claim: Claim, now: Micros, error: BaseException, steps: dict[str, FailedStep]) -> Outcome | None:
    """Fails the job if its handler let out a step's final error. Otherwise None."""
    for name, step in list(steps.items()):
        if step.is_final and step.is_in(error):
            advice = f"Step {name!r} has no attempts left. Retrying the job gives it new ones."
            if step.is_stored:
                advice = (
                    f"Another step began after step {name!r} failed, so a retry would only replay this error. "
                    f"To call the step again, retry the job with from_step={name!r}, or without that if it was undone."
                )
            return failed_by_step(claim, now, error, step.error, advice)
    return None


def current_task() -> "asyncio.Task[Any] | None":
    """The asyncio task of the calling code, if it has one."""
    with suppress(RuntimeError):
        return asyncio.current_task()
    return None


def failure_text(error: BaseException, attempt: int, now: Micros, ran: Micros, most: int) -> str:
    """The text that stores a step's error: an ErrorInfo, and at most `most` characters to rebuild the error from."""
    stored: dict[str, Any] = {"info": error_text(attempt, now, error)}
    if isinstance(error, asyncio.CancelledError):
        return to_text(stored | {"cancelled_after": ran})
    try:
        text = to_text(stored | {"error": encode_error(error)})
    except Exception as problem:  # the error's own methods may raise anything
        return to_text(stored | {"unstored": f"reading it raised {type(problem).__name__}"})
    return text if len(text) <= most else to_text(stored | {"unstored": "it is larger than max_payload"})


def read_failure(text: str) -> ErrorInfo:
    """Describes the error that `failure_text` stored."""
    return read_errors(json.loads(text)["info"])[0]


def cancelled_after(text: str) -> Micros | None:
    """How long the step had run, if its error is that the handler cancelled it."""
    ran: Micros | None = json.loads(text).get("cancelled_after")
    return ran


def rebuild_error(text: str, refuse: Refuse) -> BaseException:
    """The error that `failure_text` stored. Raises what `refuse` gives if that cannot be rebuilt faithfully."""
    stored = json.loads(text)
    if "error" not in stored:
        raise refuse(stored.get("unstored", "the handler cancelled the step then, and has not now"))
    try:
        return decode_error(stored["error"], refuse)
    except Exception as problem:
        raise refuse(str(problem)) from None
