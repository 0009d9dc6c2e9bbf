"""Preparing a call from a task's name, with or without its code."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.client.call import Call, call_with_holes
from treadle.client.hub import Hub
from treadle.client.route import Route
from treadle.lifecycle.declarations import all_records, stored_rules
from treadle.model.errors import InvalidArguments, UnknownTask, suggest
from treadle.model.names import check_name
from treadle.model.options import Settings
from treadle.model.placeholder import Placeholder
from treadle.model.recipe import TASKS, Recipe, check_parameters


def prepare_by_name(hub: Hub, task: str, args: Mapping[str, Any], settings: Settings) -> Call[Any]:
    task = check_name(task, "A task's name")
    if not isinstance(args, Mapping):
        raise InvalidArguments(f"The arguments of {task}() must map parameter names to values.")
    route = route_by_name(hub, task, settings)
    if definition := hub.definitions.get(task):
        codec = definition.signature.arguments
    else:
        from treadle.model.values.plain import plain_codec

        codec = plain_codec(f"The arguments of {task}()")
    check_parameters(task, args, route.recipe.parameters, route.recipe.required)
    if Placeholder.in_use and (call := call_with_holes(route, args, definition.signature.types if definition else {})):
        return call
    return Call(route, codec.encode(dict(args), min(hub.max_payload, route.recipe.max_payload)))


def unknown_task(name: object, known: Iterable[str], advice: str = "") -> UnknownTask:
    return UnknownTask(f"There is no task {name!r:.200}.{suggest(name, known) or advice}")


def route_by_name(hub: Hub, task: str, settings: Settings) -> Route:
    if definition := hub.definitions.get(task):
        definition.check_settings(settings)
        return Route(hub, definition.recipe, settings, None)
    [stored] = hub.store.lookup([(TASKS, task)])
    if (recipe := Recipe.load(stored)) is None:
        known = [*hub.definitions, *all_records(hub.store, TASKS).keys() - {task}]
        raise unknown_task(task, known, " The store learns of a task when a worker that has it starts.")
    return Route(hub, recipe, settings, None, stored_rules(hub.store, settings.get("queue", recipe.queue)))
