"""A gather's brief wait in its handler, which spares a loop of quick gathers a replay for each.

The children are stored and linked as for any gather, so the wait can be given up at any point by suspending the
attempt. That is what happens unless every child completes in time, and the handler then has a slot.

The handler first waits for its own worker's notices. It reads the store, and lends its slot, only for the children
whose results those do not bring.
"""

import asyncio
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from treadle.jobs.attempt import Notice
from treadle.jobs.spec import with_workflow
from treadle.jobs.waiting import Wait
from treadle.model.call_threads import in_thread
from treadle.model.errors import TreadleError
from treadle.model.loop_event import LoopEvent
from treadle.stores.types import MAX_WRITE_CHARS, Change, StoredJob
from treadle.workflows import links
from treadle.workflows.failed_steps import current_task
from treadle.workflows.gather_plan import GatherPlan
from treadle.workflows.steps import StepLog

LONGEST_WAIT = 0.1  # seconds, for one gather
LONGEST_LOOP = 2.0  # seconds from an attempt's first such wait to its last, so that a loop holds up no shutdown
NOTICE_WAIT = 0.02  # seconds for which a handler keeps its slot, while its children run in others of the same worker
_MOST_DEFERRED_CHARS = 4096  # of results, so that the next step's write can still be shared


class InPlaceWait:
    """Waits for a new gather's children in the handler, and ends the gather if they all complete."""

    def __init__(self, log: StepLog, name: str) -> None:
        self._log = log
        self._name = name
        self._context = log.attempt.context
        self._plan = GatherPlan()
        self._calls: list[tuple[str, str]] = []  # each one's child and task
        self._ids: list[str] = []  # of the distinct children
        self._inputs: dict[str, links.Input] = {}  # from the children that are known to have completed
        self._noticed: Future[None] = Future()  # done when the notices are worth no more waiting
        self._noticed.set_running_or_notify_cancel()
        self._are_plain = False
        self._end = 0.0  # on time.monotonic()
        self._is_given_up = False

    def begin(self, plan: GatherPlan, ids: list[str], tasks: list[str], *, are_plain: bool) -> bool:
        """Takes the children once they are stored, and returns whether to wait for them in place."""
        if len(ids) > links.PAYLOAD_PAGE or not self._is_allowed():
            return False
        self._plan, self._calls, self._ids = plan, list(zip(ids, tasks, strict=True)), list(dict.fromkeys(ids))
        self._are_plain, self._end = are_plain, time.monotonic() + LONGEST_WAIT
        # A notice of an older job could be about a run that a person has retried since. And a noticed job's follow-up
        # is put off, which would hold up a child that depends on it.
        if are_plain:
            self._log.attempt.ask_for_notices(self._ids, self._take_notice)
        else:
            self._noticed.set_result(None)
        return not self._is_given_up

    def give_up(self) -> None:
        """Suspends the attempt if `begin` agrees to a wait, which a cancelled caller will not make."""
        self._is_given_up = True
        if self._ids:
            self._log.note_suspension("waiting")

    def wait(self) -> list[list[str]]:
        """Returns each call's id, task and result, or else suspends the attempt."""
        results = None
        with suppress(TreadleError, asyncio.CancelledError):  # no slot can be lent, an outage, or a stop
            wait([self._noticed], NOTICE_WAIT)
            if self._has_all_inputs:
                results = self._finish()
            else:
                try:
                    have_completed = all(map(self._completes, self._read_others()))
                finally:
                    slot = self._log.attempt.retake_slot()
                if have_completed and (found := self._finish()) and self._has_slot(slot):
                    results = found
        return results or self._log.suspend("waiting")

    async def await_(self) -> list[list[str]]:
        """The async form of `wait`."""
        results = None
        try:
            with suppress(TreadleError):
                await _until_done(self._noticed, NOTICE_WAIT)
                if self._has_all_inputs:
                    results = self._finish() if self._can_defer else await in_thread(self._finish)
                else:
                    try:
                        others = await in_thread(self._read_others)
                        have_completed = all([await self._acompletes(each) for each in others])
                    finally:
                        slot = self._log.attempt.retake_slot()
                    if have_completed and (found := await in_thread(self._finish)) and await self._ahas_slot(slot):
                        results = found
        except asyncio.CancelledError:
            self.give_up()
            raise
        return results or self._log.suspend("waiting")

    def _is_allowed(self) -> bool:
        log, now = self._log, time.monotonic()
        if not log.has_gathered or not log.attempt.can_wait_in_place:
            return False
        if current_task():  # a blocking call on the event loop, which the children may need
            return False
        log.in_place_until = log.in_place_until or now + LONGEST_LOOP
        return now < log.in_place_until

    def _take_notice(self, notice: Notice) -> None:
        if notice.result is not None:
            self._inputs[notice.id] = links.Input("completed", notice.result, notice.at)
        if (notice.result is None or self._has_all_inputs) and not self._noticed.done():
            self._noticed.set_result(None)

    @property
    def _has_all_inputs(self) -> bool:
        return len(self._inputs) == len(self._ids)

    @property
    def _can_defer(self) -> bool:
        """Whether the step's end may share the handler's next write, once all the inputs are known.

        Until then a replay gets the same inputs by the links, which a new child's follow-up meets before it can change.
        """
        is_small = sum(len(each.result) for each in self._inputs.values()) <= _MOST_DEFERRED_CHARS
        return self._are_plain and is_small and self._plan.deadline is None

    def _read_others(self, *, payloads: bool = False) -> list[StoredJob | None]:
        """Reads the children that have given no input."""
        ids = [id for id in self._ids if id not in self._inputs]
        found = self._context.store.get(ids, payloads=payloads) if ids else {}
        return [found.get(id) for id in ids]

    def _completes(self, child: StoredJob | None) -> bool:
        while child and self._may_complete(child):
            child = Wait(self._context, has_timeout=True).until_changed(child, self._end)
        return child is not None and child.state == "completed"

    async def _acompletes(self, child: StoredJob | None) -> bool:
        while child and self._may_complete(child):
            child = await Wait(self._context, has_timeout=True).auntil_changed(child, self._end)
        return child is not None and child.state == "completed"

    def _may_complete(self, child: StoredJob) -> bool:
        is_under_way = child.state in ("ready", "running", "waiting")
        return is_under_way and time.monotonic() < self._end and not self._log.attempt.suspension

    def _finish(self) -> list[list[str]] | None:
        """Meets the links and completes the step, in one write. None if the answer is not simply the results."""
        log, plan = self._log, self._plan
        for child in self._read_others(payloads=True):
            if not child or child.state != "completed":
                return None
            self._inputs[child.id] = links.Input("completed", child.result or "null", child.finished_at)
        inputs = self._inputs.copy()
        if plan.deadline and any((each.finished_at or 0) >= plan.deadline for each in inputs.values()):
            return None
        if log.attempt.suspension or log.attempt.is_stopping:
            return None
        results = [[id, task, inputs[id].result] for id, task in self._calls]
        plan.keep_results(results)
        if sum(len(text) for _, _, text in results) > MAX_WRITE_CHARS:  # the resolver divides such a write
            return None
        puts = [log.record("gather", self._name, plan.text)]
        for id, input in inputs.items():
            puts += links.Link(id, log.attempt.claim.id, "gather").close(input)
        if self._can_defer:
            log.writer.defer(puts)
        elif plan.deadline is None:
            log.writer.put(puts)
        else:
            log.writer.write(Change(puts=puts), lambda job: {"spec": with_workflow(job.spec, gather_deadline=None)})
        return results

    def _has_slot(self, slot: Future[None] | None) -> bool:
        return slot is None or bool(wait([slot], LONGEST_WAIT).done)

    async def _ahas_slot(self, slot: Future[None] | None) -> bool:
        if slot:
            await _until_done(slot, LONGEST_WAIT)
        return slot is None or slot.done()


async def _until_done(future: Future[None], seconds: float) -> None:
    if not future.done():
        done = LoopEvent()
        future.add_done_callback(lambda _: done.set())
        await done.wait(seconds)
