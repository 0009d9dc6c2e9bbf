"""The text that an engine sends to its database: values as JSON, and SQL or Lua with shared constants filled in."""

import re

import pydantic_core

from treadle.stores.types import (
    BUCKET_KEEP,
    COST_PREFIX,
    DAMAGED_PREFIX,
    DECLARED,
    DEFAULT_KEEP,
    FAIR_MEMORY,
    GATE_PAUSES,
    JOB_SCOPE_PREFIX,
    LIMITS,
    MAX_WRITE_CHARS,
    MIN_KEEP,
    OVERRIDES,
    PAUSED,
    READY_SAMPLE,
    RESERVATION_GRACE,
    SECOND,
    STARTED_PLACES,
    STATES,
    UNTIL_RESUMED,
)

_SHARED: dict[str, object] = {
    "SECOND": SECOND,
    "MIN_KEEP": MIN_KEEP,
    "DEFAULT_KEEP": DEFAULT_KEEP,
    "BUCKET_KEEP": BUCKET_KEEP,
    "READY_SAMPLE": READY_SAMPLE,
    "MAX_WRITE_CHARS": MAX_WRITE_CHARS,
    "PAUSED": PAUSED,
    "LIMITS": LIMITS,
    "JOB_SCOPE_PREFIX": JOB_SCOPE_PREFIX,
    "STATES": STATES,
    "DECLARED": DECLARED,
    "STARTED_PLACES": STARTED_PLACES,
    "COST_PREFIX": COST_PREFIX,
    "DAMAGED_PREFIX": DAMAGED_PREFIX,
    "FAIR_MEMORY": FAIR_MEMORY,
    "GATE_PAUSES": GATE_PAUSES,
    "OVERRIDES": OVERRIDES,
    "RESERVATION_GRACE": RESERVATION_GRACE,
    "UNTIL_RESUMED": UNTIL_RESUMED,
}


def to_json(value: object) -> str:
    """Encodes a value as compact JSON."""
    return pydantic_core.to_json(value).decode()


def fill_constants(source: str, **own: object) -> str:
    """Replaces each `${NAME}` in SQL or Lua with a shared constant, or with one of the engine's `own`.

    A number or a string goes in as it is, so the source quotes a string: `'${PAUSED}'`. A tuple becomes a list of
    quoted names: `'waiting', 'scheduled'`. Any other `$` stays, and an unknown name raises KeyError.
    Nothing is escaped, so never pass a user's text.
    """
    constants = _SHARED | own

    def text_of(match: re.Match[str]) -> str:
        value = constants[match["name"]]
        return ", ".join(f"'{each}'" for each in value) if isinstance(value, tuple) else str(value)

    return re.sub(r"\$\{(?P<name>\w+)\}", text_of, source)
