"""What a job or a step keeps in place of a result that could not be stored.

The text is UNSTORED and then the reason. It is not JSON, so no value of a user's can be mistaken for it.
"""

from treadle.jobs.outcomes import Fail
from treadle.model.constants import LONGEST_ERROR_MESSAGE, UNSTORED
from treadle.model.errors import TreadleError
from treadle.model.stand_in import StandIn
from treadle.model.stored import parsed, to_text


class ResultNotStored(TreadleError, Fail):
    """A job or a step completed, but what it returned could not be stored.

    A handler that lets this through fails for good, since another attempt would find no value either.
    """


class UnstoredResult(StandIn):
    """What `gather` and a replayed step give for such a result. Using it raises ResultNotStored."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _error(self) -> ResultNotStored:
        return ResultNotStored(self._reason)

    def __repr__(self) -> str:
        return "<a result that was not stored>"


def refuse_unstored(value: object) -> None:
    """Raises ResultNotStored if the value is an UnstoredResult."""
    if type(value) is UnstoredResult:
        raise value._error()


def unstored_text(why: str) -> str:
    """The text to store in place of a result."""
    return UNSTORED + to_text(why[:LONGEST_ERROR_MESSAGE])


def why_unstored(text: str | None, owner: str) -> str | None:
    """Says why the result of `owner`, a job or a step, has no value. None unless `unstored_text` wrote the text."""
    if text is None or not text.startswith(UNSTORED):
        return None
    return f"{owner} completed, but its result was not stored. {parsed(text.removeprefix(UNSTORED), str)}"
