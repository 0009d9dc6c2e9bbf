"""`gather`: a step that enqueues children, waits for them all, and on its replay returns their results.

Each child is a dependency of the gathering job, with a link of the kind "gather", so the resolver delivers its end as
an input whether it completed or not. With a timeout, the resolver leaves the job "scheduled" for the deadline, so the
store itself wakes it. Each input says when its child finished, so the answer does not depend on when a worker looks.
"""

import asyncio
import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

from treadle.context import AppContext
from treadle.enqueue.batch import checked_calls
from treadle.enqueue.call import Call
from treadle.jobs import controls
from treadle.jobs.info import JobFailed, JobInfo
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.unstored import UnstoredResult, why_unstored
from treadle.model.call_threads import in_thread
from treadle.model.errors import JobCancelled
from treadle.stores.types import Change, Micros, StoredJob
from treadle.workflows import links, undo_calls
from treadle.workflows.actions import apply_control
from treadle.workflows.gather_children import Children
from treadle.workflows.gather_in_place import InPlaceWait
from treadle.workflows.gather_plan import ChildFailure, GatherPlan, GatherRecords, records_key
from treadle.workflows.resolver import cancel_child
from treadle.workflows.step_records import StepState
from treadle.workflows.steps import StepError, StepLog, StepTimeout


class Gather:
    """One call of `gather`. It gives the children's results in order, or suspends the attempt until they can be had."""

    def __init__(
        self, log: StepLog, name: str, calls: Iterable[Call[Any]], *, return_exceptions: bool, timeout: Micros | None
    ) -> None:
        self._log = log
        self._name = name
        self._calls = calls
        self._return_exceptions = return_exceptions
        self._timeout = timeout
        self._in_place = InPlaceWait(log, name)

    def run(self) -> list[Any]:
        """The blocking form."""
        if (results := self._begin()) is None:
            results = _decoded(self._log.attempt.context, self._in_place.wait())
        self._log.has_gathered = True
        return results

    async def arun(self) -> list[Any]:
        """The async form, which takes no thread while it waits."""
        try:
            results = await in_thread(self._begin)
        except asyncio.CancelledError:
            self._in_place.give_up()
            raise
        if results is None:
            results = _decoded(self._log.attempt.context, await self._in_place.await_())
        self._log.has_gathered = True
        return results

    def _begin(self) -> list[Any] | None:
        """Returns the results, or None if it has stored the children and may wait for them in place."""
        log, name = self._log, self._name
        stored = log.recall("gather", name)
        checked_calls(calls := list(self._calls))
        if stored is not None:
            replay = _Replay(log, name, GatherPlan.read(stored), self._timeout)
            return replay.run(calls, return_exceptions=self._return_exceptions)
        if not calls:
            log.writer.put([log.record("gather", name, GatherPlan().text)])
            return []
        plan = GatherPlan(deadline=_deadline(log, self._timeout))
        children = Children(log, name, plan)
        ids, tasks = children.start(calls), [call.target.manifest.task for call in calls]
        if not self._in_place.begin(plan, ids, tasks, are_plain=children.are_plain):
            log.suspend("waiting")
        return None


def timeout_error(name: str, late: int, total: int) -> StepTimeout:
    """The error for a gather of which `late` children did not finish in time."""
    return StepTimeout(f"The gather {name!r} timed out, with {late:,} of its {total:,} calls unfinished.")


def _deadline(log: StepLog, timeout: Micros | None) -> Micros | None:
    return None if timeout is None else log.attempt.context.store.now() + timeout


def _result(context: AppContext, id: str, task: str, text: str) -> Any:
    """What a completed child returned."""
    if reason := why_unstored(text, f"Job {id}"):
        return UnstoredResult(reason)
    found = context.find_definition(task)
    return found.signature.result.decode(text) if found else json.loads(text)


def _decoded(context: AppContext, results: list[list[str]]) -> list[Any]:
    return [_result(context, *each) for each in results]


class _Replay:
    """One visit to a gather that an earlier attempt began."""

    def __init__(self, log: StepLog, name: str, plan: GatherPlan, timeout: Micros | None) -> None:
        self._log = log
        self._name = name
        self._plan = plan
        self._timeout = timeout
        self._context = log.attempt.context
        self._own_id = log.attempt.claim.id
        self._children = Children(log, name, plan)
        self._had_ended = log.state_of(name) in ("completed", "failed")

    def run(self, calls: list[Call[Any]], *, return_exceptions: bool) -> list[Any]:
        """Goes on from where the gather was left."""
        records, tasks = GatherRecords(self._log, self._plan), [call.target.manifest.task for call in calls]
        if kept := self._plan.results:
            self._check_same_tasks([task for _, task, _ in kept], tasks)
            return [_result(self._context, id, task, text) for (id, _, text), task in zip(kept, tasks, strict=True)]
        stored = records.calls()
        self._check_same_tasks([task for _, task in stored], tasks)
        if self._plan.stored < self._plan.chunks:
            self._children.resume()
        absorbed = records.absorbed()
        ids = [absorbed.get(id, id) for id, _ in stored]
        distinct = list(dict.fromkeys(ids))
        inputs, unsuccessful = self._stored_inputs(distinct) if self._plan.failures else self._await_inputs(distinct)
        late = sum(id not in inputs for id in ids)
        if late and not return_exceptions:
            self._end("failed")
            raise timeout_error(self._name, late, len(ids))
        failures = [
            ChildFailure(id, each, unsuccessful.get(id)) for id, each in inputs.items() if each.state != "completed"
        ]
        results: list[Any] = []
        for id, task in zip(ids, tasks, strict=True):
            if not (input := inputs.get(id)):
                results.append(timeout_error(self._name, late, len(ids)))
            elif input.state == "completed":
                results.append(_result(self._context, id, task, input.result))
            else:
                error: Exception = JobCancelled(f"Job {id} of {task} was cancelled or removed.")
                if input.state == "failed" and id in unsuccessful:
                    error = JobFailed(JobInfo(unsuccessful[id], store=self._context.store))
                if not return_exceptions:
                    self._end("failed", failures)
                    if self._plan.failures:  # retrying the child would revive the job only to fail it again
                        self._advise(error)
                        self._log.attempt.gather_error = error
                        raise error
                    self._log.before_next_step.append(partial(self._advise, error))
                    _raise_for_child(self._log, error, id)
                results.append(error)
        if not (late or failures):
            self._plan.keep_results([[id, task, inputs[id].result] for id, (_, task) in zip(ids, stored, strict=True)])
        self._end("completed", failures)
        return results

    def _check_same_tasks(self, before: list[str], now: list[str]) -> None:
        began, remedy = f"The gather {self._name!r} was stored with", "Give the changed gather a new name."
        if len(before) != len(now):
            raise StepError(f"{began} {len(before):,} calls, and now has {len(now):,}. {remedy}")
        for old, new in dict.fromkeys(zip(before, now, strict=True)):
            if new not in map(self._context.aliases.current, self._plan.aliases.get(old, [old])):
                raise StepError(f"{began} a call of {old!r} where it now has one of {new!r}. {remedy}")

    def _stored_inputs(self, ids: list[str]) -> tuple[dict[str, links.Input], dict[str, StoredJob]]:
        """What `_await_inputs` gave the attempt that stored the failures."""
        failures = GatherRecords(self._log, self._plan).failures()
        inputs = self._read_inputs(ids) | {each.id: each.input for each in failures}
        return self._in_time(inputs) if self._plan.timed_out else inputs, {f.id: f.job for f in failures if f.job}

    def _store_failures(self, state: StepState, failures: Sequence[ChildFailure]) -> None:
        """Makes the answer final, since the handler has gone on from it."""
        plan = self._plan
        plan.key, plan.failures = records_key(self._name), len(failures)  # a step of format 1 has no key
        records = GatherRecords(self._log, plan)
        for page in links.pages(list(enumerate(failures))):
            groups = (
                [
                    records.put_failure(index, each),
                    links.Link(each.id, self._own_id, "gather").delete_dependant_record(),
                ]
                for index, each in page
            )
            for puts in links.split_by_size(groups):
                self._log.writer.put(puts)
        self._log.writer.write(
            Change(puts=[self._log.record("gather", self._name, plan.text, state=state)]),
            lambda job: {"spec": with_workflow(job.spec, ended_by=None)},
        )

    def _advise(self, error: Exception) -> None:
        error.add_note(
            f"Another step began after the gather {self._name!r} raised this, so retrying the child changes nothing. "
            f"To gather again, retry the job with from_step={self._name!r}, or without that if it was undone."
        )

    def _await_inputs(self, ids: list[str]) -> tuple[dict[str, links.Input], dict[str, StoredJob]]:
        """What each child that finished in time delivered, and those of them that did not complete.

        It suspends the attempt while there is time and a child is unfinished, as one that was retried is again.
        """
        plan = self._plan
        if not plan.timed_out:
            inputs = self._read_inputs(ids)
            unsuccessful = self._read_unsuccessful(inputs)
            for id in self._wait_again(inputs, unsuccessful):
                del inputs[id]
            if self._had_ended and len(inputs) == len(ids):
                return inputs, unsuccessful
            if plan.deadline is None or self._context.store.now() < plan.deadline:
                if len(inputs) == len(ids) and not self._has_unmet(ids):
                    return inputs, unsuccessful
                self._children.link_unlinked([id for id in ids if id not in inputs])
                self._children.write([self._children.put_plan()])
                self._log.suspend("waiting")
            self._children.take_inputs(ids)  # no follow-up may have run since they finished
            inputs = self._read_inputs(ids)
            if len(self._in_time(inputs)) == len(ids) and not self._has_unmet(ids):
                return inputs, self._read_unsuccessful(inputs)
            plan.timed_out, self._had_ended = True, False
            self._children.write([self._children.put_plan()])
        if not self._had_ended:
            self._cancel_unfinished(ids)
        inputs = self._in_time(self._read_inputs(ids))
        return inputs, self._read_unsuccessful(inputs)

    def _wait_again(self, inputs: dict[str, links.Input], unsuccessful: dict[str, StoredJob]) -> list[str]:
        """Links anew the children that were retried, and retries those that were cancelled along with this job."""
        context = self._context
        revived = {id: job for id, job in unsuccessful.items() if read_spec(job.spec).workflow.ended_by == self._own_id}
        again = [id for id, job in unsuccessful.items() if id in revived or job.state != inputs[id].state]
        if again and (revived or self._had_ended):  # a person has asked for another try, which gets its own time
            self._plan.deadline, self._had_ended = _deadline(self._log, self._timeout), False
            self._children.write([self._children.put_plan()])
        for page in links.pages(list(revived.values())):
            apply_control(context, page, lambda child: controls.retry(child, context.store.now()))
        self._children.link(again)
        return again

    def _cancel_unfinished(self, ids: list[str]) -> None:
        """Cancels this job's own unfinished children, and deletes the unmet links, so that no input comes later."""
        for page in links.pages(ids):
            if unmet := self._children.unmet(page):
                found = self._context.store.get([link.dependency for link in unmet], payloads=False)
                apply_control(self._context, list(found.values()), partial(cancel_child, self._own_id))
                stopping = undo_calls.note_stopping(self._context.store, self._own_id, list(found))
                self._children.write([*stopping, *(put for link in unmet for put in link.delete())])

    def _end(self, state: StepState, failures: Sequence[ChildFailure] = ()) -> None:
        if failures and not self._plan.failures:
            self._log.before_next_step.append(partial(self._store_failures, state, failures))
        if not self._had_ended or self._log.state_of(self._name) != state:
            self._log.writer.write(
                Change(puts=[self._log.record("gather", self._name, self._plan.text, state=state)]),
                lambda job: {"spec": with_workflow(job.spec, gather_deadline=None)},
            )

    def _has_unmet(self, ids: list[str]) -> bool:
        """Whether a link is unmet. Its child may still have an input, from an earlier gather of the same job."""
        return any(self._children.unmet(page) for page in links.pages(ids))

    def _in_time(self, inputs: dict[str, links.Input]) -> dict[str, links.Input]:
        deadline = self._plan.deadline or 0
        return {id: each for id, each in inputs.items() if (each.finished_at or 0) < deadline}

    def _read_inputs(self, ids: list[str]) -> dict[str, links.Input]:
        found = zip(ids, links.read_inputs(self._context.store, self._own_id, ids), strict=True)
        return {id: input for id, input in found if input}

    def _read_unsuccessful(self, inputs: dict[str, links.Input]) -> dict[str, StoredJob]:
        return links.read_with_payloads(self._context.store, [id for id in inputs if inputs[id].state != "completed"])


def _raise_for_child(log: StepLog, error: Exception, child: str) -> NoReturn:
    """Notes which child the error is for, so that retrying that child revives this job."""
    # A job with a stop request is ended by the request, and no child's retry may revive it.
    log.writer.write(Change(), lambda job: {} if job.request else {"spec": with_workflow(job.spec, ended_by=child)})
    log.attempt.gather_error = error
    raise error
