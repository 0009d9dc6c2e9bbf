"""The context variables that each attempt starts with."""

import copy
import decimal
from collections.abc import Callable
from contextvars import Context, copy_context
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from uuid import UUID

from treadle.jobs.handler_threads import track_call
from treadle.model.call_threads import ON_CALL

_IMMUTABLE = str, bytes, int, float, type(None), Enum, UUID, PurePath, decimal.Decimal, date, time, timedelta
# Without these, a precision or a tag that was set at import would lapse in silence. Shared, they would mix jobs' data.
_COPIED = {("decimal", "Context"), ("sentry_sdk.scope", "Scope")}


def job_variables(before_lifespan: Context) -> Callable[[], Context]:
    """Returns what makes an attempt's context. Call it inside the lifespan.

    An attempt sees all that the lifespan set. Of what was set earlier, at import or by an embedded worker's caller, it
    sees only the values that cannot be changed, since jobs that run at once would share any other.
    """
    shared, copied = Context(), []
    for variable, value in copy_context().items():
        if _is_default_decimal_context(value):
            continue  # decimal makes one like it on first use, and a copy for each job would take longer
        if (type(value).__module__, type(value).__name__) in _COPIED:
            copied.append((variable, copy.copy(value)))
        elif before_lifespan.get(variable) is not value or _is_immutable(value):
            shared.run(variable.set, value)
    shared.run(ON_CALL.set, track_call)

    def with_own_copies() -> Context:
        own = shared.copy()
        for variable, value in copied:
            own.run(variable.set, copy.copy(value))
        return own

    return with_own_copies if copied else shared.copy


def _is_default_decimal_context(value: object) -> bool:
    return type(value) is decimal.Context and repr(value) == repr(decimal.Context(flags=value.flags))


def _is_immutable(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_immutable, value))  # type: ignore[call-overload]
    return issubclass(type(value), _IMMUTABLE) or type(value).__name__ == "PyCapsule"  # as `numpy.seterr` keeps
