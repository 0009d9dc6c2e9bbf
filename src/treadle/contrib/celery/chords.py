"""Chords: counting the parts of a header, and sending the body once.

A chord has a record in CHORDS with its counts, and a scope of its own for its parts and additions, each by task id. A
part and the counts are written together, so a part that returns twice counts once.

The write that completes a chord makes its record due in a few seconds. The writer then sends the body and ends the
chord. If the writer dies first, maintenance does both, and `sending_once` keeps the body from being stored twice.
"""

import math
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from celery import current_task, maybe_signature, states
from celery.exceptions import ChordError
from celery.result import GroupResult, result_from_tuple
from kombu.serialization import dumps, loads, prepare_accept_content

from treadle import App, StoreSealed, StoreUnavailable
from treadle.contrib.celery.once import sending_once
from treadle.contrib.celery.records import (
    CHORDS,
    PAGE,
    Due,
    Entry,
    name_for,
    read_entry,
    replacement,
    time_after,
    write,
)
from treadle.stores import Change, Put

_DAY = 86400
_SENDING_TIME = 10  # seconds that a writer has to send the body before maintenance does
_KEEP_SENT = _DAY  # while a rerun may apply the chord again
_KEEP_UNSENT = 30 * _DAY  # while a part may wait in a queue, or a person may retry a failed one
_PICKLE = "application/x-python-serialize"


@dataclass
class Counts:
    """A chord's own record."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)  # a frozen chord can be applied more than once
    applied_by: str | None = None  # the id of the task that applied the chord
    phase: Literal["open", "sending", "sent", "failed"] = "open"
    size: int | None = None
    added: int = 0
    returned: int = 0
    failed: int = 0

    @property
    def can_end(self) -> bool:
        """Whether every part has returned to an open chord, or a failed chord has no failed part left."""
        has_all = self.size is not None and self.returned >= max(self.size + self.added, 1)
        return has_all and (self.phase == "open" or (self.phase == "failed" and not self.failed))


class Chord:
    """The stored state of one chord. Its name is `name_for` its header's group id."""

    def __init__(self, backend: Any, app: App, name: str) -> None:
        self._backend = backend
        self._app = app
        self._name = name
        self._scope = f"celery:chord:{self._name}"

    def begin(self, nested_header: GroupResult | None) -> None:
        """Opens the chord. One that has ended starts afresh, unless this is a rerun of the task that applied it."""
        applied_by = current_task.request.id if current_task else None

        def decide() -> list[Put]:
            text, counts = self._read()
            if text and (counts.phase in ("open", "sending") or (applied_by and applied_by == counts.applied_by)):
                return []
            counts = Counts(applied_by=applied_by)
            puts = self._replacement(text, counts)
            if nested_header is not None:
                shape = Entry({"header": nested_header.as_tuple()})
                puts.append(Put(self._scope, f"{counts.run} shape", shape.to_text()))
            return puts

        write(self._app, decide)

    def set_size(self, size: int) -> None:
        """Sets how many parts the header has, before any additions."""

        def change(counts: Counts) -> list[Put]:
            counts.size = size
            return []

        self._count(change)

    def add(self, task_id: str) -> None:
        """Makes the chord wait for one more task."""

        def change(counts: Counts) -> list[Put] | None:
            key = self._scope, f"{counts.run} added {name_for(task_id)}"
            if self._app.store.lookup([key])[0]:
                return None
            counts.added += 1
            return [Put(*key, "added")]

        self._count(change)

    def return_part(self, request: Any, state: str, result: Any) -> None:
        """Stores a part's result. The first stands, except that a success replaces a failure."""
        payload = self._backend.encode([self._backend.encode_result(result, state)])
        has_failed = state in states.PROPAGATE_STATES

        def change(counts: Counts) -> list[Put] | None:
            key = self._scope, f"{counts.run} part {name_for(request.id)}"
            if text := self._app.store.lookup([key])[0]:
                if has_failed or read_entry(text).fields["state"] not in states.PROPAGATE_STATES:
                    return None
                counts.failed -= 1
            else:
                counts.returned += 1
                counts.failed += has_failed
            fields = {"id": str(request.id), "state": state, "index": request.group_index, "arrival": counts.returned}
            puts = [Put(*key, Entry(fields, payload).to_text())]
            if counts.returned == 1 or counts.can_end:
                puts.append(Put(self._scope, f"{counts.run} body", self._encode_body(request.chord).to_text()))
            return puts

        self._count(change)

    def maintain(self, due: Due) -> None:
        """Ends a chord whose last writer died, or deletes a page of the records of one that has expired."""
        text, counts = self._read()
        store = self._app.store
        if not text or read_entry(text).due != due.at:  # changed since, or exported while it changed
            store.apply(Change(puts=[due.deletion]))
        elif counts.phase == "sending":
            if store.apply(Change(puts=self._replacement(text, counts))) is not None:
                self._end(counts)
        elif names := store.records(self._scope, limit=PAGE):
            unchanged = Put(CHORDS, self._name, text, expect=text)
            store.apply(Change(puts=[unchanged, *(Put(self._scope, name, None) for name in names)]))
        else:
            store.apply(Change(puts=replacement(CHORDS, self._name, text, None)))

    def _read(self) -> tuple[str | None, Counts]:
        [text] = self._app.store.lookup([(CHORDS, self._name)])
        return text, Counts(**read_entry(text).fields) if text else Counts()

    def _replacement(self, text: str | None, counts: Counts) -> list[Put]:
        asked = self._backend.prepare_expires(self._backend.app.conf.get("result_chord_expires")) or 0
        keep = {"sending": _SENDING_TIME, "sent": _KEEP_SENT}.get(counts.phase, max(asked, _KEEP_UNSENT))
        return replacement(CHORDS, self._name, text, Entry(asdict(counts), due=time_after(self._app, keep)))

    def _count(self, change: Callable[[Counts], list[Put] | None]) -> None:
        """Writes a change to the counts with the records that it returns, and ends the chord if that completes it."""
        counts = Counts()

        def decide() -> list[Put]:
            nonlocal counts
            text, counts = self._read()
            if counts.phase in ("sending", "sent") or (puts := change(counts)) is None:
                return []
            if counts.can_end:
                counts.phase = "sending"
            return puts + self._replacement(text, counts)

        if write(self._app, decide) and counts.phase == "sending":
            self._end(counts)

    def _end(self, counts: Counts) -> None:
        """Sends the body or fails it, and records that."""
        try:
            records = self._records_of(counts.run)
            if self._read()[1].phase != "sending":
                return  # another process ended the chord, and may have deleted some of its records
            with sending_once(uuid.uuid5(uuid.UUID(counts.run), "errbacks" if counts.failed else "body")):
                was_sent = self._send_body(records)
        except (StoreUnavailable, StoreSealed) as error:
            self._app.logger.warning("The body of chord %s will be sent later: %s", self._name, error)
            return

        def decide() -> list[Put]:
            text, current = self._read()
            if (current.run, current.phase) != (counts.run, "sending"):
                return []
            current.phase = "sent" if was_sent else "failed"
            return self._replacement(text, current)

        if write(self._app, decide) and was_sent:
            deletions = [Put(self._scope, f"{counts.run} {name}", None) for name in records]
            for start in range(0, len(deletions), PAGE):
                self._app.store.apply(Change(puts=deletions[start : start + PAGE]))

    def _records_of(self, run: str) -> dict[str, str]:
        found: dict[str, str] = {}
        while page := self._app.store.records(self._scope, f"{run} ", after=next(reversed(found), "")):
            found |= page
        return {name.removeprefix(f"{run} "): text for name, text in found.items()}

    def _send_body(self, records: dict[str, str]) -> bool:
        """Sends the body with the header's results. If it cannot, it fails the body and returns False."""
        body = maybe_signature(self._decode_body(read_entry(records["body"])), app=self._backend.app)
        try:
            body.delay(self._header_results(records))
        except Exception as error:
            if outage := _outage_behind(error):
                raise outage from None
            self._app.logger.warning("Chord %s failed: %r", self._name, error)
            failure = error
            if not isinstance(error, ChordError):
                failure = ChordError(f"Callback error: {error!r}")
                failure.__cause__ = error
            self._backend.chord_error_from_stack(body, failure)
            return False
        return True

    def _header_results(self, records: dict[str, str]) -> list[Any]:
        """The parts' results in the header's order and shape. It raises ChordError for the first that failed."""
        parts = [read_entry(text) for name, text in records.items() if name.startswith("part ")]
        parts.sort(key=_position)
        values = {part.fields["id"]: self._value_of(part) for part in parts}
        if "shape" not in records:
            return list(values.values())

        def fill(result: Any) -> Any:
            if isinstance(result, GroupResult):
                return [fill(each) for each in result.results]
            if result.id in values:
                return values[result.id]
            return result.result

        header = result_from_tuple(read_entry(records["shape"]).fields["header"], self._backend.app)
        return [*fill(header), *(value for id, value in values.items() if f"added {name_for(id)}" in records)]

    def _value_of(self, part: Entry) -> Any:
        [value] = self._backend.decode(part.payload)
        if part.fields["state"] in states.PROPAGATE_STATES:
            cause = self._backend.exception_to_python(value)
            raise ChordError(f"Dependency {part.fields['id']} raised {cause!r}") from cause
        return value

    def _encode_body(self, body: Any) -> Entry:
        """The body came in a message, so it may hold what only pickle can carry, if the app accepts that."""
        serializer = "pickle" if _PICKLE in self._accepted() else "json"
        content_type, encoding, payload = dumps(body, serializer=serializer)
        return Entry({"content_type": content_type, "encoding": encoding}, payload)

    def _decode_body(self, body: Entry) -> Any:
        accept = {"application/json", *self._accepted()}
        return loads(body.payload, body.fields["content_type"], body.fields["encoding"], accept=accept)

    def _accepted(self) -> set[str]:
        return set(prepare_accept_content(self._backend.app.conf.accept_content) or ())


def _position(part: Entry) -> tuple[float, int]:
    """A part that was added has no index, and goes last."""
    index = part.fields["index"]
    return math.inf if index is None else index, part.fields["arrival"]


def _outage_behind(error: BaseException) -> Exception | None:
    """The store's refusal, which kombu may have wrapped. A ChordError's cause is a part's own error."""
    causes = () if isinstance(error, ChordError) else (error, error.__cause__)
    return next((each for each in causes if isinstance(each, StoreUnavailable | StoreSealed)), None)
