"""Preparing a call from a task's name, with or without its code."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.context import AppContext
from treadle.enqueue.call import Call, make_call
from treadle.enqueue.target import EnqueueTarget
from treadle.model.constants import TASKS
from treadle.model.errors import InvalidArguments, UnknownTask, suggest
from treadle.model.names import check_name
from treadle.stores.protocol import Reader
from treadle.stores.records import all_records
from treadle.tasks.declarations import stored_rules
from treadle.tasks.manifest import TaskManifest, check_parameters
from treadle.tasks.settings import Settings


def prepare_by_name(
    context: AppContext, task: str, args: Mapping[str, Any], settings: Settings, reader: Reader
) -> Call[Any]:
    """Checks the arguments against the task's signature, or without its code, against the names in its manifest."""
    task = check_name(task, "A task's name")
    if not isinstance(args, Mapping):
        raise InvalidArguments(f"The arguments of {task}() must map parameter names to values.")
    target, definition = target_by_name(context, task, settings, reader), context.find_definition(task)
    if definition:
        definition.signature.check_names(args)
    else:
        check_parameters(task, args, target.manifest.parameters, target.manifest.required)
    return make_call(target, dict(args), definition.signature if definition else None)


def target_by_name(context: AppContext, task: str, settings: Settings, reader: Reader) -> EnqueueTarget:
    """The target for a task of this app, or else for one that a worker has declared in the store."""
    if definition := context.find_definition(task):
        definition.check_dedupe(settings)
        return EnqueueTarget(context, definition.manifest, settings, None)
    [stored] = reader.lookup([(TASKS, task)])
    if (manifest := TaskManifest.load(stored)) is None:
        known = [*context.definitions, *all_records(reader, TASKS).keys() - {task}]
        raise unknown_task(task, known, " The store learns of a task when a worker that has it starts.")
    rules = stored_rules(reader, settings.get("queue", manifest.queue))
    return EnqueueTarget(context, manifest, settings, None, rules)


def unknown_task(name: object, known: Iterable[str], advice: str = "") -> UnknownTask:
    """The error for a wrong name. It suggests the nearest known one, or else gives `advice`."""
    return UnknownTask(f"There is no task {name!r:.200}.{suggest(name, known) or advice}")
