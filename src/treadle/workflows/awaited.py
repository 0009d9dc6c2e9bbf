"""The signal that a job waits for, as a sender with none of the app's code can know it."""

import json
import re
from typing import Any, NamedTuple

from treadle.model.stored import parsed, to_text
from treadle.stores.protocol import Reader
from treadle.stores.types import Put, StoredJob, job_scope
from treadle.workflows.inbox import signal_wait
from treadle.workflows.signals import Signal, codec_of

_RECORD = "awaited"
_MOST_CHARS = 4000
_MODULES = re.compile(r"'[^']*'|(\w+\.|<locals>\.)+")  # a Literal's text is matched so that it is left whole


class AwaitedSignal(NamedTuple):
    """A signal's name, and what is known of its type."""

    name: str
    type: str | None = None  # as it is written in Python
    outline: Any = None

    @property
    def fields(self) -> list[str]:
        """The names of the type's fields, if it has any."""
        return list((self.outline or {}).get("fields", ()))

    def check(self, text: str) -> None:
        """Raises InvalidArguments for JSON that the wait would surely drop."""
        from treadle.tasks.values.outline import check_against

        if self.outline:
            check_against(self.outline, text, f"Signal {self.name!r} takes {self.type}, and the value")


def put_awaited(id: str, signal: Signal[Any]) -> Put:
    """The write that describes the signal of a wait that is beginning."""
    written = signal.type.__name__ if isinstance(signal.type, type) else repr(signal.type)
    written = _MODULES.sub(lambda found: "" if found[1] else found[0], written)[:200]
    text = to_text([signal.name, written, codec_of(signal).outline])
    return Put(job_scope(id), _RECORD, text if len(text) <= _MOST_CHARS else json.dumps([signal.name, written]))


def read_awaited(store: Reader, job: StoredJob) -> AwaitedSignal | None:
    """The signal for which the job is suspended, if any."""
    if not (wait := signal_wait(job)):
        return None
    [text] = store.lookup([(job_scope(job.id), _RECORD)])
    stored = parsed(text, lambda fields: AwaitedSignal(*fields[:3])) if text else None
    return stored if stored and stored.name == wait.signal else AwaitedSignal(wait.signal)
