"""The values that Django's `normalize_json` lets through, as JSON. Those that JSON would change go under a tag."""

import json
import math
import re
from typing import Any

_PAIRS = "django.pairs"  # a dict with a key that is no string
_TEXT = "django.json"  # a NaN, an infinity or a string with half a surrogate pair, as Python writes it
_SURROGATE = re.compile("[\ud800-\udfff]")


def to_stored(value: Any) -> Any:
    """The JSON form of a normalized value. A subclass, such as a TextChoices or a SafeString, becomes its base."""
    if isinstance(value, list):
        return [to_stored(each) for each in value]
    if isinstance(value, dict):
        pairs = [[to_stored(key), to_stored(each)] for key, each in value.items()]
        is_plain = all(isinstance(key, str) and key not in (_PAIRS, _TEXT) for key, _ in pairs)
        return dict(pairs) if is_plain else {_PAIRS: pairs}
    if (isinstance(value, float) and not math.isfinite(value)) or (isinstance(value, str) and _SURROGATE.search(value)):
        return {_TEXT: json.dumps(value)}
    return value if type(value) in (str, int, float) else json.loads(json.dumps(value))


def from_stored(value: Any) -> Any:
    """The value that `to_stored` was given."""
    if isinstance(value, list):
        return [from_stored(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_PAIRS}:
        return dict(from_stored(value[_PAIRS]))
    if value.keys() == {_TEXT}:
        return json.loads(value[_TEXT])
    return {key: from_stored(each) for key, each in value.items()}
