"""Stores the jobs of some calls, all or none: at once, in a user's transaction, or after one commits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

from treadle.context import AppContext
from treadle.enqueue.middleware import through_middleware
from treadle.enqueue.prepared import DependencyOrder, PreparedCall
from treadle.enqueue.target import EnqueueTarget
from treadle.enqueue.transactions.on_commit import after_commit, check_dependencies
from treadle.enqueue.transactions.pending import PendingWrite, commits_awaited_by
from treadle.enqueue.transactions.reading import aread, read, reader_in
from treadle.enqueue.transactions.within import Work, arun_in_transaction, run_in_transaction
from treadle.jobs.attempt import CURRENT
from treadle.jobs.info import JobInfo, as_stored
from treadle.jobs.job import Job
from treadle.jobs.observers import OBSERVERS
from treadle.jobs.spec import read_spec, with_workflow
from treadle.model.call_threads import in_thread
from treadle.model.errors import InvalidArguments, InvalidOption
from treadle.model.names import new_ids
from treadle.stores.types import Enqueued, JobTemplate, NewJob, to_new_job
from treadle.tasks.manifest import TemplateMaker
from treadle.tasks.settings import Dependency


class EnqueueBatch:
    """One write of new jobs. Every enqueue, publish and gather goes through one."""

    # The defaults are on the class, and `zip` is not `strict`, since a single enqueue would pay for each.
    _on_commit: object = None
    _other_commits: tuple[object, ...] = ()
    _order: DependencyOrder | None = None
    _reads_meta = False  # whether some job's key comes from its meta
    _has_custom_id = False
    enqueue: Callable[[Sequence[NewJob]], list[Enqueued]] | None = None  # for `store`, in place of the store's own

    def __init__(self, context: AppContext, calls: Iterable[PreparedCall], tx: object = None) -> None:
        self._context = context
        self._calls = calls = list(calls)  # each gets a handle
        self._ordered_calls = calls  # one for each job
        self._tx = tx
        for call in calls:
            if not isinstance(call, PreparedCall) or call.dependencies or call.first_job.stored_by_dependant:
                self._order = DependencyOrder(checked_calls(calls))
                self._ordered_calls = self._order.calls
                break
        self._jobs = self._make_jobs()

    @property
    def has_transaction(self) -> bool:
        """Whether the jobs are to be stored in a user's transaction, or after one."""
        return self._tx is not None or self._on_commit is not None

    def outgoing(self) -> AbstractContextManager[list[NewJob]]:
        """Enters the app's enqueue middleware, and gives the jobs as it left them. The write belongs in the block."""
        middleware = self._context.enqueue_middleware
        if OBSERVERS:
            middleware = [*middleware, *(observer.sending for observer in OBSERVERS)]
        given = through_middleware(middleware, self._jobs) if middleware and self._jobs else nullcontext(self._jobs)
        return self._with_final_meta(given) if self._reads_meta else given

    def with_default_priority(self, jobs: list[NewJob], priority: int) -> list[NewJob]:
        """Gives a priority to those of the outgoing jobs whose task and call have none."""
        return [
            job
            if call.target.manifest.has_own_priority
            else job._replace(template=job.template._replace(priority=priority))
            for call, job in zip(self._ordered_calls, jobs, strict=True)
        ]

    def change_templates(self, change: Callable[[JobTemplate], JobTemplate]) -> None:
        """Changes each job, before middleware sees it."""
        self._jobs = [job._replace(template=change(job.template)) for job in self._jobs]

    def ids(self) -> list[str]:
        """The id of each call's job, unless another job absorbs it."""
        return [answer.id for answer in self._answers_by_call(_all_created(self._jobs))]

    def store(self) -> list[Job[Any]]:
        """Writes the jobs, and returns a handle for each call."""
        context = self._context
        if self._has_custom_id and context.aliases.repeatable_ids(self._jobs):
            self._jobs = read(context, self._tx, partial(context.aliases.name_repeats, self._jobs))
        if not (context.enqueue_middleware or OBSERVERS or self._reads_meta):
            return self._write(self._jobs)
        with self.outgoing() as jobs:
            return self._write(jobs)

    async def astore(self) -> list[Job[Any]]:
        """The async form of `store`."""
        context = self._context
        if context.transactions and not self.has_transaction:
            return await context.transactions.run_in_its_thread(self.store)
        if self._has_custom_id and context.aliases.repeatable_ids(self._jobs):
            self._jobs = await aread(context, self._tx, partial(context.aliases.name_repeats, self._jobs))
        with self.outgoing() as jobs:
            if self._on_commit is not None or not jobs:
                return self._store_after_commit(jobs)
            if self._order:
                check_dependencies(self._awaited_commits())
            if self._tx is None:
                return self._stored(jobs, await context.enqueues.submit(jobs))
            return self._stored(jobs, await arun_in_transaction(context, self._tx, _writer(context, jobs)))

    def _write(self, jobs: list[NewJob]) -> list[Job[Any]]:
        context = self._context
        if context.transactions and not self.has_transaction:
            must_wait = bool(self._order and self._awaited_commits())  # so that the jobs follow their dependencies
            self._tx, self._on_commit, self._other_commits = context.transactions.current(must_wait=must_wait)
        if self._on_commit is not None or not jobs:
            return self._store_after_commit(jobs)
        if self._order:
            check_dependencies(self._awaited_commits())
        if self._tx is None:
            store = context.store
            return self._stored(jobs, (self.enqueue or store.enqueue)(context.stored_rules.apply(store, jobs)))
        return self._stored(jobs, run_in_transaction(context, self._tx, _writer(context, jobs)))

    def _make_jobs(self) -> list[NewJob]:
        jobs: list[NewJob] = []
        reused_ids = self._order.reused_ids if self._order else None
        target = None
        for call, fresh_id in zip(self._ordered_calls, new_ids(len(self._ordered_calls))):  # noqa: B905
            if call.target is not target:
                make_template = self._admit(target := call.target)
            template = make_template(call.encoded_args)
            if call.dependencies:
                template = _waiting(template, call)
            id = call.target.custom_id or (reused_ids and reused_ids.get(len(jobs))) or fresh_id
            if id is not fresh_id:
                self._has_custom_id = True
            if call.first_job.id is None:
                call.first_job.id = id
            jobs.append(to_new_job((id, call.encoded_args, template, id is not fresh_id)))
        return _with_dependencies_flagged(jobs) if self._order else jobs

    def _admit(self, target: EnqueueTarget) -> TemplateMaker:
        """Checks that the target's jobs can share this write, and takes on its transaction."""
        if target.context is not self._context:
            raise InvalidArguments(f"A call of {target.manifest.task} belongs to another app.")
        if target.has_transaction:
            if self.has_transaction and (self._tx is not target.tx or self._on_commit is not target.on_commit):
                raise InvalidOption("Calls that are stored together must not differ in their tx or on_commit.")
            self._tx, self._on_commit = target.tx, target.on_commit
        make_template = target.template_maker(CURRENT.get())
        if target.reads_meta:
            self._reads_meta = True
        return make_template

    @contextmanager
    def _with_final_meta(self, given: AbstractContextManager[list[NewJob]]) -> Iterator[list[NewJob]]:
        """Checks the keys that come from meta, and makes them again where middleware has changed it."""
        with given as jobs:
            final = []
            for call, before, job in zip(self._ordered_calls, self._jobs, jobs, strict=True):
                if call.target.reads_meta:
                    call.target.manifest.check_meta(read_spec(job.template.spec).meta)
                    if job.template.spec != before.template.spec:
                        job = call.target.with_final_meta(job, CURRENT.get())
                final.append(job)
            yield final

    def _answers_by_call(self, answers: list[Enqueued]) -> list[Enqueued]:
        """Takes the store's answer for each job, and gives the one for each of the given calls."""
        if not self._order:
            return answers
        return [
            Enqueued(str(call.first_job.id), False) if position is None else answers[position]
            for call, position in zip(self._calls, self._order.positions, strict=True)
        ]

    def _awaited_commits(self) -> set[object]:
        """What must still commit before the jobs that these depend on are stored."""
        return commits_awaited_by(each for call in self._ordered_calls for each in call.dependencies)

    def _store_after_commit(self, jobs: list[NewJob]) -> list[Job[Any]]:
        """Returns handles at once, and corrects them after the write, since dedupe may absorb their jobs then."""
        context, handles = self._context, self._handles(_all_created(jobs))
        store = context.store  # the test kit's store may have been swapped out again by the commit

        def correct(sent: dict[int, NewJob], answers: list[Enqueued]) -> None:
            by_position = dict(zip(sent, answers, strict=True))
            all_answers = [
                by_position.get(position) or Enqueued(str(call.first_job.id), False)
                for position, call in enumerate(self._ordered_calls)
            ]
            all_jobs = [sent.get(position, job) for position, job in enumerate(jobs)]
            for handle, stored in zip(handles, self._stored(all_jobs, all_answers), strict=True):
                handle.id, handle.created = stored.id, stored.created

        def write() -> None:
            sent = self._still_to_store(jobs)
            correct(sent, store.enqueue(context.stored_rules.apply(store, list(sent.values()))) if sent else [])

        async def awrite() -> None:
            if store is not context.store:
                await in_thread(write)
                return
            sent = self._still_to_store(jobs)
            correct(sent, await context.enqueues.submit(list(sent.values())) if sent else [])

        if jobs:
            tasks = ", ".join(dict.fromkeys(job.template.task for job in jobs))
            pending = PendingWrite(context, tasks, handles, write, awrite)
            after_commit(self._on_commit, self._other_commits, pending, self._awaited_commits())
        return handles

    def _still_to_store(self, jobs: list[NewJob]) -> dict[int, NewJob]:
        """The jobs by position, as of the commit: an earlier write may have stored a dependency, under another id."""
        reused_ids = self._order.reused_ids if self._order else {}
        return {
            position: job._replace(template=job.template._replace(needs=_needs(call))) if call.dependencies else job
            for position, (call, job) in enumerate(zip(self._ordered_calls, jobs, strict=True))
            if not (position in reused_ids and call.first_job.is_stored)
        }

    def _stored(self, jobs: list[NewJob], answers: list[Enqueued]) -> list[Job[Any]]:
        context = self._context
        is_certain = self._tx is None
        handles: list[Job[Any]] = []
        for call, job, (id, created) in zip(self._ordered_calls, jobs, answers):  # noqa: B905
            if (first := call.first_job).id == job.id:
                first.id, first.is_stored = id, is_certain  # another job may have absorbed it
            handles.append(Job(context, id, call.target.definition, created))
        if "enqueued" in context.events.listeners:
            for job, answer in zip(jobs, answers, strict=True):
                if answer.created:
                    # The job is described as it was sent: a worker may have moved it on, or a transaction may hide it.
                    context.events.emit("enqueued", JobInfo(as_stored(job, context.local_now())))
        return self._handles(answers) if self._order else handles

    def _handles(self, answers: list[Enqueued]) -> list[Job[Any]]:
        context, own = self._context, zip(self._calls, self._answers_by_call(answers), strict=True)
        return [Job(context, id, call.target.definition, created) for call, (id, created) in own]


def checked_calls(calls: Iterable[PreparedCall]) -> list[PreparedCall]:
    """Lists the calls, and raises InvalidArguments for anything that is not one."""
    calls = list(calls)
    for call in calls:
        if not isinstance(call, PreparedCall):
            raise InvalidArguments(f"Expected a call made by task.prepare(), not {type(call).__name__}.")
    return calls


def _id_of(dependency: Dependency) -> str:
    return str(dependency.first_job.id) if isinstance(dependency, PreparedCall) else cast(Job[Any], dependency).id


def _needs(call: PreparedCall) -> tuple[str, ...]:
    return tuple(map(_id_of, call.dependencies))


def _waiting(template: JobTemplate, call: PreparedCall) -> JobTemplate:
    """The template for a call with dependencies, whose ids are known by now."""
    spec = with_workflow(template.spec, unresolved=True, linked=0, placeholder_tag=call.placeholder_tag)
    return template._replace(needs=_needs(call), spec=spec)


def _with_dependencies_flagged(jobs: list[NewJob]) -> list[NewJob]:
    """Sets `has_followup` on dependencies from the start, so that none needs a patch while it may be running."""
    needed = {id for job in jobs for id in job.template.needs}
    return [
        job._replace(template=job.template._replace(has_followup=True)) if job.id in needed else job for job in jobs
    ]


def _all_created(jobs: list[NewJob]) -> list[Enqueued]:
    return [Enqueued(job.id, True) for job in jobs]


def _writer(context: AppContext, jobs: list[NewJob]) -> Work[list[Enqueued]]:
    apply_rules = partial(context.stored_rules.apply, context.store, jobs)
    return lambda store, tx: store.enqueue_in(tx, apply_rules(partial(reader_in, context, tx)))
