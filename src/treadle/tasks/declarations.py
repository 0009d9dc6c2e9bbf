"""Keeps what a worker's code declares in the store, for claims and for processes that lack that code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from treadle.limits.rules import LimitSetting, rules_of
from treadle.limits.stale_keys import renew_stale_keys
from treadle.model.constants import QUEUES, TASKS
from treadle.model.logs import GuardedLogger
from treadle.model.stored import to_text
from treadle.stores.protocol import Reader, Store
from treadle.stores.rule_renames import rename_ordered_gates, stable_name
from treadle.stores.types import LIMITS, Change, NewJob, Put
from treadle.tasks.held_names import HeldNames, hold_names
from treadle.tasks.manifest import QueueRules, TaskManifest
from treadle.tasks.reversals import note_changes
from treadle.tasks.subscriptions import TOPICS, Subscription, topic_scope


@dataclass(frozen=True)
class Declarations:
    """What one process's code declares."""

    manifests: Sequence[TaskManifest]
    queues: Mapping[str, QueueRules]
    subscriptions: Mapping[str, Mapping[str, Subscription]]  # by topic and task
    all_tasks: Collection[str]  # of the app, which may be more than this worker runs
    app: str | None
    logger: GuardedLogger


def declare(store: Store, declared: Declarations) -> HeldNames:
    """Writes the declarations that differ from the store's. A task that they lack stays: it may be another app's.

    It raises IncompatibleStore, and writes nothing, if another app holds one of the task names.
    """
    held = hold_names(store, declared.app, declared.all_tasks)
    puts = []
    by_alias = [replace(each, task=alias, schedules={}) for each in declared.manifests for alias in each.aliases]
    for manifest in *declared.manifests, *by_alias:
        puts += [Put(TASKS, manifest.task, manifest.dump()), _limits(f"task:{manifest.task}", manifest.limits)]
    for name, rules in {**_withdrawn(store, declared), **declared.queues}.items():
        by = sorted(declared.all_tasks) if name in declared.queues else []
        puts += [Put(QUEUES, name, replace(rules, declared_with=by).dump()), _limits(f"queue:{name}", rules.limits)]
    puts += [Put(TOPICS, topic, "true") for topic in declared.subscriptions]
    puts += _subscriptions(store, declared)
    stored = store.lookup([(put.scope, put.name) for put in puts])
    if changed := {put: value for put, value in zip(puts, stored, strict=True) if put.value != value}:
        rename_ordered_gates(store, [(old, put.value) for put, old in changed.items() if put.scope in (TASKS, QUEUES)])
        _write_changes(store, changed, declared.logger)
    renew_stale_keys(store, [*declared.manifests, *by_alias], declared.queues.values())
    _warn_of_undeclared_subscriptions(store, declared)
    return held


def _write_changes(store: Store, changed: Mapping[Put, str | None], logger: GuardedLogger) -> None:
    """Writes declarations, each given with the text that it replaces, and warns of any that keeps changing back."""
    histories, warnings = note_changes(store, changed)
    store.apply(Change(puts=[*changed, *histories]))
    for warning in warnings:
        logger.warning("%s", warning)


def _warn_of_undeclared_subscriptions(store: Store, declared: Declarations) -> None:
    """Logs each stored subscription of these tasks that the code lacks.

    None is ended: the subscribing code may be in a process that is down, which would lose its messages for good.
    """
    current = {name: each.task for each in declared.manifests for name in (each.task, *each.aliases)}
    for topic in all_records(store, TOPICS):
        stored = {current[name] for name in all_records(store, topic_scope(topic)) if name in current}
        for task in sorted(stored.difference(declared.subscriptions.get(topic, ()))):
            declared.logger.warning(
                "%s gets the messages of topic %r, though this code does not subscribe it. "
                "If no other code does, call that topic's unsubscribe(%r)",
                task,
                topic,
                task,
            )


def _subscriptions(store: Store, declared: Declarations) -> list[Put]:
    """Stores each subscription under its task's oldest name only, since a publisher makes a job for each record."""
    subscribed = {task for subscribers in declared.subscriptions.values() for task in subscribers}
    manifests = [manifest for manifest in declared.manifests if manifest.task in subscribed]
    stored = store.lookup([(TASKS, manifest.task) for manifest in manifests]) if manifests else []
    puts = []
    for manifest, earlier in zip(manifests, map(TaskManifest.load, stored), strict=True):
        dropped = [alias for alias in earlier.aliases if alias not in declared.all_tasks] if earlier else []
        puts += [
            Put(topic_scope(topic), name, subscribers[manifest.task].dump() if name == manifest.oldest_name else None)
            for topic, subscribers in declared.subscriptions.items()
            if manifest.task in subscribers
            for name in (manifest.task, *manifest.aliases, *dropped)
        ]
    return puts


def _limits(owner: str, limits: Sequence[LimitSetting]) -> Put:
    rules = rules_of(limits)
    return Put(LIMITS, owner, to_text(rules) if rules else None)


def _withdrawn(store: Store, declared: Declarations) -> dict[str, QueueRules]:
    """Empty rules for the queues that an earlier version of this app declared, which a task in common shows."""
    return {
        name: QueueRules()
        for name, text in all_records(store, QUEUES).items()
        if any(task in declared.all_tasks for task in QueueRules.load(text).declared_with)
    }


def all_records(store: Reader, scope: str, prefix: str = "") -> dict[str, str]:
    """Every record of a scope whose name starts with `prefix`, read a page at a time."""
    found: dict[str, str] = {}
    while page := store.records(scope, prefix, after=next(reversed(found), "")):
        found |= page
    return found


def stored_rules(store: Reader, queue: str) -> QueueRules:
    """What the store says is declared for a queue."""
    return QueueRules.load(store.lookup([(QUEUES, queue)])[0])


def own_job(manifest: TaskManifest, queue: QueueRules, id: str, args: str) -> NewJob:
    """A job that Treadle makes itself, which a full queue must not refuse."""
    manifest = replace(manifest, limits=[limit | {"name": stable_name(limit)} for limit in manifest.limits])
    return NewJob(id, args, manifest.template_maker(replace(queue, max_size=None), has_caller=False)(args))
