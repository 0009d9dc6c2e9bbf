"""From validated calls to stored jobs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

from treadle.client.hub import Hub
from treadle.client.info import JobInfo, as_stored
from treadle.client.job import Job
from treadle.client.route import Route
from treadle.client.running import CURRENT
from treadle.client.steps import StepError
from treadle.client.transactions.on_commit import after_commit
from treadle.client.transactions.within import awithin, within
from treadle.model.errors import InvalidArguments, InvalidOption
from treadle.model.names import new_id, new_ids
from treadle.model.records import Enqueued, NewJob, Plan, to_new_job
from treadle.model.spec import amend_spec

if TYPE_CHECKING:
    from treadle.client.call import Call

_MANY = 8
_kind, _args = attrgetter("_route", "_sources", "_id"), attrgetter("_args")


class Shipment:
    """Calls that are stored together, all or none, each after the calls that it depends on."""

    def __init__(self, hub: Hub, calls: Iterable[Call[Any]], tx: object = None) -> None:
        self._hub = hub
        self._calls = list(calls)
        self._tx = tx
        self._on_commit: object = None
        self._parent = CURRENT.get()
        self._route: Route | None = None
        self._sent: list[Call[Any]] = []  # the call of each job
        self._included: set[str] | None = None  # their ids, once any call has a dependency
        self.jobs: list[NewJob] = []
        self._ids = self._add_alike() or list(map(self._add, self._calls))
        if self._included is not None:
            self._watch_parents()

    def send(self, wrapped: bool = False) -> list[Job[Any]]:
        if self._hub.around_send and self.jobs and not wrapped:
            with self._hub.around_send(self.jobs) as self.jobs:
                return self.send(wrapped=True)
        if self._hub.ambient and self._tx is None and self._on_commit is None:
            self._tx, self._on_commit = self._hub.ambient.find()
        if self._on_commit is not None or not self.jobs:
            return self._defer()
        if self._tx is None:
            return self._stored(self._hub.store.enqueue(self.jobs))
        return self._stored(within(self._hub.store, self._tx, lambda store, tx: store.enqueue_in(tx, self.jobs)))

    async def asend(self, wrapped: bool = False) -> list[Job[Any]]:
        if self._hub.ambient and self._tx is None and self._on_commit is None:
            return await self._hub.ambient.in_its_thread(self.send)
        if self._hub.around_send and self.jobs and not wrapped:
            with self._hub.around_send(self.jobs) as self.jobs:
                return await self.asend(wrapped=True)
        if self._on_commit is not None or not self.jobs:
            return self._defer()
        if self._tx is None:
            return self._stored(await self._hub.enqueues.submit(self.jobs))
        return self._stored(await awithin(self._hub.store, self._tx, lambda store, tx: store.enqueue_in(tx, self.jobs)))

    def _add_alike(self) -> list[str] | None:
        """Adds at once what `_add` would one by one, if the calls are all new, plain and of one route."""
        calls = self._calls
        if len(calls) < _MANY:
            return None
        try:
            [(route, sources, id)] = set(map(_kind, calls))
        except (AttributeError, TypeError, ValueError):  # they differ, or `_add` will say what is wrong
            return None
        if sources or id or route.after or route.custom_id:
            return None
        self._admit(route)
        ids, args, planner = new_ids(len(calls)), list(map(_args, calls)), self._planner
        plans = repeat(planner) if isinstance(planner, Plan) else map(planner, args)
        self.jobs, self._sent = list(map(to_new_job, zip(ids, args, plans, repeat(False)))), calls
        for call, id in zip(calls, ids, strict=True):
            call._id = call._id or id
        return ids

    def _add(self, call: Call[Any]) -> str:
        if not hasattr(type(call), "_sources"):
            raise InvalidArguments(f"Expected a call made by task.prepare(), not {type(call).__name__}.")
        if call._sources or call._route.after or call._unclaimed:
            return self._add_graph(call)
        id = call._route.custom_id or new_id()
        self._append(call, id)
        return id

    def _append(self, call: Call[Any], id: str, needs: tuple[str, ...] = (), *, again: bool = False) -> None:
        route = call._route
        if route is not self._route:
            self._admit(route)
        planner = self._planner
        plan = planner if isinstance(planner, Plan) else planner(call._args)
        if needs:
            plan = plan._replace(needs=needs, spec=amend_spec(plan.spec, awaits=True, tied=0, holes=call._holes))
        if call._id is None:
            call._id = id
        if self._included is not None:
            self._included.add(id)
        self._sent.append(call)
        self.jobs.append(to_new_job((id, call._args, plan, again or route.custom_id is not None)))

    def _add_graph(self, root: Call[Any]) -> str:
        """Depth first with a stack of its own, since a chain may be longer than Python's."""
        if self._included is None:
            self._included = {job.id for job in self.jobs}
        included = self._included

        def is_missing(source: Call[Any] | Job[Any]) -> bool:
            return not isinstance(source, Job) and not source._is_stored and source._id not in included

        reuse, root._unclaimed = root._unclaimed, False
        if reuse and not is_missing(root):
            return str(root._id)
        stack = [(root, iter(_parents(root)))]
        while stack:
            call, parents = stack[-1]
            if (parent := next(filter(is_missing, parents), None)) is not None:
                stack.append((missing := cast("Call[Any]", parent), iter(_parents(missing))))
                continue
            stack.pop()
            earlier = call._id if stack or reuse else None
            call._unclaimed = call._unclaimed or (bool(stack) and earlier is None)
            needs = tuple(each.id if isinstance(each, Job) else str(each._id) for each in _parents(call))
            self._append(call, id := call._route.custom_id or earlier or new_id(), needs, again=earlier is not None)
        return id

    def _watch_parents(self) -> None:
        """Set from the start, so that no job has to be patched while it may be running."""
        parents = {id for job in self.jobs for id in job.plan.needs}
        plans = {id(job.plan): job.plan._replace(watched=True) for job in self.jobs if job.id in parents}
        self.jobs = [job._replace(plan=plans[id(job.plan)]) if job.id in parents else job for job in self.jobs]

    def _admit(self, route: Route) -> None:
        if route.hub is not self._hub:
            raise InvalidArguments(f"A call of {route.recipe.task} belongs to another app.")
        self._route, self._planner = route, route.planner(self._parent)
        if route.tx is None and route.on_commit is None:
            return
        chosen = self._tx is not None or self._on_commit is not None
        if chosen and (self._tx is not route.tx or self._on_commit is not route.on_commit):
            raise InvalidOption("Calls that are stored together must not differ in their tx or on_commit.")
        self._tx, self._on_commit = route.tx, route.on_commit

    def _stored(self, answers: list[Enqueued]) -> list[Job[Any]]:
        hub, certain, heard = self._hub, self._tx is None, "enqueued" in self._hub.events.heard
        for call, job, (id, created) in zip(self._sent, self.jobs, answers, strict=True):
            if call._id == job.id:
                call._id, call._is_stored = id, certain
            if heard and created:
                # Described as it was sent. A worker may have moved it on, or a transaction may still hide it.
                hub.events.emit("enqueued", JobInfo(as_stored(job, hub.local_now())))
        return self._handles(answers)

    def _handles(self, answers: list[Enqueued]) -> list[Job[Any]]:
        if self._included is not None:
            by_id = dict(zip(reversed([job.id for job in self.jobs]), reversed(answers), strict=True))
            answers = [by_id.get(id) or Enqueued(id, False) for id in self._ids]
        hub = self._hub
        return [Job(hub, id, call._route.definition, new) for call, (id, new) in zip(self._calls, answers, strict=True)]

    def _defer(self) -> list[Job[Any]]:
        handles = self._handles([Enqueued(job.id, True) for job in self.jobs])

        def correct(answers: list[Enqueued]) -> None:
            for handle, stored in zip(handles, self._stored(answers), strict=True):
                handle.id, handle.created = stored.id, stored.created

        async def asend() -> None:
            correct(await self._hub.enqueues.submit(self.jobs))

        if self.jobs:
            after_commit(self._on_commit, lambda: correct(self._hub.store.enqueue(self.jobs)), asend)
        return handles


def send_plain(call: Call[Any]) -> Job[Any] | None:
    """The common enqueue, in far fewer steps. None if the call or its app needs a `Shipment`."""
    route, hub = call._route, call._route.hub
    if route.is_for_one_job or call._sources or call._id or hub.around_send or hub.ambient:
        return None
    if "enqueued" in hub.events.heard:
        return None
    planner = route.planner(CURRENT.get())
    plan = planner if isinstance(planner, Plan) else planner(call._args)
    call._id = id = new_id()
    [(id, created)] = hub.store.enqueue([to_new_job((id, call._args, plan, False))])
    call._id, call._is_stored = id, True
    return Job(hub, id, route.definition, created)


def _parents(call: Call[Any]) -> tuple[Call[Any] | Job[Any], ...]:
    """Its placeholders' first, since the holes in its arguments number them."""
    return (*call._sources, *call._route.after)


def gathered(hub: Hub, calls: list[Call[Any]], own_lines: Collection[str]) -> tuple[list[str], list[NewJob]]:
    """The id of each call's job, and the jobs that are still to be stored. No full queue refuses them."""
    shipment = Shipment(hub, calls)
    if shipment._tx is not None or shipment._on_commit is not None:
        raise StepError("A gathered call cannot have tx or on_commit.")
    if hub.around_send and shipment.jobs:
        with hub.around_send(shipment.jobs) as shipment.jobs:
            pass  # they are stored later, in the write that suspends their parent
    plans = {id(job.plan): job.plan._replace(watched=True, max_size=None) for job in shipment.jobs}
    if any(line.gate in own_lines for plan in plans.values() for line in plan.lines):
        raise StepError("A gathered call has this job's own Ordered key, so each would wait for the other for ever.")
    jobs = [job._replace(plan=plans[id(job.plan)]) for job in shipment.jobs]
    # Which job absorbs one is known only once it is stored. So these go first, and dedupe makes a repeat harmless.
    deduped = [job for job in jobs if job.plan.dedupe]
    stored_as = {
        job.id: each.id for job, each in zip(deduped, hub.store.enqueue(deduped) if deduped else (), strict=True)
    }
    rest = [job for job in jobs if not job.plan.dedupe]
    for at, job in enumerate(rest):
        if stored_as and job.plan.needs:
            rest[at] = job._replace(plan=job.plan._replace(needs=tuple(stored_as.get(id, id) for id in job.plan.needs)))
    return [stored_as.get(id, id) for id in shipment._ids], rest
