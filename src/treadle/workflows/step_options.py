"""The options of one step, as `RunningJob.using` takes them."""

from typing import NamedTuple

from treadle.model.backoff import Backoff
from treadle.model.errors import InvalidOption
from treadle.model.names import check_count


class StepOptions(NamedTuple):
    """What `using` has set. None is for an option that was not given."""

    attempts: int | None = None
    backoff: Backoff | None = None
    tx: object = None

    @property
    def begins_in_tx(self) -> bool:
        """Whether the step uses only `tx`. One with its own attempts counts them outside it, safe from a rollback."""
        return self.tx is not None and self.attempts is None and self.backoff is None

    def updated(self, attempts: int | None, backoff: Backoff | None, tx: object) -> "StepOptions":
        """These options, with those that are given replaced. Raises InvalidOption."""
        if backoff is not None and not isinstance(backoff, Backoff):
            raise InvalidOption(f"A step's backoff must be a Backoff, such as Backoff.fixed(5), not {backoff!r:.80}.")
        return StepOptions(
            self.attempts if attempts is None else check_count(attempts, "A step's attempts"),
            self.backoff if backoff is None else backoff,
            self.tx if tx is None else tx,
        )
