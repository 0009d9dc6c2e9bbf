"""Stores a gather's children, a chunk at a time, so that no write holds up the store.

All the chunks are kept in records before the first child exists. After a crash the rest come from those records, and
not from the handler's calls, whose order or arguments may differ by then. A chunk's jobs, their links and the plan's
count land in one write, so a child is stored once even if it has finished and been pruned by the next attempt.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.call import Call
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.updates import reread, update_with_retry
from treadle.stores.types import (
    MAX_WRITE_CHARS,
    SECOND,
    Change,
    Enqueued,
    Fields,
    Micros,
    NewJob,
    Patch,
    Put,
    Retention,
    StoredJob,
)
from treadle.workflows import dependant, links
from treadle.workflows.gather_plan import Chunk, GatherPlan, GatherRecords, records_key
from treadle.workflows.steps import StepError, StepLog

_CHUNK_CHARS = MAX_WRITE_CHARS // 4
# Added to the retention of a job until the later chunks that need it are stored. It ends, since they may never be.
_EXTRA_KEEP: Micros = 30 * 86_400 * SECOND


class Children:
    """The children of one gather, and the writes that store and link them."""

    def __init__(self, log: StepLog, name: str, plan: GatherPlan) -> None:
        self._log = log
        self._name = name
        self._plan = plan
        self._context = log.attempt.context
        self._own_id = log.attempt.claim.id
        self._records = GatherRecords(log, plan)
        self.are_plain = False  # `start` stored every child, with a random id, no dependency and no job to absorb it

    def start(self, calls: list[Call[Any]]) -> list[str]:
        """Records the calls and their jobs, and then stores the jobs. Returns the id of each call's child."""
        context, plan = self._context, self._plan
        batch = EnqueueBatch(context, calls)
        if batch.has_transaction:
            raise StepError("A gathered call cannot have tx or on_commit.")
        with batch.outgoing() as jobs:
            jobs = list(context.stored_rules.apply(context.store, jobs))
            own = self._log.writer.read_job()
            _refuse_own_gates(own, jobs)
            jobs = batch.with_default_priority(jobs, own.priority)
            jobs, merged = _merge_repeats(jobs)
            ids, tasks = [merged.get(id, id) for id in batch.ids()], [call.target.manifest.task for call in calls]
            if self._own_id in ids:
                raise StepError("A job cannot gather itself.")
            # A dependant may have stored a call already.
            self.are_plain = {job.id for job in jobs if not job.template.needs}.issuperset(ids)
            first, *later = _split(jobs, set(ids))
            plan.key = records_key(self._name)
            plan.aliases = {task: context.aliases.all_names([task]) for task in set(tasks)}
            named = [[id, task] for id, task in zip(ids, tasks, strict=True)]
            is_small = len(named) <= links.PAYLOAD_PAGE and not later  # as any gather that may wait in place
            plan.calls, pages = (named, []) if is_small else ([], self._records.put_calls(named))
            plan.pages, plan.chunks = len(pages), 1 + len(later)
            for page in pages[1:]:
                self.write([page])
            for index, chunk in enumerate(later, 1):
                self.write([self._records.put_chunk(index, chunk)])
            absorbed = self._store_chunk(first, {}, pages[:1])
            for chunk in later:
                absorbed |= self._store_chunk(chunk, absorbed, [])
        return [absorbed.get(id, id) for id in ids]

    def resume(self) -> None:
        """Stores the chunks that an earlier attempt did not get to."""
        plan, absorbed = self._plan, self._records.absorbed()
        while plan.stored < plan.chunks:
            chunk = self._records.chunk(plan.stored)
            if plan.is_unconfirmed:
                absorbed |= self._confirm(chunk, self._recover_absorbed(chunk, absorbed), absorbed, chunk.gathered)
            else:
                absorbed |= self._store_chunk(chunk, absorbed, [])

    def link(self, ids: list[str]) -> None:
        """Makes the job wait for these children again."""
        for page in links.pages(ids):
            self.write([*self._link_puts(page), *(Put(*links.input_key(self._own_id, id), None) for id in page)])

    def link_unlinked(self, ids: list[str]) -> None:
        """Links those of the children that have neither a link nor an input.

        Race: a follow-up has just met a link, and its child may now be pruned. So the inputs are read second.
        """
        for page in links.pages(ids):
            linked = {link.dependency for link in self.unmet(page)}
            others = [id for id in page if id not in linked]
            inputs = links.read_inputs(self._context.store, self._own_id, others)
            self.link([id for id, input in zip(others, inputs, strict=True) if not input])

    def take_inputs(self, ids: list[str]) -> None:
        """Meets the links of those children that have finished, and has the others report their ends."""
        for page in links.pages(ids):
            while job := reread(self._context, self._own_id):
                list(dependant.check_links(self._context, job, [self.unmet(page)]))
                if (fresh := reread(self._context, self._own_id)) and fresh.version == job.version:
                    break  # otherwise the check may have stopped early

    def unmet(self, ids: list[str]) -> list[links.Link]:
        """Reads which of one page of children the job still waits for."""
        return links.still_unmet(self._context.store, [links.Link(id, self._own_id, "gather") for id in ids])

    def write(self, puts: list[Put], jobs: Sequence[NewJob] = ()) -> list[Enqueued]:
        """Applies one write of the gather, unless the job has been asked to stop."""

        def fields(job: StoredJob) -> Fields:
            if job.request:
                raise self._log.attempt.lease_lost()
            if job.has_followup and read_spec(job.spec).workflow.gather_deadline == self._plan.deadline:
                return {}
            # The follow-up of a cancelled job cancels its children.
            return {"has_followup": True, "spec": with_workflow(job.spec, gather_deadline=self._plan.deadline)}

        made = self._log.writer.write(Change(puts=puts, jobs=list(jobs)), fields)
        self._context.announce("enqueued", [each.id for each in made if each.created])
        return made

    def put_plan(self) -> Put:
        """The write that stores the plan as it now is, in an unfinished step."""
        return self._log.record("gather", self._name, self._plan.text, state="waiting")

    def _store_chunk(self, chunk: Chunk, absorbed: dict[str, str], puts: list[Put]) -> dict[str, str]:
        """Stores the plan's next chunk along with `puts`. Returns what absorbed each of its jobs that was absorbed."""
        plan, aliases = self._plan, self._context.aliases
        jobs = [_with_needs_replaced(job, absorbed) for job in chunk.jobs]
        if aliases.repeatable_ids(jobs):
            jobs = aliases.name_repeats(jobs, self._context.store)
        puts = [*puts, *self._link_puts(chunk.gathered)]
        if not chunk.last_needed and not any(job.custom_id or job.template.dedupe for job in jobs):
            self.write([*puts, *self._advance({})], jobs)
            return {}
        plan.is_unconfirmed, self.are_plain = True, False
        made = self.write([*puts, self._records.put_chunk(plan.stored, chunk), self.put_plan()], jobs)
        existing = {job.id: answer.id for job, answer in zip(jobs, made, strict=True) if not answer.created}
        newly_absorbed = {id: other for id, other in existing.items() if id != other}
        return self._confirm(chunk, newly_absorbed, absorbed, [id for id in chunk.gathered if id in existing])

    def _confirm(
        self, chunk: Chunk, absorbed: dict[str, str], earlier: dict[str, str], existing: list[str]
    ) -> dict[str, str]:
        """Does what had to wait for the store's answer. `existing` has the children that may be older jobs."""
        moved = [id for id in chunk.gathered if id in absorbed]
        others = list(dict.fromkeys(absorbed[id] for id in moved))
        if self._own_id in others:
            raise StepError("A job cannot gather itself.")
        self._restore_retention([id for id in chunk.last_needed if id not in earlier])
        unlinks = [put for id in moved if id not in others for put in links.Link(id, self._own_id, "gather").delete()]
        if others:
            self.write(self._link_puts(others))
        # An older job has no `has_followup`, so it could be pruned with its result before the last chunk.
        self.take_inputs(list(dict.fromkeys(absorbed.get(id, id) for id in existing)))
        self.write([*unlinks, *self._advance(absorbed)])
        return absorbed

    def _recover_absorbed(self, chunk: Chunk, earlier: dict[str, str]) -> dict[str, str]:
        """Offers each absorbed job of a chunk to the store again, since a crash lost the store's answer."""
        awaited = {*chunk.gathered, *chunk.needed_later}  # if one of these is gone and left no input, it was absorbed
        unsure = [job for job in chunk.jobs if job.id in awaited and (job.template.dedupe or job.custom_id)]
        ids, store = [job.id for job in unsure], self._context.store
        found = store.get(ids, payloads=False)
        inputs = list(links.read_inputs(store, self._own_id, ids))  # read second, since pruning follows the input
        jobs = [job for job, input in zip(unsure, inputs, strict=True) if job.id not in found and not input]
        made = self.write([], [_with_needs_replaced(job, earlier) for job in jobs])
        return {job.id: answer.id for job, answer in zip(jobs, made, strict=True) if answer.id != job.id}

    def _restore_retention(self, ids: list[str]) -> None:
        """Gives jobs their own retention, counted from now, so that the new dependants can still read their results."""
        store = self._context.store

        def restore(job: StoredJob) -> Patch | None:
            if (spec := read_spec(job.spec)).parent != self._own_id:
                return None
            ago = store.now() - job.finished_at if job.finished_at else 0
            return Patch(job.id, job.version, {"keep": _longer(spec.retention, ago and ago + SECOND)})

        for page in links.pages(ids):
            update_with_retry(self._context, list(store.get(page, payloads=False).values()), restore)

    def _advance(self, absorbed: dict[str, str]) -> list[Put]:
        """Counts the next chunk as done with, and returns the writes that say so."""
        has_record = self._plan.pages or self._plan.is_unconfirmed
        done = [self._records.put_absorbed(self._plan.stored, absorbed)] if has_record else []
        self._plan.stored += 1
        self._plan.is_unconfirmed = False
        return [*done, self.put_plan()]

    def _link_puts(self, ids: list[str]) -> list[Put]:
        return [put for id in ids for put in links.Link(id, self._own_id, "gather").create()]


def _refuse_own_gates(job: StoredJob, children: Sequence[NewJob]) -> None:
    own = {each.gate for each in job.ordered_gates}
    if any(each.gate in own for child in children for each in child.template.ordered_gates):
        raise StepError("A gathered call has this job's own Ordered key, so each would wait for the other for ever.")


def _merge_repeats(jobs: list[NewJob]) -> tuple[list[NewJob], dict[str, str]]:
    """Leaves one job for each id and dedupe key. Returns those, and the id that stands for each merged one.

    The store would not absorb a repeat in a later chunk if the first job had finished by then.
    """
    kept: dict[tuple[str, str], NewJob] = {}  # by id and task, so that the store still refuses another task's id
    holders: dict[str, tuple[str, str]] = {}  # by dedupe key
    merged: dict[str, str] = {}
    for job in jobs:
        key, dedupe = (job.id, job.template.task), job.template.dedupe
        if key in kept or job.id in merged:
            continue
        if dedupe and (holder := holders.setdefault(dedupe.key, key)) != key:
            first = kept[holder]
            merged[job.id] = first.id
            if dedupe.replace:
                kept[holder] = job._replace(id=first.id, custom_id=first.custom_id)
        else:
            kept[key] = job
    return [_with_needs_replaced(job, merged) for job in kept.values()], merged


def _split(jobs: list[NewJob], gathered: set[str]) -> list[Chunk]:
    """Divides the jobs into chunks, and makes each job outlast the later chunks that depend on it."""
    groups = list(_bounded_groups(jobs))
    home = {job.id: at for at, group in enumerate(groups) for job in group}
    last_needed_in = {
        id: at for at, group in enumerate(groups) for job in group for id in job.template.needs if home.get(id, at) < at
    }
    chunks = [
        Chunk(
            [_as_child(job, is_needed_later=job.id in last_needed_in) for job in group],
            list(dict.fromkeys(job.id for job in group if job.id in gathered)),
            [job.id for job in group if job.id in last_needed_in],
            [],
        )
        for group in groups
    ]
    for id, at in last_needed_in.items():
        chunks[at].last_needed.append(id)
    return chunks


def _bounded_groups(jobs: list[NewJob]) -> Iterator[list[NewJob]]:
    group: list[NewJob] = []
    chars = needs = 0
    for job in jobs:
        if len(group) >= links.PAGE or needs >= 10 * links.PAGE or chars >= _CHUNK_CHARS:
            yield group
            group, chars, needs = [], 0, 0
        group.append(job)
        chars += len(job.args) + len(job.template.spec)
        needs += len(job.template.needs)
    yield group


def _as_child(job: NewJob, *, is_needed_later: bool) -> NewJob:
    """No full queue refuses a child, and each must report its end."""
    keep = _longer(job.template.keep, _EXTRA_KEEP) if is_needed_later else job.template.keep
    return job._replace(template=job.template._replace(has_followup=True, max_size=None, keep=keep))


def _longer(keep: Retention, extra: Micros) -> Retention:
    return Retention(*(None if each is None else each + extra for each in keep))


def _with_needs_replaced(job: NewJob, others: dict[str, str]) -> NewJob:
    if not (needs := job.template.needs):
        return job
    return job._replace(template=job.template._replace(needs=tuple(others.get(id, id) for id in needs)))
