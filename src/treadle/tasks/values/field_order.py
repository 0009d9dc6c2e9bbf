"""Finds the fields of a stored NamedTuple that today's code has in other positions.

A NamedTuple is stored as an array, which its keys for dedupe and limits depend on. A deploy that reorders its fields
would then swap their values. So the codec writes a stamp after the value, with a hash and the position of each field.
The stamp is white space, for the reasons that `lost_fields.VALIDATED` is.
"""

import re
from typing import Any
from zlib import crc32

from treadle.tasks.values.schema import rewritten

_HASH_BITS = 32
_POSITION_BITS = 8  # the fewest; a larger position takes more
_TO_SPACE, _TO_BITS = str.maketrans("01", " \t"), str.maketrans(" \t", "01")
_STAMPED_FIELD = re.compile(rf"\r ([ \t]{{{_HASH_BITS}}})([ \t]{{{_POSITION_BITS},}}) (?=\r)")


class FieldOrder:
    """The position of each field of each NamedTuple in a schema."""

    def __init__(self, schema: Any) -> None:
        self._names: dict[int, str] = {}  # by hash
        self._positions: dict[int, set[int]] = {}  # two classes may have one name
        rewritten(schema, self._note)
        # The spaces around a field's bits keep the stamp from holding VALIDATED.
        bits = "".join(
            f"\r {key:0{_HASH_BITS}b}{position:0{_POSITION_BITS}b} "
            for key, positions in self._positions.items()
            for position in sorted(positions)
        )
        self.stamp = bits.translate(_TO_SPACE) + "\r "

    def moved_field(self, text: str) -> str | None:
        """A sentence about a field that the text's stamps have in another position, if there is one."""
        stored: dict[int, set[int]] = {}
        for stamped in set(_STAMPED_FIELD.findall(text)):
            key, position = (int(part.translate(_TO_BITS), 2) for part in stamped)
            stored.setdefault(key, set()).add(position)
        for key, positions in self._positions.items():
            if moved := stored.get(key, set()) - positions:
                was, now = min(moved) + 1, min(positions) + 1
                return f"{self._names[key]!r} was stored as item {was}, and is item {now} in this code."
        return None

    def _note(self, node: dict[str, Any]) -> Any:
        if node["type"] == "named-tuple":
            for position, field in enumerate(node["fields"]):
                name = f"{node['cls'].__name__}.{field['name']}"
                key = crc32(name.encode())
                self._names[key] = name
                self._positions.setdefault(key, set()).add(position)
        return node
