"""Gathers the claims of batch tasks. A batch's first job, its leader, takes a slot. The other members take none."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.jobs.spec import read_spec
from treadle.stores.types import Claim, ClaimRequest
from treadle.tasks.definition import Batching
from treadle.worker.executor import AttemptKey, key_of, task_of
from treadle.worker.suspects import suspect_group


@dataclass
class _Forming:
    """A batch that is waiting for more claims."""

    batching: Batching
    closes_at: float
    claims: list[Claim] = field(default_factory=list)
    topped_up: bool = False  # the store has been asked for the rest, and had no more


class Batches:
    """The batches that are forming or running. It is part of the claim state."""

    def __init__(self, batching: Mapping[str, Batching]) -> None:
        self._batching = batching
        self._forming: dict[str, _Forming] = {}
        self._leaders: dict[AttemptKey, AttemptKey] = {}  # the leader of each other member of a started batch

    @property
    def in_use(self) -> bool:
        """Whether a batch is forming, or has members that have yet to end."""
        return bool(self._forming or self._leaders)

    def takes_any(self, claims: Sequence[Claim]) -> bool:
        """Whether `add` would have anything to do, given these claims."""
        return bool(self._forming or (self._batching and not self._batching.keys().isdisjoint(map(task_of, claims))))

    @property
    def member_count(self) -> int:
        """How many held jobs take no slot."""
        return len(self._leaders) + sum(len(each.claims) - 1 for each in self._forming.values())

    @property
    def forming(self) -> Collection[str]:
        """The tasks that have a batch which has claims and has yet to start."""
        return self._forming.keys()

    @property
    def needs_top_up(self) -> bool:
        """Whether the store has yet to be asked for the rest of some forming batch."""
        return not all(each.topped_up for each in self._forming.values())

    @property
    def closes_at(self) -> float:
        """When a forming batch next needs attention: at once if it needs a top-up, or else when its wait ends."""
        return min((each.closes_at if each.topped_up else 0 for each in self._forming.values()), default=float("inf"))

    def top_ups(self, queues: Sequence[str] | None, turn: int) -> list[ClaimRequest]:
        """A claim request for the rest of each forming batch."""
        return [
            ClaimRequest([task], queues, each.batching.size - len(each.claims), turn)
            for task, each in self._forming.items()
        ]

    def split_surplus(
        self, claims: Sequence[Claim], requests: Sequence[ClaimRequest]
    ) -> tuple[list[Claim], list[Claim]]:
        """Divides claims into those to keep, and those that `requests`, which are for free slots, have no room for.

        A top-up takes no slot, but can bring jobs that must run alone.
        """
        room = [request.limit for request in requests]
        joining = {task: each.batching.size - len(each.claims) for task, each in self._forming.items()}
        kept, surplus = [], []
        for claim in claims:
            batching = None if claim.task not in self._batching or _runs_alone(claim) else self._batching[claim.task]
            if batching and joining.get(claim.task):
                joining[claim.task] -= 1
            elif fits := [index for index, each in enumerate(requests) if room[index] and claim.task in each.tasks]:
                room[fits[0]] -= 1
                if batching:
                    joining[claim.task] = batching.size - 1
            else:
                surplus.append(claim)
                continue
            kept.append(claim)
        return kept, surplus

    def add(
        self, claims: Sequence[Claim], topped_up: Collection[str], *, may_wait: bool, may_grow: bool
    ) -> tuple[list[Claim], dict[AttemptKey, list[Claim]]]:
        """Takes new claims, and returns what can start: the jobs that take a slot, and each leader's other members.

        `topped_up` has the tasks whose top-ups the store has just answered in full. A batch that is not full starts
        when its wait ends, or once topped up if it may not wait, or at once if it may not grow.
        """
        for task in self._forming.keys() & set(topped_up):
            self._forming[task].topped_up = True
        starting, ready = [], []
        for claim in claims:
            batching = self._batching.get(claim.task)
            if batching is None or _runs_alone(claim):
                starting.append(claim)
                continue
            forming = self._forming.setdefault(claim.task, _Forming(batching, time.monotonic() + batching.wait))
            forming.claims.append(claim)
            if len(forming.claims) == batching.size:
                ready.append(self._forming.pop(claim.task).claims)
        for task, forming in list(self._forming.items()):
            if not may_grow or (forming.topped_up and (not may_wait or time.monotonic() >= forming.closes_at)):
                ready.append(self._forming.pop(task).claims)
        members = {key_of(leader): others for leader, *others in ready}
        self._leaders.update({key_of(claim): leader for leader, batch in members.items() for claim in batch})
        return starting + [leader for leader, *_ in ready], members

    def remove_members(self, keys: Iterable[AttemptKey]) -> None:
        """Forgets members that have their outcomes."""
        for key in keys:
            self._leaders.pop(key, None)

    def withdraw(self, keys: Collection[AttemptKey]) -> list[Claim]:
        """Takes these jobs out of the forming batches, and returns the claims of those that were in one."""
        withdrawn = []
        for task, forming in list(self._forming.items()):
            withdrawn += [claim for claim in forming.claims if key_of(claim) in keys]
            forming.claims = [claim for claim in forming.claims if key_of(claim) not in keys]
            if not forming.claims:
                del self._forming[task]
        return withdrawn

    def leaders_still_needed(self, stopping: Collection[AttemptKey]) -> set[AttemptKey]:
        """The leaders whose batches must go on, for the sake of a member that is not `stopping`."""
        return {leader for key, leader in self._leaders.items() if key not in stopping}


def _runs_alone(claim: Claim) -> bool:
    """Whether a job gets no batch. One on its last attempt must not fail for good because another member raised."""
    spec = read_spec(claim.spec)  # a leader's options stand for its whole batch, so they must be sound
    return spec.corrupt or (claim.attempt > 1 and claim.attempt >= spec.attempts) or bool(suspect_group(claim))
