"""Tells waiting handlers of the ends of the jobs that their own worker runs, which spares them reads of the store."""

from collections.abc import Callable, Collection, Sequence

from treadle.jobs.attempt import Notice
from treadle.stores.types import ExchangeReply, Outcome
from treadle.worker.executor import AttemptKey, key_of


class Notices:
    """The jobs that handlers have asked about. It is part of the claim state.

    Only the handler that stored a job asks about it, and gets one notice.
    """

    def __init__(self) -> None:
        self.askers: dict[str, Callable[[Notice], object]] = {}  # by job id

    def expect(
        self, ids: Sequence[str], on_notice: Callable[[Notice], object], held: Collection[AttemptKey], *, has_room: bool
    ) -> bool:
        """Takes a request, and returns whether a claim is needed to find out if this worker gets the jobs."""
        unclaimed = set(ids).difference(id for id, _ in held)
        for id in ids:
            if has_room or id not in unclaimed:
                self.askers[id] = on_notice
            else:
                on_notice(Notice(id))
        return has_room and bool(unclaimed)

    def are_awaited(self, outcomes: Sequence[Outcome]) -> bool:
        """Whether there are outcomes, and each completes a job that a handler has asked about."""
        return bool(outcomes) and all(each.id in self.askers and each.state == "completed" for each in outcomes)

    def send(self, answered: Sequence[Outcome], reply: ExchangeReply, held: Collection[AttemptKey]) -> None:
        """Gives notice of the jobs whose outcomes an exchange recorded, and of those that the worker does not hold."""
        results = {
            each.id: each.result
            for each in answered
            if each.id in self.askers and each.state == "completed" and key_of(each) not in reply.overruled
        }
        for id in self.askers.keys() - {id for id, _ in held}:
            self.askers.pop(id)(Notice(id, results.get(id), reply.now))
