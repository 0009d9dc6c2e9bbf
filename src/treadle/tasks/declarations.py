"""Keeps what a worker's code declares in the store, for claims and for processes that lack that code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from treadle.limits.carry_over import carry_over
from treadle.limits.rules import LimitSetting, rules_of
from treadle.limits.stale_keys import renew_stale_keys
from treadle.model.constants import QUEUES, TASKS
from treadle.model.logs import GuardedLogger
from treadle.model.names import new_id
from treadle.model.rule_names import digest
from treadle.model.stored import parsed, to_text
from treadle.stores.limit_records import read_rules
from treadle.stores.protocol import Reader, Store
from treadle.stores.records import all_records
from treadle.stores.rule_renames import rename_ordered_gates, stable_name
from treadle.stores.types import DECLARED, LIMITS, Change, NewJob, Put
from treadle.tasks.held_names import HeldNames, hold_names
from treadle.tasks.live_limits import LimitSet, dump_limits, live_records, load_limits, strictest
from treadle.tasks.manifest import QueueRules, TaskManifest, paths_of
from treadle.tasks.new_orders import NewOrders, order_queued_jobs
from treadle.tasks.reversals import note_changes
from treadle.tasks.subscriptions import TOPICS, Subscription, topic_scope

# The DECLARED record that every write of declarations replaces, so that writers take turns and workers see the change.
# Its first word stays the same for as long as the store keeps its data.
EDITION = "edition"


@dataclass(frozen=True)
class Declarations:
    """What one process's code declares."""

    manifests: Sequence[TaskManifest]
    queues: Mapping[str, QueueRules]
    subscriptions: Mapping[str, Mapping[str, Subscription]]  # by topic and task
    all_tasks: Collection[str]  # of the app, which may be more than this worker runs
    app: str | None
    logger: GuardedLogger
    on_write: Callable[[], object]

    @cached_property
    def by_name(self) -> dict[str, TaskManifest]:
        """The manifest to store under each task's name, and under each alias."""
        by_alias = [replace(each, task=alias, schedules={}) for each in self.manifests for alias in each.aliases]
        return {each.task: each for each in (*self.manifests, *by_alias)}

    @cached_property
    def limits(self) -> LimitSet:
        """The limits of these tasks and queues."""
        tasks = {f"task:{name}": QueueRules(limits=each.limits) for name, each in self.by_name.items()}
        return tasks | {f"queue:{name}": rules for name, rules in self.queues.items()}

    @cached_property
    def record_name(self) -> str | None:
        """The name of the DECLARED record for these limits, if there are any."""
        return (text := dump_limits(self.limits)) and digest(text)


class Written(NamedTuple):
    """What `write_declarations` found and did."""

    others: Mapping[str, str]  # the DECLARED records of live workers that have other limits
    new_orders: NewOrders
    origin: str  # the first word of the edition


def declare(store: Store, declared: Declarations) -> HeldNames:
    """Declares for a process that is no worker. Its limits last until a worker, or another such process, has others.

    It raises IncompatibleStore, and writes nothing, if another app holds one of the task names.
    """
    held = hold_names(store, declared.app, declared.all_tasks)
    write_declarations(store, declared)
    return held


def write_declarations(
    store: Store,
    declared: Declarations,
    *,
    as_worker: bool = False,
    only_limits: bool = False,
    force_edition: bool = False,
    presumed_live: Mapping[str, str] | None = None,
) -> Written:
    """Writes the declarations that differ from the store's, with no limit looser than a live worker has it.

    A task that they lack stays: it may be another app's. `presumed_live` has DECLARED records that count whatever the
    leases say. `force_edition` makes any process that is deciding on its own write read the live workers again.
    """
    own_name, own_text = declared.record_name, dump_limits(declared.limits)
    while True:
        records = all_records(store, DECLARED)
        edition = records.pop(EDITION, None)
        live = live_records(store) if records else set()
        kept = {name: text for name, text in records.items() if name in live} | dict(presumed_live or {})
        counted = kept | ({own_name: own_text} if own_name and own_text else {})
        # Every process sorts them alike, and so comes to the same text.
        sets = [load_limits(counted[name]) for name in sorted(counted)]
        puts = _tasks_and_queues(store, declared, sets, only_limits=only_limits)
        puts += [Put(DECLARED, name, None) for name in records if name not in (counted if as_worker else kept)]
        if as_worker and own_name:
            puts.append(Put(DECLARED, own_name, own_text))
        if not only_limits:
            puts += [Put(TOPICS, topic, "true") for topic in declared.subscriptions] + _subscriptions(store, declared)
        stored = store.lookup([(put.scope, put.name) for put in puts])
        changed = {put: value for put, value in zip(puts, stored, strict=True) if put.value != value}
        new_orders = _new_orders(changed)
        origin = origin_of(edition) or new_id()
        turn = Put(DECLARED, EDITION, f"{origin} {new_id()}", edition)
        is_needed = changed or force_edition or not origin_of(edition)
        if not is_needed or _write(store, declared, changed, new_orders, turn, notes_history=not only_limits):
            break
    if not only_limits:
        renew_stale_keys(store, list(declared.by_name.values()), declared.queues.values())
        _warn_of_undeclared_subscriptions(store, declared)
    return Written({name: text for name, text in kept.items() if name != own_name}, new_orders, origin)


def origin_of(edition: str | None) -> str:
    """The first word of an edition, which is empty if there is none."""
    return (edition or "").partition(" ")[0]


def _tasks_and_queues(
    store: Store, declared: Declarations, sets: Sequence[LimitSet], *, only_limits: bool
) -> list[Put]:
    """The records of this process's tasks and queues, with the strictest limits of the sets."""
    stored_queues = {name: QueueRules.load(text) for name, text in all_records(store, QUEUES).items()}
    # A task in common shows that another version of this app declared the queue.
    undeclared = [name for name, each in stored_queues.items() if set(each.declared_with) & set(declared.all_tasks)]
    queues = dict.fromkeys([*undeclared, *declared.queues])
    governing = strictest(sets, [*declared.limits, *(f"queue:{name}" for name in queues)])
    puts = [_limits(owner, rules.limits) for owner, rules in governing.items()]
    queue_paths = [path for name in queues for path in paths_of(None, governing[f"queue:{name}"].limits)]
    stored_tasks = store.lookup([(TASKS, name) for name in declared.by_name])
    for own, stored in zip(declared.by_name.values(), map(TaskManifest.load, stored_tasks), strict=True):
        limits = governing[f"task:{own.task}"].limits
        if not (only_limits and stored and list(stored.limits) == limits):
            puts.append(Put(TASKS, own.task, _with_limits(own, limits, stored, queue_paths).dump()))
    for name in queues:
        rules, by = governing[f"queue:{name}"], stored_queues.get(name, QueueRules()).declared_with
        if name in declared.queues:
            by = by if only_limits and by else sorted(declared.all_tasks)
        elif not rules.limits and rules.max_size is None:
            by = []
        puts.append(Put(QUEUES, name, replace(rules, declared_with=by).dump()))
    return puts


def _with_limits(
    own: TaskManifest, limits: Sequence[LimitSetting], stored: TaskManifest | None, queue_paths: Sequence[str]
) -> TaskManifest:
    """The manifest with these limits. It keeps the stored defaults of fields that only another worker's limits name."""
    paths = [f"{path}." for path in (*paths_of(None, limits), *queue_paths)]
    kept = {
        field: default
        for field, default in (stored.defaults.items() if stored else ())
        if "." in field and field not in own.defaults and any(path.startswith(f"{field}.") for path in paths)
    }
    return replace(own, limits=limits, defaults={**own.defaults, **kept})


def _new_orders(changed: Mapping[Put, str | None]) -> NewOrders:
    """The Ordered limits that these writes add. Each write is given with the text that it replaces."""
    found = {}
    for put, old in changed.items():
        if put.scope in (TASKS, QUEUES):
            known = parsed(old, lambda fields: {limit["name"] for limit in fields["limits"]}) or set()
            limits = parsed(put.value, lambda fields: fields["limits"]) or ()
            if new := [limit for limit in limits if limit["kind"] == "Ordered" and limit["name"] not in known]:
                found[f"{'task' if put.scope == TASKS else 'queue'}:{put.name}"] = new
    return found


def _write(
    store: Store,
    declared: Declarations,
    changed: Mapping[Put, str | None],
    new_orders: NewOrders,
    edition: Put,
    *,
    notes_history: bool,
) -> bool:
    """Writes declarations, and warns of any that keeps changing back. False if another process wrote first."""
    # Jobs join their new gates first, so that if this is cut short, the next process finds the limit still new.
    rename_ordered_gates(store, [(old, put.value) for put, old in changed.items() if put.scope in (TASKS, QUEUES)])
    order_queued_jobs(store, new_orders, declared.by_name)
    carry_over(store, rules_of([each for own in declared.limits.values() for each in own.limits]), declared.logger)
    histories, warnings = note_changes(store, changed) if notes_history else ([], [])
    if store.apply(Change(puts=[*changed, *histories, edition])) is None:
        return False
    declared.on_write()
    for put, old in changed.items():
        if put.scope == LIMITS and old is not None and read_rules(old) is None:
            declared.logger.warning("The limit record %r was damaged, and has been written again", put.name)
    order_queued_jobs(store, new_orders, declared.by_name)  # those that were enqueued meanwhile
    for warning in warnings:
        declared.logger.warning("%s", warning)
    return True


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


def stored_rules(store: Reader, queue: str) -> QueueRules:
    """What the store says is declared for a queue."""
    return QueueRules.load(store.lookup([(QUEUES, queue)])[0])


def own_job(manifest: TaskManifest, queue: QueueRules, id: str, args: str) -> NewJob:
    """A job that Treadle makes itself, which a full queue must not refuse."""
    manifest = replace(manifest, limits=[limit | {"name": stable_name(limit)} for limit in manifest.limits])
    return NewJob(id, args, manifest.template_maker(replace(queue, max_size=None), has_caller=False)(args))
