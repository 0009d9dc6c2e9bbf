"""Typed publish and subscribe."""

from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, Unpack, cast, overload

from treadle.context import AppContext
from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.by_name import target_by_name
from treadle.enqueue.call import Call
from treadle.jobs.job import Job
from treadle.model.asynchronous import async_version
from treadle.model.call_threads import in_thread
from treadle.model.errors import InvalidOption, NoSubscribers, suggest
from treadle.model.names import LONGEST_NAME, check_name
from treadle.model.rule_names import digest
from treadle.model.stored import to_text
from treadle.stores.types import Change, Put
from treadle.tasks.declarations import TOPICS, all_records, topic_scope
from treadle.tasks.options import check_enqueue_options
from treadle.tasks.registry import Registry, TaskDecorator, TaskOptions
from treadle.tasks.settings import Settings, layered
from treadle.tasks.task import EnqueueOptions, Task, definition_of, registered_in

if TYPE_CHECKING:
    from treadle.tasks.values.codec import Codec

T = TypeVar("T")
R = TypeVar("R")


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
        return EnqueueBatch(self._context, self._calls(message, options)).store()

    async def apublish(self, message: T, **options: Unpack[EnqueueOptions]) -> list[Job[Any]]:
        """The async form of `publish`."""
        return await EnqueueBatch(self._context, await in_thread(self._calls, message, options)).astore()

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
        signature.assumed[signature.names[0]] = self._type
        if registered_in(task) is not self._context:
            self._registry.register(task)
        self._subscribers[task.name] = signature.names[0]

    def _calls(self, message: T, options: EnqueueOptions) -> list[Call[Any]]:
        settings = check_enqueue_options(options, "publish()")
        text = self._codec.encode(message, self._context.max_payload)
        aliases, stored = self._context.aliases, all_records(self._context.store, topic_scope(self.name))
        subscribers = {aliases.current(task): parameter for task, parameter in stored.items()} | self._subscribers
        if not subscribers:
            others = {*all_records(self._context.store, TOPICS), *self._context.subscriptions} - {self.name}
            advice = suggest(self.name, others) or " The store learns of one when a worker that has it starts."
            raise NoSubscribers(f"Topic {self.name!r} has no subscribers, so nothing was stored.{advice}")
        calls: list[Call[Any]] = []
        for task, parameter in sorted(subscribers.items()):
            own = Settings(id=_id_for(settings["id"], aliases.oldest(task))) if "id" in settings else {}
            calls.append(
                Call(target_by_name(self._context, task, layered(settings, own)), f"{{{to_text(parameter)}:{text}}}")
            )
        return calls

    def __repr__(self) -> str:
        return f"<Topic {self.name}>"


def _id_for(message_id: str, task: str) -> str:
    joined = f"{message_id}:{task}"
    return joined if len(joined) <= LONGEST_NAME else digest(joined)
