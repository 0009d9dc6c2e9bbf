"""Finds the gates for a key that a person gives, by spelling it as a job's arguments would."""

import json
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from treadle.context import AppContext
from treadle.limits.equal_values import respelt
from treadle.limits.keys import applies, gate_key, is_meta
from treadle.limits.rules import describe_gate
from treadle.limits.stored_limits import rules_by_owner
from treadle.model.constants import LARGEST_PAYLOAD, TASKS
from treadle.model.errors import InvalidOption
from treadle.model.stored import parsed
from treadle.stores.records import all_records
from treadle.tasks.manifest import TaskManifest
from treadle.tasks.signature import Signature

_TYPES = {
    each.__name__.lower(): each for each in (str, int, float, bool, UUID, Decimal, datetime, date, time, timedelta)
}


class TypedText(str):
    """A key from the command line, where 42 and "42" look the same."""


class StoredKey(str):
    """A key as the store spells it, which is how `LimitInfo.key` gives it."""


class _KeyedTask(NamedTuple):
    """A task under a keyed rule, with the paths that its keys come from."""

    manifest: TaskManifest
    per: Sequence[str]
    signature: Signature | None  # None if this process lacks the task's code


def gates_for(context: AppContext, rule: str, key: object) -> list[str]:
    """The gates of a keyed rule for this key. There are several only if its tasks give the key different types."""
    if isinstance(key, StoredKey):
        return [f"{rule}#{key}"]
    keys, refusals = set(), []
    for task in _keyed_tasks(context, rule):
        try:
            keys.add(_spell(task, key))
        except InvalidOption as refusal:
            refusals.append(refusal)
    if refusals and not keys:
        raise refusals[0]
    if not keys:
        raise InvalidOption(f"No known task is under {describe_gate(rule)}, so the type of its key cannot be told.")
    return [f"{rule}#{each}" for each in sorted(keys)]


def _keyed_tasks(context: AppContext, rule: str) -> Iterator[_KeyedTask]:
    pers = {
        owner: each["per"]
        for owner, rules in rules_by_owner(context.store).items()
        for each in rules or ()
        if each["name"] == rule
    }
    in_code = [(f"queue:{name}", each.limits) for name, each in context.queues.items()]
    in_code += [(f"task:{name}", each.limits) for name, each in context.definitions.items()]
    pers |= {owner: each["per"] for owner, limits in in_code for each in limits if each["name"] == rule}
    stored = map(TaskManifest.load, all_records(context.store, TASKS).values())
    manifests = {each.task: each for each in stored if each} | {
        name: each.manifest_under(context.queues.values()) for name, each in context.definitions.items()
    }
    for owner, per in pers.items():
        scope, _, name = owner.partition(":")
        if all(map(is_meta, per)):
            yield _KeyedTask(TaskManifest(name, {}, [], [], {}, 0), per, None)
            continue
        fitting = [each for each in manifests.values() if applies(per, each.parameters)]
        own = [each for each in fitting if name == (each.task if scope == "task" else each.queue)]
        for manifest in own or (fitting if scope == "queue" else ()):  # any task may be sent to a queue by `using`
            definition = context.definitions.get(manifest.task)
            yield _KeyedTask(manifest, per, definition.signature if definition else None)


def _spell(task: _KeyedTask, key: object) -> str:
    """The key of the task's jobs that have these values."""
    parts = [key] if len(task.per) == 1 else key
    if not isinstance(parts, tuple | list) or len(parts) != len(task.per):
        per = ", ".join(task.per)
        raise InvalidOption(
            f"The limit is per {per}, so its key is a tuple of {len(task.per)} values, not {key!r:.80}."
        )
    values: dict[str, Any] = {}
    for path, part in sorted(zip(task.per, parts, strict=True), key=lambda pair: pair[0], reverse=True):
        *steps, last = [path] if is_meta(path) else path.split(".")
        place = values
        for step in steps:
            place = place.setdefault(step, {})
        place[last] = None if part is None else json.loads(_as_json(task, path, part), parse_float=Decimal)
    return gate_key(respelt(values, task.manifest.key_types), task.per)


def _as_json(task: _KeyedTask, path: str, given: object) -> str:
    """Writes a value as the task stores it at this path."""
    from treadle.tasks.values.plain import codec_for

    hint = str if is_meta(path) else _TYPES.get(task.manifest.per_types.get(path, ""), Any)
    place = f"Meta({path[1:]!r})" if is_meta(path) else f"{path!r} in {task.manifest.task}()"
    if hint is Any and isinstance(given, TypedText) and parsed(given, lambda _: True):
        raise InvalidOption(
            f"{place} has no single type, so {given:.80} could be text or JSON. "
            "Give it as JSON, where text is in double quotes. The command line takes that as --key-json."
        )
    value = given.value if isinstance(given, Enum) else given
    if isinstance(value, TypedText) or (hint is str and type(value) in (int, UUID)):
        value = str(value)
    codec = codec_for(hint, "A key")
    try:
        if hint is not Any:
            value = codec.decode(codec.encode(value, LARGEST_PAYLOAD))
        if task.signature and not is_meta(path):
            return task.signature.arguments.encode_at(f"arguments.{path}", value)
        return json.dumps(codec.to_plain(value))
    except ValueError as error:
        raise InvalidOption(f"The key {given!r:.80} is no value of {place}.") from error
