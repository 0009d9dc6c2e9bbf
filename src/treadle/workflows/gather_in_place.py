"""A gather's brief wait in its handler, which spares a loop of quick gathers a replay for each.

The children are stored and linked as for any gather, so the wait can be given up at any point by suspending the
attempt. That is what happens unless every child completes in time, and the handler then gets its slot back.
"""

import asyncio
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from treadle.jobs.spec import with_workflow
from treadle.jobs.waiting import Wait
from treadle.model.call_threads import in_thread
from treadle.model.errors import TreadleError
from treadle.stores.types import MAX_WRITE_CHARS, Change, Expect, StoredJob
from treadle.workflows import links
from treadle.workflows.failed_steps import current_task
from treadle.workflows.gather_plan import GatherPlan
from treadle.workflows.steps import StepLog

LONGEST_WAIT = 0.1  # seconds, for one gather
LONGEST_LOOP = 2.0  # seconds from an attempt's first such wait to its last, so that a loop holds up no shutdown


class InPlaceWait:
    """Waits for a new gather's children with the handler's slot lent, and ends the gather if they all complete."""

    def __init__(self, log: StepLog, name: str) -> None:
        self._log = log
        self._name = name
        self._store = log.attempt.context.store
        self._plan = GatherPlan()
        self._calls: list[tuple[str, str]] = []  # each one's child and task
        self._children: list[StoredJob] = []
        self._end = 0.0  # on time.monotonic()
        self._is_given_up = False

    def begin(self, plan: GatherPlan, ids: list[str], tasks: list[str]) -> bool:
        """Takes the children once they are stored, and returns whether to wait for them in place."""
        if len(ids) > links.PAYLOAD_PAGE or not self._is_allowed():
            return False
        self._plan, self._calls = plan, list(zip(ids, tasks, strict=True))
        self._end = time.monotonic() + LONGEST_WAIT
        with suppress(TreadleError):
            self._children = list(self._store.get(list(set(ids)), payloads=False).values())
        return bool(self._children) and not self._is_given_up

    def give_up(self) -> None:
        """Suspends the attempt if `begin` agrees to a wait, which a cancelled caller will not make."""
        self._is_given_up = True
        if self._children:
            self._log.note_suspension("waiting")

    def wait(self) -> list[list[str]]:
        """Returns each call's id, task and result, or else suspends the attempt."""
        results = None
        with suppress(TreadleError, asyncio.CancelledError):  # no slot can be lent, an outage, or a stop
            try:
                have_completed = all(map(self._completes, self._children))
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
                try:
                    have_completed = all([await self._acompletes(each) for each in self._children])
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

    def _completes(self, child: StoredJob | None) -> bool:
        while child and self._may_complete(child):
            child = Wait(self._log.attempt.context, has_timeout=True).until_changed(child, self._end)
        return child is not None and child.state == "completed"

    async def _acompletes(self, child: StoredJob | None) -> bool:
        while child and self._may_complete(child):
            child = await Wait(self._log.attempt.context, has_timeout=True).auntil_changed(child, self._end)
        return child is not None and child.state == "completed"

    def _may_complete(self, child: StoredJob) -> bool:
        is_under_way = child.state in ("ready", "running", "waiting")
        return is_under_way and time.monotonic() < self._end and not self._log.attempt.suspension

    def _finish(self) -> list[list[str]] | None:
        """Meets the links and completes the step, in one write. None if the answer is not simply the results."""
        log, plan = self._log, self._plan
        found = self._store.get([each.id for each in self._children])
        for id, _ in self._calls:
            child = found.get(id)
            if not child or child.state != "completed" or (plan.deadline and (child.finished_at or 0) >= plan.deadline):
                return None
        if log.attempt.suspension or log.attempt.is_stopping:
            return None
        results = [[id, task, found[id].result or "null"] for id, task in self._calls]
        plan.keep_results(results)
        if sum(len(text) for _, _, text in results) > MAX_WRITE_CHARS:  # the resolver divides such a write
            return None
        puts = [log.record("gather", self._name, plan.text)]
        for child in found.values():
            link = links.Link(child.id, log.attempt.claim.id, "gather")
            # The child's follow-up may have met the link already, with the same input.
            puts += [put._replace(expect=Expect.ANYTHING) for put in link.meet(child)]
            puts.append(link.delete_dependant_record())
        if plan.deadline is None:
            log.writer.put(puts)
        else:
            log.writer.write(Change(puts=puts), lambda job: {"spec": with_workflow(job.spec, gather_deadline=None)})
        return results

    def _has_slot(self, slot: Future[None] | None) -> bool:
        return slot is None or bool(wait([slot], LONGEST_WAIT).done)

    async def _ahas_slot(self, slot: Future[None] | None) -> bool:
        if slot and not slot.done():
            await asyncio.wait([asyncio.wrap_future(slot)], timeout=LONGEST_WAIT)
        return slot is None or slot.done()
