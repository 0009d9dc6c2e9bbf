"""`future_result`: a stand-in for a result that does not exist yet, and its text in a job's stored arguments."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from treadle.model.errors import InvalidArguments
from treadle.model.stand_in import StandIn
from treadle.tasks.settings import Dependency


class PlaceholderUsed(InvalidArguments, TypeError):
    """A `future_result` was used as if it had a value."""


class Placeholder(StandIn):
    """Stands for a dependency's result in another job's arguments. Any other use of it raises."""

    in_use: ClassVar[bool] = False  # until a placeholder has been made, no arguments need to be searched for one

    __slots__ = ("_dependency", "_returns")

    def __init__(self, dependency: Dependency, returns: Any) -> None:
        Placeholder.in_use = True
        self._dependency = dependency
        self._returns = returns

    def _error(self) -> PlaceholderUsed:
        return PlaceholderUsed(
            f"The future_result of {self._dependency!r} has no value yet. "
            "It can only be an argument of another job, or be in a list or dict that is one."
        )

    def __repr__(self) -> str:
        return f"<future_result of {self._dependency!r}>"


def origin_of(placeholder: Placeholder) -> tuple[Dependency, Any]:
    """The call or job that a placeholder stands for, and the type of its result."""
    return placeholder._dependency, placeholder._returns


def placeholder_text(tag: str, position: int) -> str:
    """The JSON that stands for the result of the job's dependency at this position in its `needs`.

    `tag` is random, so that no value of the user's is taken for a placeholder.
    """
    return f'"future_result:{tag}:{position}"'


def fill(args: str, tag: str, result_at: Callable[[int], str]) -> str:
    """The arguments with each placeholder's text replaced by the result at its position."""
    return re.sub(f'"future_result:{tag}:(?P<position>\\d+)"', lambda found: result_at(int(found["position"])), args)
