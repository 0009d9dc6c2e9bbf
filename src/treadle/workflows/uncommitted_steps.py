"""The steps that an attempt wrote in a user's transactions. Only reading one back shows whether it has committed."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.model.errors import TreadleError
from treadle.stores.protocol import Reader
from treadle.stores.types import Put

_PAGE = 500


class StepNotCommitted(TreadleError):
    """A handler went on from a step whose transaction has rolled back or is still open. A retry calls it again."""


class UncommittedStep(NamedTuple):
    """A step's result, as it was written in a transaction."""

    put: Put
    task: "asyncio.Task[Any] | None"
    take_back: Callable[[], None]  # marks as unstored what was written along with it


class UncommittedSteps:
    """The steps of one attempt that are not yet known to have committed."""

    def __init__(self) -> None:
        self.by_name: dict[str, UncommittedStep] = {}

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def check_committed(self, store: Reader, names: list[str] | None = None) -> None:
        """Forgets these steps, or all, if the store has them. Otherwise it raises StepNotCommitted."""
        names = list(self.by_name) if names is None else names
        self.check_visible(store, names)
        for name in names:
            self.by_name.pop(name, None)

    def check_visible(self, reader: Reader, names: list[str], *, beginning: str | None = None) -> bool:
        """Raises StepNotCommitted if the reader lacks a named step, unless it lacks the one that is `beginning` again.

        Returns whether it lacks that one.
        """
        steps, missing = [(name, step) for name in names if (step := self.by_name.get(name))], []
        for start in range(0, len(steps), _PAGE):
            page = steps[start : start + _PAGE]
            values = reader.lookup([(step.put.scope, step.put.name) for _, step in page])
            for (name, step), value in zip(page, values, strict=True):
                if value != step.put.value:
                    step.take_back()
                    missing.append(name)
        if missing and beginning not in missing:
            raise StepNotCommitted(
                f"The transaction of step {missing[0]!r} has not committed. Commit it before the handler "
                "waits, returns, or calls a step or complete() without that tx."
            )
        return bool(missing)
