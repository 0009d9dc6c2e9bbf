"""Codecs that belong to no task, and matching values against a filter."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from treadle.model.errors import InvalidOption
from treadle.tasks.values.codec import Codec
from treadle.tasks.values.shape import attributes


@cache
def plain_codec(subject: str) -> Codec:
    """The codec for JSON values of no declared type."""
    return Codec(Any, subject, can_annotate=False)


def codec_for(hint: Any, subject: str) -> Codec:
    """The codec for a type, made once."""
    try:
        return _remembered(hint, subject)
    except TypeError:  # an annotation need not be hashable
        return Codec(hint, subject)


@lru_cache(maxsize=512)
def _remembered(hint: Any, subject: str) -> Codec:
    try:
        return _compiled(hint).with_subject(subject)  # each step of a loop has a subject of its own
    except InvalidOption:
        pass
    return Codec(hint, subject)  # raises the same error, for the right subject


@lru_cache(maxsize=512)
def _compiled(hint: Any) -> Codec:
    return Codec(hint, "A value")


def contains(value: Any, wanted: Any) -> bool:
    """Whether `value` equals `wanted`, or where that is a mapping, has at least its items."""
    if not isinstance(wanted, Mapping):
        return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)
    held = value if isinstance(value, Mapping) else attributes(value)
    return held is not None and all(key in held and contains(held[key], part) for key, part in wanted.items())
