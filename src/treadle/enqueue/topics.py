"""Typed publish and subscribe."""

from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, Unpack, cast, overload

from treadle.context import AppContext
from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.by_name import target_by_name
from treadle.enqueue.call import Call
from treadle.enqueue.published_ids import published_ids
from treadle.enqueue.transactions.reading import aread, read
from treadle.jobs.job import Job
from treadle.model.asynchronous import async_version
from treadle.model.errors import InvalidOption, NoSubscribers, suggest
from treadle.model.names import check_name
from treadle.model.stored import to_text
from treadle.stores.protocol import Reader
from treadle.stores.records import all_records
from treadle.stores.types import Change, Put
from treadle.tasks.options import check_enqueue_options
from treadle.tasks.registry import Registry, TaskDecorator, TaskOptions
from treadle.tasks.settings import Settings, layered
from treadle.tasks.subscriptions import TOPICS, Subscription, topic_scope
from treadle.tasks.task import EnqueueOptions, Task, definition_of, registered_in, settings_of

if TYPE_CHECKING:
    from treadle.tasks.values.codec import Codec

T = TypeVar("T")
R = TypeVar("R")

_FOR_ONE_MESSAGE = "id", "at", "after", "tx", "on_commit"


class Subscribe(Protocol[T]):
    """A decorator like `app.task`, for a handler that takes the message."""

    @overload
    def __call__(
        self, fn: Callable[[T], Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> Task[[T], R]: ...
    @overload
    def __call__(self, fn: Callable[[T], R] | Task[[T], R], /, **options: Unpack[TaskOptions]) -> Task[[T], R]: ...
    @overload
    def __call__(self, /, **options: Unpack[TaskOptions]) -> Self: ...


class Topic(Generic[T]):
    """A named stream of typed messages, each of which becomes one job for each subscriber, all or none.

    The store keeps the subscriptions, so a publisher needs none of their code.
    """

    def __init__(self, context: AppContext, registry: Registry, name: str, type: type[T]) -> None:
        self.name = check_name(name, "A topic's name")
        self.subscribe = cast(Subscribe[T], TaskDecorator(self._subscribe, takes_tasks=True))
        self._context = context
        self._registry = registry
        self._type = type
        self._subscribers = context.subscriptions.setdefault(self.name, {})

    def publish(self, message: T, **options: Unpack[EnqueueOptions]) -> list[Job[Any]]:
        """Enqueues a job for each subscriber. Raises NoSubscribers if nobody would get the message."""
        settings = check_enqueue_options(options, "publish()")
        calls = read(self._context, settings.get("tx"), partial(self._calls, message, settings))
        return EnqueueBatch(self._context, calls).store()

    async def apublish(self, message: T, **options: Unpack[EnqueueOptions]) -> list[Job[Any]]:
        """The async form of `publish`."""
        settings = check_enqueue_options(options, "publish()")
        calls = await aread(self._context, settings.get("tx"), partial(self._calls, message, settings))
        return await EnqueueBatch(self._context, calls).astore()

    def unsubscribe(self, task: str) -> bool:
        """Ends a task's subscription. A worker whose code still subscribes the task does so again when it starts."""
        task = check_name(task, "A task's name")
        store, scope = self._context.store, topic_scope(self.name)
        task = self._context.aliases.current(task)
        names = self._context.aliases.all_names([task])
        stored = zip(names, store.lookup([(scope, name) for name in names]), strict=True)
        puts = [Put(scope, name, None, text) for name, text in stored if text is not None]
        deleted = bool(puts) and store.apply(Change(puts=puts)) is not None
        return self._subscribers.pop(task, None) is not None or deleted

    aunsubscribe = async_version(unsubscribe)

    @cached_property
    def _codec(self) -> "Codec":
        from treadle.tasks.values.codec import Codec

        return Codec(self._type, f"The message for topic {self.name!r}")

    def _subscribe(self, task: Task[..., Any]) -> None:
        signature = definition_of(task).signature
        if not signature.names or signature.required not in ([], signature.names[:1]):
            raise InvalidOption(f"{task.name}() must take the message, and need no other argument.")
        subscription = Subscription(signature.names[0], settings_of(task))
        if refused := [name for name in _FOR_ONE_MESSAGE if name in subscription.settings]:
            raise InvalidOption(
                f"A subscription is for every message, so that of {task.name} cannot have {refused[0]}. "
                "Give it to publish()."
            )
        signature.assumed[subscription.parameter] = self._type
        if registered_in(task) is not self._context:
            self._registry.register(task)
        if self._subscribers.setdefault(task.name, subscription) != subscription:
            raise InvalidOption(
                f"{task.name} subscribes to topic {self.name!r} already, with other options. "
                "For a second job, declare a second task."
            )

    def _calls(self, message: T, settings: Settings, reader: Reader) -> list[Call[Any]]:
        context = self._context
        text = self._codec.encode(message, context.max_payload)
        subscribers, has_other_topic = self._read_subscribers(reader), partial(self._has_other_topic, reader)
        ids = {}
        if "id" in settings:
            ids = published_ids(reader, context.aliases, self.name, settings["id"], subscribers, has_other_topic)
        calls: list[Call[Any]] = []
        for task, subscription in sorted(subscribers.items()):
            own, name = layered(subscription.settings, settings), task
            if ids:
                own["id"], name = ids[task]
            if (dedupe := own.get("dedupe")) and has_other_topic(task):
                own["dedupe"] = {**dedupe, "topic": self.name}
            target = target_by_name(context, name, own, reader)
            # The manifest is the newer of the two, if the task's latest code does not subscribe it.
            parameter = next(iter(target.manifest.parameters), subscription.parameter)
            calls.append(Call(target, f"{{{to_text(parameter)}:{text}}}"))
        return calls

    def _read_subscribers(self, reader: Reader) -> dict[str, Subscription]:
        """The subscriptions in the store and in this app, by task. Raises NoSubscribers."""
        current, stored = self._context.aliases.current, all_records(reader, topic_scope(self.name))
        if found := {current(task): Subscription.load(text) for task, text in stored.items()} | self._subscribers:
            return found
        advice = suggest(self.name, self._other_topics(reader))
        advice = advice or " The store learns of one when a worker that has it starts."
        raise NoSubscribers(f"Topic {self.name!r} has no subscribers, so nothing was stored.{advice}")

    def _other_topics(self, reader: Reader) -> set[str]:
        return {*all_records(reader, TOPICS), *self._context.subscriptions} - {self.name}

    def _has_other_topic(self, reader: Reader, task: str) -> bool:
        others, names = self._other_topics(reader), self._context.aliases.all_names([task])
        if any(task in self._context.subscriptions.get(topic, ()) for topic in others):
            return True
        return bool(others) and any(reader.lookup([(topic_scope(topic), name) for topic in others for name in names]))

    def __repr__(self) -> str:
        return f"<Topic {self.name}>"
