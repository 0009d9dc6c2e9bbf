"""Tells attempts what the store made of their outcomes, and holds back their retries until then."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from treadle.stores.types import Claim, ExchangeReply, Outcome, State
from treadle.worker.executor import AttemptKey, BatchMembers, Confirm, key_of


class Receipt(NamedTuple):
    """What the store did with an outcome that was refused, or that has a callback."""

    outcome: Outcome
    state: State | None  # None if the job's lease was lost
    confirm: Confirm | None


class Receipts:
    """The callbacks that have yet to run, and the jobs that wait for them. It is part of the claim state."""

    def __init__(self, deliver: Callable[[list[Receipt]], None]) -> None:
        self._deliver = deliver
        self._confirms: dict[AttemptKey, Confirm] = {}
        self.undelivered: deque[list[Receipt]] = deque()  # those whose callbacks have yet to return
        self._postponed: list[tuple[Claim, Sequence[Claim]]] = []  # claims yet to start, with their batch members

    def expect(self, confirms: Mapping[AttemptKey, Confirm]) -> None:
        """Keeps callbacks until the store has answered for their outcomes."""
        self._confirms.update(confirms)

    def send(self, outcomes: Sequence[Outcome], reply: ExchangeReply) -> None:
        """Delivers a receipt for each of these outcomes that needs one."""
        receipts = []
        for outcome in outcomes if reply.overruled or self._confirms else ():
            state = reply.overruled.get(key_of(outcome), outcome.state)
            if (confirm := self._confirms.pop(key_of(outcome), None)) or state is None:
                receipts.append(Receipt(outcome, state, confirm))
        if receipts:
            self.undelivered.append(receipts)
            self._deliver(receipts)

    def delivered(self) -> tuple[list[Claim], BatchMembers]:
        """Forgets the oldest list of receipts, and returns the jobs that waited only for its callbacks."""
        self.undelivered.popleft()
        postponed, self._postponed = self._postponed, []
        members = {key_of(claim): batch for claim, batch in postponed if batch}
        return self.startable([claim for claim, _ in postponed], members)

    def startable(self, claims: list[Claim], members: BatchMembers) -> tuple[list[Claim], BatchMembers]:
        """Returns the jobs that can start now, and keeps the others.

        A retry waits for the callback of the attempt before it, so that listeners hear of the two in order.
        """
        if not self.undelivered or not claims:
            return claims, members
        waiting = {receipt.outcome.id for receipts in self.undelivered for receipt in receipts}
        starting, their_members = [], {}
        for claim in claims:
            batch = members.get(key_of(claim), ())
            if claim.id in waiting or (batch and any(member.id in waiting for member in batch)):
                self._postponed.append((claim, batch))
                continue
            starting.append(claim)
            if batch:
                their_members[key_of(claim)] = batch
        return starting, their_members
