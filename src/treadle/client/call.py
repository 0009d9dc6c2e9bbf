"""From a validated call to a stored job."""

import asyncio
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from treadle.client.definition import Definition
from treadle.client.hub import Hub
from treadle.client.job import Job
from treadle.client.running import CURRENT, RunningJob
from treadle.model.errors import InvalidArguments
from treadle.model.names import new_id
from treadle.model.options import Settings, layered
from treadle.model.recipe import QueueRules, Recipe
from treadle.model.records import Enqueued, NewJob, Plan
from treadle.model.spec import read_spec

R = TypeVar("R", covariant=True)

_NO_RULES = QueueRules()


class Route:
    """Where and how a task's jobs are stored, with the options of one `using`. Many calls share one."""

    def __init__(
        self, hub: Hub, recipe: Recipe, settings: Settings, definition: Definition | None, queue: QueueRules = _NO_RULES
    ) -> None:
        self.hub = hub
        self.definition = definition
        self.recipe = recipe.using(settings)
        self.custom_id: str | None = settings.get("id")
        self._queue = self.recipe.queue
        self._stored_rules = queue
        self._planned: tuple[QueueRules, str | None, Plan] | None = None

    def plan(self, parent: RunningJob | None) -> Plan:
        rules = self.hub.queues.get(self._queue, self._stored_rules)
        claimed = parent.id + parent._claim.token if parent else None
        planned = self._planned
        if planned is None or planned[0] is not rules or planned[1] != claimed:
            planned = self._planned = rules, claimed, self.recipe.using(self._inherited(parent)).plan(rules)
        return planned[2]

    def _inherited(self, parent: RunningJob | None) -> Settings:
        if parent is None:
            return {}
        spec = read_spec(parent._claim.spec)
        passed = {name: value for name in ("correlation_id", "trace_id") if (value := getattr(spec, name))}
        return layered({"parent": parent.id, **passed}, self.recipe.settings)


class Call(Generic[R]):
    """A validated job that is not stored yet. Each time that it is enqueued makes a job."""

    __slots__ = ("_args", "_route")

    def __init__(self, route: Route, args: str) -> None:
        self._route = route
        self._args = args

    def enqueue(self) -> Job[R]:
        return enqueue_calls(self._route.hub, (self,))[0]

    async def aenqueue(self) -> Job[R]:
        return (await aenqueue_calls(self._route.hub, (self,)))[0]

    def __repr__(self) -> str:
        return f"<Call of {self._route.recipe.task}>"


def enqueue_calls(hub: Hub, calls: Iterable[Call[Any]]) -> list[Job[Any]]:
    calls = list(calls)
    answers = hub.store.enqueue(_new_jobs(hub, calls)) if calls else []
    if "enqueued" in hub.events.heard:
        _announce(hub, answers)
    return _handles(hub, calls, answers)


async def aenqueue_calls(hub: Hub, calls: Iterable[Call[Any]]) -> list[Job[Any]]:
    calls = list(calls)
    answers = await hub.enqueues.submit(_new_jobs(hub, calls)) if calls else []
    if "enqueued" in hub.events.heard:
        await asyncio.to_thread(_announce, hub, answers, asyncio.get_running_loop())
    return _handles(hub, calls, answers)


def _new_jobs(hub: Hub, calls: list[Call[Any]]) -> list[NewJob]:
    parent = CURRENT.get()
    jobs = []
    route = None
    for call in calls:
        if type(call) is not Call:
            raise InvalidArguments(f"Expected a call made by task.prepare(), not {type(call).__name__}.")
        if call._route is not route:
            route = call._route
            if route.hub is not hub:
                raise InvalidArguments(f"{call!r} belongs to another app.")
            plan, custom_id = route.plan(parent), route.custom_id
        jobs.append(NewJob(custom_id or new_id(), call._args, plan, custom_id is not None))
    return jobs


def _announce(hub: Hub, answers: list[Enqueued], loop: asyncio.AbstractEventLoop | None = None) -> None:
    hub.announce("enqueued", [answer.id for answer in answers if answer.created], loop)


def _handles(hub: Hub, calls: list[Call[Any]], answers: list[Enqueued]) -> list[Job[Any]]:
    return [Job(hub, id, call._route.definition, created) for call, (id, created) in zip(calls, answers, strict=True)]
