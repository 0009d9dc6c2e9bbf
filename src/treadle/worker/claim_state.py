"""What a worker holds and what it has yet to tell the store. Only the claim thread uses it, so it has no lock."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from math import inf
from operator import attrgetter

from treadle.context import AppContext
from treadle.jobs.attempt import Notice
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.jobs.outcomes import StopReason, unstarted
from treadle.stores.types import MAX_WRITE_CHARS, SECOND, Claim, ExchangeReply, Outcome
from treadle.worker.batches import Batches
from treadle.worker.claim_status import ClaimStatus
from treadle.worker.claims_ahead import ClaimsAhead
from treadle.worker.exchange import Exchange
from treadle.worker.executor import AttemptKey, BatchMembers, Confirm, Executor, Loan, LoanAnswer, key_of
from treadle.worker.locked_outcomes import LockedOutcomes
from treadle.worker.notices import Notices
from treadle.worker.receipts import Receipt, Receipts
from treadle.worker.settings import RETRY_SECONDS, WorkerSettings
from treadle.worker.slots import Slots

MAX_IN_FLIGHT = 2  # exchanges, on a store that pipelines
_MIN_SLOTS_TO_HALVE = 32  # with fewer, a second exchange costs more than the overlap gains
_FEW_JOBS = 4

_result_of = attrgetter("result")


class ClaimState:
    """Decides what each exchange carries, and starts the jobs in each reply. It never calls the store.

    `deliver` must run the receipts' callbacks in order on another thread, and then post `receipts_delivered`.
    """

    def __init__(
        self,
        context: AppContext,
        settings: WorkerSettings,
        executor: Executor,
        deliver: Callable[[list[Receipt]], None],
        history: HistoryRecorder,
    ) -> None:
        self._history = history
        self._settings = settings
        self._executor = executor
        self._receipts = Receipts(deliver)
        self._notices = Notices()
        tasks = settings.task_names(context)
        self._batches = Batches({name: each for name in tasks if (each := context.definitions[name].batching)})
        self._slots = Slots(context, settings)
        self._ahead = ClaimsAhead(context, settings)
        self._pace = self._ahead.pace

        self._held: set[AttemptKey] = set()  # each job, from its claim until the store has answered its outcome
        self._locked = LockedOutcomes()
        self._unexpected: dict[AttemptKey, int] = {}  # each with the latest exchange that may have claimed it
        self._outcomes: list[Outcome] = []  # in no exchange yet

        self._unanswered: list[Exchange] = []  # in flight, or failed
        self._failed: list[Exchange] = []
        self._exchange_fault: Exception | None = None
        self._heartbeat_fault: Exception | None = None
        self._retry_at = 0.0

        self._claiming = self._one_round = False
        self._nudged = False  # there may be new work, so the next claim does not wait for `_poll_at`
        self._poll_at = 0.0
        self._number = 0  # of the latest exchange
        self._turn = 0  # rotates the queue that a claim serves first
        self._claimed = 0
        self._drained_at = -inf
        self._busy_since: float | None = None

    # What other threads post

    def start_claiming(self, *, one_round: bool) -> None:
        """Begins to claim. With `one_round`, it stops again once a claim has found jobs, or found none due."""
        self._claiming, self._one_round, self._nudged = True, one_round, True

    def stop_claiming(self) -> None:
        """Leaves claim requests out of later exchanges, and hands back the jobs that were claimed ahead."""
        self._claiming = False

    def nudge(self) -> None:
        """Claims as soon as a slot is free, without waiting for the next poll."""
        self._nudged = True

    def add_outcomes(self, outcomes: Sequence[Outcome], confirms: Mapping[AttemptKey, Confirm] | None = None) -> None:
        """Queues outcomes for the next exchange."""
        self._outcomes += outcomes
        if confirms:
            self._receipts.expect(confirms)
        if self._pace.is_far:
            self._pace.note_ended(len(outcomes))
        if self._slots.in_use:
            self._slots.ended(map(key_of, outcomes))
        if self._batches.in_use:
            self._batches.remove_members(map(key_of, outcomes))

    def lend(self, loan: Loan, on_answer: Callable[[LoanAnswer], object]) -> None:
        """Frees the slot of a handler that waits. A thread or task that outlived its attempt has none to lend."""
        has_ended = loan.key in map(key_of, self._outcomes) or any(loan.key in each.keys for each in self._unanswered)
        answer = "kept" if has_ended or loan.key not in self._held else self._slots.lend(loan)
        self._nudged |= answer == "lent"
        on_answer(answer)

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        """Has the next free slot go to a handler that lent its own, ahead of any claim."""
        self._slots.retake(key, on_slot)

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        """Claims at once if these new jobs may be waiting, and says what becomes of each."""
        self._nudged |= self._notices.expect(ids, on_notice, self._held, has_room=self.has_room())

    def note_round_trip(self, seconds: float) -> None:
        """Takes the time that a small read of the store took."""
        self._pace.note_round_trip(seconds)

    def apply_reply(self, exchange: Exchange, reply: ExchangeReply) -> None:
        """Lets go of the jobs whose outcomes the exchange recorded, and starts those that it claimed."""
        self._unanswered.remove(exchange)  # first, so that no fault below can start these jobs twice
        self._exchange_fault = self._exchange_fault if self._failed else None
        self._held.difference_update(exchange.keys)
        self._held.update(map(key_of, reply.claims))
        self._busy_since = (self._busy_since or time.monotonic()) if self._held else None
        self._claimed += len(reply.claims)
        self._turn += bool(reply.claims)
        answered = self._set_locked_aside(exchange, reply) if reply.overruled or self._locked else exchange.outcomes
        self._history.note(answered, reply)
        self._receipts.send(answered, reply)
        if self._notices.askers:
            self._notices.send(answered, reply, self._held)
        cut_short = reply.next_at is not None and reply.next_at <= reply.now
        claims = reply.claims
        surplus: list[Claim] = []
        if exchange.top_ups:
            claims, surplus = self._batches.split_surplus(claims, exchange.requests[len(exchange.top_ups) :])
        elif exchange.asks_ahead:
            claims, surplus = self._ahead.add(claims, exchange.requests[0].limit, exchange.wanted)
        self._outcomes += map(unstarted, surplus)
        if self._pace.is_far:
            self._ahead.note_claims(reply.claims)
        # After a surplus the batches start as they are, since another top-up would bring the same jobs.
        self._start(claims, [] if cut_short else exchange.top_ups, may_grow=not surplus)
        if not exchange.puts_off_claim:
            self._plan_next_poll(exchange, reply)
        # More may be ready, though the request for other jobs fell short.
        self._nudged |= self._slots.has_isolated(claims)

    def exchange_failed(self, exchange: Exchange, error: Exception) -> None:
        """Keeps the exchange, to send it again after a pause."""
        self._failed.append(exchange)
        self._exchange_fault, self._retry_at = error, time.monotonic() + RETRY_SECONDS

    def apply_heartbeat(self, stops: Mapping[AttemptKey, StopReason]) -> None:
        """Stops the jobs that a heartbeat found cancelled or lost."""
        self._heartbeat_fault = None
        if not stops:
            return
        # A job that was settled during the heartbeat is missing from its answer, but is not lost.
        settling = {key for exchange in self._unanswered for key in exchange.keys}
        stops = {key: reason for key, reason in stops.items() if key in self._held and key not in settling}
        self._outcomes += map(unstarted, self._batches.withdraw(stops) + self._ahead.withdraw(stops))
        for key in stops.keys() - self._batches.leaders_still_needed(stops):
            self._executor.stop(key, stops[key])

    def find_forgotten(self, unexpected: Iterable[AttemptKey]) -> list[AttemptKey]:
        """Of the jobs that a heartbeat did not expect, those that no reply which is still to come can explain.

        A store that loses an outcome, as in a failover, has the job running under a lease that never runs out.
        """
        earlier, oldest = self._unexpected, min([exchange.number for exchange in self._unanswered], default=inf)
        unknown = [key for key in unexpected if key not in self._held and key not in self._locked]
        self._unexpected = {key: earlier.get(key, self._number) for key in unknown}
        return [key for key in unknown if key in earlier and earlier[key] < oldest]

    def heartbeat_failed(self, error: Exception) -> None:
        """Notes the fault, until a heartbeat succeeds."""
        self._heartbeat_fault = error

    def receipts_delivered(self) -> None:
        """Forgets the oldest list of receipts, and starts the jobs that waited for its callbacks."""
        self._give(*self._receipts.delivered())

    # What the claim loop asks

    @property
    def fault(self) -> Exception | None:
        """The latest error, for as long as exchanges or heartbeats are failing."""
        return self._exchange_fault or self._heartbeat_fault

    @property
    def is_busy(self) -> bool:
        """Whether it holds enough jobs to have work of its own during an exchange."""
        return len(self._held) >= _FEW_JOBS or len(self._unanswered) > 1

    def next_exchange(self) -> Exchange | None:
        """The exchange to send now, if any. Its sender must see to `apply_reply` or `exchange_failed`.

        It first starts or hands back jobs that were claimed ahead. With no exchange to send, it starts the batches that
        have waited long enough for more jobs.
        """
        if self._ahead or self._pace.is_far:
            self._start_claimed_ahead()
        if self._failed:
            if time.monotonic() < self._resend_at:
                return None
            self._failed.sort(key=attrgetter("number"))
            return self._failed.pop(0)
        if exchange := self._resend_locked() or self._compose():
            self._unanswered.append(exchange)
        elif self._batches.forming and not self._unanswered:
            self._start([], [])
        return exchange

    def has_room(self) -> bool:
        """Whether it could take a new job, in a free slot or in a batch that is forming."""
        if self._batches.forming:
            return True
        free = self._free_slots(self._executor.capacity()) if self._claiming else 0
        return self._slots.has_room(free)

    def next_wakeup(self, *, has_room: bool) -> float:
        """When `next_exchange` will have something to do, if nothing is posted before then."""
        if self._unanswered:
            return min(self._resend_at, self._ahead.late_at)
        if self._outcomes or (has_room and self._nudged):
            return 0
        due_at = min(self._locked.due_at if self._locked else inf, self._ahead.late_at)
        return min(self._batches.closes_at, self._poll_at, due_at) if has_room else due_at

    def can_close(self) -> bool:
        """Whether it holds no job and expects none. A claim that keeps failing is given up."""
        return not self._held and not self._locked.awaited() and len(self._unanswered) == len(self._failed)

    def status(self) -> ClaimStatus:
        """A copy of the state, for other threads."""
        unanswered = self._unanswered
        awaited = self._locked.awaited() if self._locked else ()
        is_idle = not (self._held or awaited or unanswered or self._receipts.undelivered)
        return ClaimStatus(
            held=(*self._held, *awaited),
            busy_since=self._busy_since,
            claimed=self._claimed,
            is_idle=is_idle,
            has_outcomes=bool(self._outcomes or awaited or [each for each in unanswered if each.outcomes]),
            claim_in_flight=bool([each for each in unanswered if each.requests and each not in self._failed]),
            round_is_over=self._one_round and not self._claiming and is_idle,
            drained_at=self._drained_at,
            fault=self.fault,
        )

    @property
    def _resend_at(self) -> float:
        """A failed exchange is sent again only when no other is in flight."""
        return self._retry_at if len(self._failed) == len(self._unanswered) else inf

    def _set_locked_aside(self, exchange: Exchange, reply: ExchangeReply) -> list[Outcome]:
        """Keeps the outcomes whose jobs are locked, and returns the others."""
        answered = [each for each in exchange.outcomes if reply.overruled.get(key_of(each)) != "running"]
        self._locked.remove(answered)
        self._locked.add(each for each in exchange.outcomes if reply.overruled.get(key_of(each)) == "running")
        return answered

    def _resend_locked(self) -> Exchange | None:
        """These outcomes free no slot, so they go in an exchange that claims nothing."""
        if not self._locked or len(self._unanswered) >= MAX_IN_FLIGHT or not (outcomes := self._locked.take_due()):
            return None
        self._number += 1
        return Exchange(self._number, outcomes, list(map(key_of, outcomes)), [], [], 0, time.perf_counter())

    def _compose(self) -> Exchange | None:
        capacity, batches, slots = self._executor.capacity(), self._batches, self._slots
        had_work = time.monotonic() >= self._poll_at  # the latest claim found all that it asked for, or a poll is due
        may_claim_ahead = had_work and not (self._one_round or batches.forming or slots.retaking)
        ahead = self._ahead.wanted(capacity) if may_claim_ahead and self._claiming else 0
        # A supervisor claims half of its slots at a time: its children run one half while the store serves the other.
        halves = self._executor.is_remote and capacity >= _MIN_SLOTS_TO_HALVE and not (ahead or self._ahead)
        if self._unanswered and not (halves and self._may_overlap(capacity)):
            return None
        outcomes = self._take_outcomes() if self._outcomes else []
        requests, top_ups, turn = [], [], self._turn + len(self._unanswered)
        spare = 0  # jobs asked for that have no slot yet
        if batches.forming and self._may_top_up:
            requests = batches.top_ups(self._settings.queues, turn)
            top_ups = [task for request in requests for task in request.tasks]
        claim_is_due = self._nudged or had_work or bool(requests and batches.needs_top_up)
        if slots.retaking:
            slots.give_back(self._free_slots(self._settings.slots, len(outcomes)), batches.forming)
            capacity = self._executor.capacity()
        # A handler waits for these outcomes, and a claim that would find nothing must not slow them.
        puts_off_claim = not (claim_is_due or requests) and self._notices.are_awaited(outcomes)
        if self._claiming and not puts_off_claim:
            free = min(self._free_slots(capacity, len(outcomes)), (capacity + 1) // 2 if halves else capacity)
            if spare := max(ahead - len(self._ahead), 0):
                requests = [self._ahead.request(slots.startable_tasks, max(free, 0) + spare, turn)]
            else:
                is_busy = had_work and bool(outcomes)
                is_asking = bool(self._unanswered) and slots.asks_for_isolated(self._unanswered[0].requests)
                requests += slots.requests(free, turn, batches.forming, is_busy=is_busy, is_asking=is_asking)
        if not outcomes and not (requests and claim_is_due):
            return None
        self._nudged = False
        self._number += 1
        keys, wanted = list(map(key_of, outcomes)), sum([request.limit for request in requests]) - spare
        exchange = Exchange(self._number, outcomes, keys, requests, top_ups, wanted, time.perf_counter())
        exchange.puts_off_claim = puts_off_claim
        if ahead or self._ahead:
            exchange.is_in_background, exchange.asks_ahead = True, bool(spare)
        return exchange

    def _may_overlap(self, capacity: int) -> bool:
        """A few outcomes wait for the exchange in flight, and then share the cost of the next with others."""
        return (
            len(self._outcomes) >= capacity / 4
            and len(self._unanswered) < MAX_IN_FLIGHT
            and not (self._batches.in_use or self._slots.in_use or self._unanswered[0].is_in_background)
        )

    def _free_slots(self, capacity: int, settling: int = 0) -> int:
        """How many of `capacity` slots are free, for an exchange that carries `settling` outcomes."""
        free = capacity - self._slots_held + settling
        for exchange in self._unanswered:
            free -= max(exchange.wanted - len(exchange.outcomes), 0)
        return free

    @property
    def _slots_held(self) -> int:
        """How many of the held jobs have a slot, or had one until an outcome that has yet to be answered."""
        members = self._batches.member_count if self._batches.in_use else 0
        return len(self._held) - len(self._ahead) - len(self._slots.lent) - members

    def _start_claimed_ahead(self) -> None:
        """Gives these jobs the slots whose handlers have ended, without waiting for the store to record that."""
        ahead, unanswered = self._ahead, self._unanswered
        if ahead and (not self._claiming or time.monotonic() >= ahead.late_at):
            self._outcomes += map(unstarted, ahead.give_up())
        ended = self._held.intersection(chain(map(key_of, self._outcomes), *(each.keys for each in unanswered)))
        running, starting = self._slots_held - len(ended), []
        if ahead and not self._slots.retaking:
            reserved = sum([each.wanted for each in unanswered])
            starting = ahead.take(self._executor.capacity() - running - reserved)
        self._pace.note_running(running + len(starting))
        if starting:
            self._give(*self._receipts.startable(starting, {}))

    def _take_outcomes(self) -> list[Outcome]:
        """Removes as many of the queued outcomes as fit in one write."""
        outcomes, self._outcomes = self._outcomes, []
        if sum(map(len, filter(None, map(_result_of, outcomes)))) >= MAX_WRITE_CHARS:
            sizes = list(accumulate(len(outcome.result or "") for outcome in outcomes))
            count = bisect_left(sizes, MAX_WRITE_CHARS) + 1
            outcomes, self._outcomes = outcomes[:count], outcomes[count:]
        return outcomes

    @property
    def _may_top_up(self) -> bool:
        return self._claiming or self._one_round

    def _start(self, claims: list[Claim], topped_up: list[str], *, may_grow: bool = True) -> None:
        members: BatchMembers = {}
        if self._batches.takes_any(claims):
            claims, members = self._batches.add(
                claims, topped_up, may_wait=not self._one_round, may_grow=may_grow and self._may_top_up
            )
        self._slots.started(claims)
        self._give(*self._receipts.startable(claims, members))

    def _give(self, claims: list[Claim], members: BatchMembers) -> None:
        """Starts jobs. If the executor raises, they go back to the store, since they would have no outcome."""
        try:
            if claims:
                self._executor.start(claims, members)
        except Exception:
            for claim in claims:
                for each in (*members.get(key_of(claim), ()), claim):
                    self.add_outcomes([unstarted(each)._replace(state="scheduled", delay=SECOND)])
            raise

    def _plan_next_poll(self, exchange: Exchange, reply: ExchangeReply) -> None:
        wait = 0.0
        # An exchange that a later one overtook claims nothing, and so does not show that there is no work.
        # Nor does one that asked ahead, which may have ended at a job that is unfit to wait.
        is_short = len(reply.claims) < exchange.wanted and exchange.number == self._number and not exchange.asks_ahead
        if is_short and not self._slots.passed_over_isolated(exchange.requests, self._batches.forming):
            next_due = inf if reply.next_at is None else (reply.next_at - reply.now) / SECOND
            wait = min(self._settings.poll, next_due)
        self._poll_at = time.monotonic() + wait
        if wait > 0:
            self._drained_at = exchange.made_at
        if self._one_round and exchange.requests and (reply.claims or wait > 0):
            self._claiming = False
