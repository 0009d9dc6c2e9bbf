"""Tells the values that a replay emits again from the new ones.

Output is stored before each step is. So a value is a repeat if its emitter goes on to reach a stored step, and it is
held until that is known. If something else happens first, as after a deploy or among concurrent tasks, the value is
in doubt, and is a repeat only if the stored output has an equal value that no other repeat accounts for.

A value that is emitted in or after a new step is never in doubt. It is held only once that step has ended, and only
while the last stored step is still ahead, as when a deploy has added a step before it.
"""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from treadle.stores.types import Micros
from treadle.workflows.failed_steps import current_task
from treadle.workflows.step_records import StepRecord

_EMITTER: ContextVar[int] = ContextVar("treadle.emitter", default=0)  # the task or thread that emitted last
# The filter's key and the step's name, if the latest step that this task or thread reached is new.
_AT_NEW_STEP: ContextVar[tuple[object, str]] = ContextVar("treadle.at_new_step", default=(None, ""))


class _Value(NamedTuple):
    """An emitted value that has yet to be taken."""

    at: Micros
    text: str
    emitter: int
    follows_new_step: bool = False
    is_in_doubt: bool = False


class ReplayFilter:
    """Passes on those of one attempt's values that are new. Its caller holds a lock."""

    def __init__(self) -> None:
        self.stored_steps: Collection[str] = ()  # by earlier attempts
        self._key = object()
        self._ahead: set[str] | None = None  # the stored steps that the handler has yet to reach
        self._last: str | None = None  # the stored step that began last
        self._ended: set[str] = set()
        self._held: list[_Value] = []
        self._released: list[_Value] = []
        self._repeats: list[str] = []
        self._unmatched: Counter[str] | None = None  # of the stored output

    @property
    def needs_steps(self) -> bool:
        """Whether it holds values for want of `learn_steps`."""
        return self._ahead is None and bool(self._held)

    @property
    def needs_output(self) -> bool:
        """Whether it has values in doubt, for want of `learn_output`."""
        return self._unmatched is None and any(value.is_in_doubt for value in self._released)

    @property
    def has_work(self) -> bool:
        """Whether there is anything to learn or to take."""
        return bool(self._released) or self.needs_steps

    def learn_steps(self, steps: Mapping[str, StepRecord]) -> None:
        """Takes the steps that earlier attempts stored. Only the first call counts."""
        if self._ahead is None:
            self.stored_steps, self._ahead = steps, set(steps)
            self._last = max(steps, key=lambda name: steps[name].order, default=None)
            if not self._ahead:
                self.release()

    def learn_output(self, texts: Iterable[str]) -> None:
        """Takes the values that earlier attempts stored. Only the first call counts."""
        if self._unmatched is None:
            self._unmatched = Counter(texts)

    def add(self, at: Micros, text: str) -> None:
        """Takes a value that the calling task or thread emitted."""
        key, step = _AT_NEW_STEP.get()
        follows_new_step = key is self._key
        is_new = follows_new_step and not (step in self._ended and self._last in (self._ahead or ()))
        if self._ahead is not None and (not self._ahead or is_new):
            self._released.append(_Value(at, text, 0))
        else:
            _EMITTER.set(emitter := _caller())
            self._held.append(_Value(at, text, emitter, follows_new_step))

    def reach_step(self, name: str) -> None:
        """Drops the caller's held values if the step is stored, and releases the rest."""
        is_stored, emitter = name in (self._ahead or ()), _EMITTER.get()
        if is_stored:
            self._repeats += [value.text for value in self._held if value.emitter == emitter]
            self._held = [value for value in self._held if value.emitter != emitter]
        self.release()
        if self._ahead:
            self._ahead.discard(name)
            _AT_NEW_STEP.set((None if is_stored else self._key, name))

    def end_step(self, name: str) -> None:
        """Learns that a step has its result or its error."""
        if self._ahead:
            self._ended.add(name)

    def release(self) -> None:
        """Stops holding values, if the stored steps are known."""
        if self._ahead is not None:
            self._released += [
                value._replace(is_in_doubt=bool(self._ahead) and not value.follows_new_step) for value in self._held
            ]
            self._held = []

    def take(self) -> list[tuple[Micros, str]]:
        """Removes the released values, and returns the new ones."""
        if self.needs_output:
            return []
        unmatched, new = self._unmatched or Counter(), []
        if unmatched:
            unmatched.subtract(self._repeats)
            self._repeats = []
        for value in self._released:
            if value.is_in_doubt and unmatched[value.text] > 0:
                unmatched[value.text] -= 1
            else:
                new.append((value.at, value.text))
        self._released = []
        return new


def _caller() -> int:
    return id(task) if (task := current_task()) else threading.get_ident()
