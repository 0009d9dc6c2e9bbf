"""From validated calls to stored jobs."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from treadle.client.hub import Hub
from treadle.client.info import JobInfo, as_stored
from treadle.client.job import Job
from treadle.client.route import Route
from treadle.client.running import CURRENT
from treadle.client.transactions.on_commit import after_commit
from treadle.client.transactions.within import awithin, within
from treadle.model.errors import InvalidArguments, InvalidOption
from treadle.model.names import new_id
from treadle.model.recipe import Recipe
from treadle.model.records import Enqueued, NewJob, Plan

R = TypeVar("R", covariant=True)


class Call(Generic[R]):
    """A validated job that is not stored yet. Each time that it is enqueued makes a job."""

    __slots__ = ("_args", "_route")

    def __init__(self, route: Route, args: str) -> None:
        self._route = route
        self._args = args

    def enqueue(self) -> Job[R]:
        return Shipment(self._route.hub, (self,)).send()[0]

    async def aenqueue(self) -> Job[R]:
        return (await Shipment(self._route.hub, (self,)).asend())[0]

    def _template(self, what: str) -> tuple[Recipe, str]:
        """For making any number of its jobs later, in any process."""
        route = self._route
        if route.custom_id or route.tx is not None or route.on_commit is not None or "at" in route.recipe.settings:
            raise InvalidOption(f"{what} makes its jobs later, so it cannot have an id, at, tx or on_commit.")
        return route.recipe, self._args

    def __repr__(self) -> str:
        return f"<Call of {self._route.recipe.task}>"


class Shipment:
    """Calls that are stored together, all or none."""

    def __init__(self, hub: Hub, calls: Iterable[Call[Any]], tx: object = None) -> None:
        self._hub = hub
        self._calls = list(calls)
        self._tx = tx
        self._on_commit: object = None
        self.jobs: list[NewJob] = []
        parent = CURRENT.get()
        route = None
        for call in self._calls:
            if type(call) is not Call:
                raise InvalidArguments(f"Expected a call made by task.prepare(), not {type(call).__name__}.")
            if call._route is not route:
                route = call._route
                self._admit(route)
                planner, custom_id = route.planner(parent), route.custom_id
            plan = planner if isinstance(planner, Plan) else planner(call._args)
            self.jobs.append(NewJob(custom_id or new_id(), call._args, plan, custom_id is not None))

    def send(self) -> list[Job[Any]]:
        if self._on_commit is not None or not self.jobs:
            return self._defer()
        if self._tx is None:
            return self.stored(self._hub.store.enqueue(self.jobs))
        return self.stored(within(self._hub.store, self._tx, lambda store, tx: store.enqueue_in(tx, self.jobs)))

    async def asend(self) -> list[Job[Any]]:
        if self._on_commit is not None or not self.jobs:
            return self._defer()
        if self._tx is None:
            return self.stored(await self._hub.enqueues.submit(self.jobs))
        return self.stored(await awithin(self._hub.store, self._tx, lambda store, tx: store.enqueue_in(tx, self.jobs)))

    def stored(self, answers: list[Enqueued]) -> list[Job[Any]]:
        hub = self._hub
        if "enqueued" in hub.events.heard:
            # Described as it was sent. A worker may have moved it on, or a transaction may still hide it.
            for job, answer in zip(self.jobs, answers, strict=True):
                if answer.created:
                    hub.events.emit("enqueued", JobInfo(as_stored(job, hub.local_now())))
        return self._handles(answers)

    def _handles(self, answers: list[Enqueued]) -> list[Job[Any]]:
        hub = self._hub
        return [
            Job(hub, id, call._route.definition, created)
            for call, (id, created) in zip(self._calls, answers, strict=True)
        ]

    def _admit(self, route: Route) -> None:
        if route.hub is not self._hub:
            raise InvalidArguments(f"A call of {route.recipe.task} belongs to another app.")
        if route.tx is None and route.on_commit is None:
            return
        chosen = self._tx is not None or self._on_commit is not None
        if chosen and (self._tx is not route.tx or self._on_commit is not route.on_commit):
            raise InvalidOption("Calls that are stored together must not differ in their tx or on_commit.")
        self._tx, self._on_commit = route.tx, route.on_commit

    def _defer(self) -> list[Job[Any]]:
        handles = self._handles([Enqueued(job.id, True) for job in self.jobs])

        def correct(answers: list[Enqueued]) -> None:
            for handle, stored in zip(handles, self.stored(answers), strict=True):
                handle.id, handle.created = stored.id, stored.created

        async def asend() -> None:
            correct(await self._hub.enqueues.submit(self.jobs))

        if self.jobs:
            after_commit(self._on_commit, lambda: correct(self._hub.store.enqueue(self.jobs)), asend)
        return handles
