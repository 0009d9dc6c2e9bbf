"""The exceptions that Treadle raises."""

from collections.abc import Iterable
from difflib import get_close_matches

WITHOUT_TX = "Enqueue after the commit, as on_commit= does for a SQLAlchemy session or a Django connection."


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence to append to a message about a wrong name, or nothing if no known name is near."""
    by_folded = {each.casefold(): each for each in known}
    nearest = get_close_matches(str(name)[:200].strip().casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(repr(by_folded[each]) for each in nearest)}?" if nearest else ""


class TreadleError(Exception):
    """The base of every error that is particular to Treadle."""


class InvalidArguments(TreadleError, ValueError):
    """A value does not fit its task, or would not arrive unchanged. Nothing was stored."""


class PayloadTooLarge(InvalidArguments):
    """A value is past the limit of size or of nesting."""


class InvalidOption(InvalidArguments, TypeError):
    """An option, a name or a URL is wrong."""


class UnknownTask(TreadleError, KeyError):
    """No task has this name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class NoSubscribers(TreadleError):
    """Nobody subscribes to the topic, so the message was not stored."""


class InboxFull(TreadleError):
    """A job has no room for another value until a wait takes one. Nothing was sent."""


class QueueFull(TreadleError):
    """The enqueue would take a queue past its `max_size`. Nothing was stored."""

    @classmethod
    def of(cls, queue: str, max_size: int) -> "QueueFull":
        """Makes the error for this queue."""
        return cls(f"Queue {queue!r} has no room: its max_size is {max_size} unfinished jobs. Nothing was stored.")


class JobIdTaken(InvalidArguments):
    """A custom id belongs to a job of another task."""

    @classmethod
    def of(cls, id: str, task: str) -> "JobIdTaken":
        """Makes the error for an id that a job of `task` has."""
        return cls(f"The id {id!r} belongs to a job of task {task!r}. Choose another id. Nothing was stored.")


class StoreUnavailable(TreadleError):
    """The store could not be reached, or cannot write just now. Trying again may work."""


class IncompatibleStore(TreadleError):
    """The store cannot be used as it is: a missing driver, a newer format, foreign data or an unsafe setting."""


class StoreSealed(IncompatibleStore):
    """`treadle copy` or `treadle import` has sealed the store, so it takes no writes."""

    @classmethod
    def of(cls, where: str, reason: str) -> "StoreSealed":
        """The error for a store with this description, sealed for this reason."""
        return cls(f"{where} is sealed, and nothing was written: {reason}.")


class LeaseLost(TreadleError):
    """This attempt no longer holds its job, so what it wrote was refused."""


class JobNotFound(TreadleError):
    """No job has this id."""

    @classmethod
    def of(cls, id: str) -> "JobNotFound":
        """Makes the error for this id."""
        return cls(f"There is no job {id!r}. It was never stored here, or it was removed or pruned.")


class JobCancelled(TreadleError):
    """The job was cancelled, so it has no result."""
