"""Which child gets which job, and how many children there should be. The pool's lock guards all of this."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from math import ceil

from treadle.stores.types import Claim
from treadle.worker.executor import AttemptKey, key_of
from treadle.worker.processes.child import Child
from treadle.worker.suspects import Group

_MOST_RETIRED = 10  # for each of `processes`

Give = Callable[[Child, list[Claim]], None]


class Placement(ABC):
    """The children of one kind, and the claimed jobs that wait for room in one."""

    def __init__(self, slots: int, *, isolated: bool) -> None:
        self.slots = slots  # of each child
        self.isolated = isolated
        self.children: list[Child] = []
        self.waiting: list[Claim] = []

    def withdraw(self, key: AttemptKey) -> Claim | None:
        """Removes a job that is waiting, and returns its claim."""
        claim = next((claim for claim in self.waiting if key_of(claim) == key), None)
        if claim:
            self.waiting.remove(claim)
        return claim

    @abstractmethod
    def place(self, give: Give) -> None:
        """Gives the waiting jobs to the children that can take them."""

    @abstractmethod
    def missing(self, *, stopping: bool) -> int:
        """How many children to start now."""

    @abstractmethod
    def is_spare(self, child: Child) -> bool:
        """Whether a serving child that has no job should quit."""


class SharedPlacement(Placement):
    """A fixed number of children, each of which runs any jobs side by side."""

    def __init__(self, processes: int, slots: int) -> None:
        super().__init__(slots, isolated=False)
        self._processes = processes

    def place(self, give: Give) -> None:
        waiting, children = self.waiting, self.children
        if len(children) > 1:
            children = sorted(children, key=Child.room)  # the fullest first, so that the emptiest takes what is left
        for index, child in enumerate(children):
            if count := min(child.room(), len(waiting) // (len(children) - index)):
                give(child, waiting[:count])
                del waiting[:count]

    def missing(self, *, stopping: bool) -> int:
        if stopping and not self.waiting:
            return 0
        live = sum(child.phase in ("starting", "serving") for child in self.children)
        return min(self._processes - live, self._processes * (1 + _MOST_RETIRED) - _count_working(self.children))

    def is_spare(self, child: Child) -> bool:
        return False


class OnDemandPlacement(Placement):
    """Up to `most` children, which start when jobs need them. Each has the jobs of one group at a time."""

    def __init__(self, most: int, slots: int, idle_seconds: float, *, isolated: bool) -> None:
        super().__init__(slots, isolated=isolated)
        self._most = most
        self._idle_seconds = idle_seconds
        self._groups: dict[AttemptKey, Group] = {}  # of the waiting jobs

    def add(self, claim: Claim, group: Group) -> None:
        """Queues a job."""
        self.waiting.append(claim)
        self._groups[key_of(claim)] = group._replace(size=min(group.size, self.slots))

    def withdraw(self, key: AttemptKey) -> Claim | None:
        self._groups.pop(key, None)
        return super().withdraw(key)

    def place(self, give: Give) -> None:
        waiting, self.waiting = self.waiting, []
        for claim in waiting:
            group = self._groups[key_of(claim)]
            able = [child for child in self.children if child.room() and _suits(child, group)]
            # The fullest, and then the latest used, so that the children which are not needed stay idle and quit.
            if child := max(able, key=lambda child: (len(child.jobs), child.used_at), default=None):
                child.group = self._groups.pop(key_of(claim))
                give(child, [claim])
            else:
                self.waiting.append(claim)

    def missing(self, *, stopping: bool) -> int:
        wanted = sum(ceil(count / group.size) for group, count in Counter(self._groups.values()).items())
        starting = sum(child.phase == "starting" for child in self.children)
        return min(wanted - starting, self._most - _count_working(self.children))

    def is_spare(self, child: Child) -> bool:
        staying = [each for each in self.children if each.phase in ("starting", "serving")]
        return time.monotonic() - child.used_at >= self._idle_seconds or _count_working(staying) > self._most


def _suits(child: Child, group: Group) -> bool:
    return not child.jobs or (child.group == group and len(child.jobs) < group.size)


def _count_working(children: list[Child]) -> int:
    """Leaves out each child whose handlers all wait for other jobs, since those jobs may need a process."""
    return sum(not child.lent or len(child.lent) < len(child.jobs) for child in children)
