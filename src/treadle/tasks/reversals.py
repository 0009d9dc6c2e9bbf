"""Notices a declaration that keeps changing back, which is the only sign of two unnamed apps that share a name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from treadle.model.constants import QUEUES, TASKS
from treadle.model.rule_names import digest
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Micros, Put
from treadle.tasks.manifest import QueueRules, TaskManifest
from treadle.tasks.subscriptions import topic_scope

REVERSALS = "reversals"  # the record scope of a History for each declaration that has changed

# An old worker that restarts during a deploy makes two reversals, and a rollback makes one.
_ENOUGH = 4
_DAY = 86_400 * SECOND
_VERSIONS_KEPT = 8
_SHAPE = {"subject": str, "versions": list, "reversed_at": list}


class History(NamedTuple):
    """The latest versions of one declaration, and when it went back to one of them."""

    subject: str
    versions: Sequence[str] = ()  # as hashes
    reversed_at: Sequence[Micros] = ()  # the latest few times, since its last new version

    @classmethod
    def load(cls, text: str | None) -> Self | None:
        """Reads its record. A corrupt one counts as none."""
        found = parsed(text, lambda fields: cls(**shaped(fields, _SHAPE)))
        return found if found and all(isinstance(at, int) for at in found.reversed_at) else None

    def after_change(self, old: str, new: str, now: Micros) -> Self:
        """The history with one more change."""
        versions = [*(each for each in self.versions if each not in (old, new)), old, new][-_VERSIONS_KEPT:]
        reversed_at = [*self.reversed_at, now][-_ENOUGH:] if new in self.versions else []
        return self._replace(versions=versions, reversed_at=reversed_at)

    def warning(self, now: Micros) -> str | None:
        """What to tell a person, if it went back often enough in the last week, and once in the last day."""
        times = self.reversed_at
        if len(times) < _ENOUGH or times[0] < now - 7 * _DAY or times[-1] < now - _DAY:
            return None
        return (
            f"{self.subject} keeps changing back, so two apps seem to declare it differently. Give each app its own "
            "App(name='…') and its own names for tasks and queues, or its own namespace. "
            "If they are one app, stop the workers that have the older code."
        )


def note_changes(store: Store, changed: Mapping[Put, str | None]) -> tuple[list[Put], list[str]]:
    """Takes each write with the text that it replaces. Returns the writes of their histories, and any warnings."""
    changes = {
        digest(to_text([put.scope, put.name])): (subject, _version(put.scope, old), _version(put.scope, put.value))
        for put, old in changed.items()
        if (subject := _subject(put, old))
    }
    stored, now = store.lookup([(REVERSALS, name) for name in changes]), store.now()
    puts: list[Put] = []
    warnings: list[str] = []
    for (name, (subject, old, new)), text in zip(changes.items(), stored, strict=True):
        if old != new and (old or text):  # a first declaration needs no history
            history = (History.load(text) or History(subject))._replace(subject=subject).after_change(old, new, now)
            puts.append(Put(REVERSALS, name, to_text(history._asdict())))
            warnings += filter(None, [history.warning(now)])
    return puts, warnings


def _version(scope: str, text: str | None) -> str:
    if text is None:
        return ""
    # Two apps may well declare the same rules for a queue that they share.
    return digest(replace(QueueRules.load(text), declared_with=()).dump() if scope == QUEUES else text)


def _subject(put: Put, old: str | None) -> str | None:
    if put.scope == TASKS:
        before, after = TaskManifest.load(old), TaskManifest.load(put.value)
        is_schedule = before and after and before.schedules != after.schedules
        return f"The {'schedule of ' if is_schedule else ''}task {put.name!r}"
    if put.scope == QUEUES:
        return f"The queue {put.name!r}"
    if (topic := put.scope.removeprefix(topic_scope(""))) != put.scope:
        return f"The subscription of task {put.name!r} to topic {topic!r}"
    return None
