"""Keeps what a worker's code declares in the store, for processes that lack that code."""

from collections.abc import Iterable, Mapping

from treadle.model.recipe import QUEUES, TASKS, QueueRules, Recipe
from treadle.model.records import Change, Put
from treadle.stores.protocol import Store


def declare(store: Store, recipes: Iterable[Recipe], queues: Mapping[str, QueueRules]) -> None:
    """Deletes nothing: a task that this code lacks may belong to another worker."""
    puts = [Put(TASKS, recipe.task, recipe.dump()) for recipe in recipes]
    puts += [Put(QUEUES, name, rules.dump()) for name, rules in queues.items()]
    stored = store.lookup([(put.scope, put.name) for put in puts])
    if changed := [put for put, value in zip(puts, stored, strict=True) if put.value != value]:
        store.apply(Change(puts=changed))


def all_records(store: Store, scope: str, prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    while page := store.records(scope, prefix, after=next(reversed(found), "")):
        found |= page
    return found
