"""Claims and runs all that is due in the kit's store, one job or batch at a time."""

from collections.abc import Callable
from functools import partial
from itertools import count

from treadle.context import AppContext
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.jobs.maintenance import run_maintenance_until_idle
from treadle.jobs.outcomes import read_errors
from treadle.limits.retry_pauses import write_pauses
from treadle.model.errors import InvalidOption
from treadle.schedules.scheduler import Scheduler
from treadle.stores.types import Claim, ClaimRequest, Outcome
from treadle.tasks.declarations import declare
from treadle.testing.inline import InlineRunner, InlineSink
from treadle.testing.store import OWNER
from treadle.worker.executor import key_of
from treadle.worker.runner import open_runner

_numbers = count(1)


async def run_due_jobs(
    context: AppContext, scheduler: Scheduler, on_error: Callable[[Outcome, BaseException | None], object]
) -> int:
    """Returns the number of attempts. `on_error` gets each outcome that recorded an error, with what was raised."""
    history = HistoryRecorder(context)
    try:
        return await _run_due_jobs(context, scheduler, on_error, history)
    finally:
        history.close()


async def _run_due_jobs(
    context: AppContext,
    scheduler: Scheduler,
    on_error: Callable[[Outcome, BaseException | None], object],
    history: HistoryRecorder,
) -> int:
    attempts, sink = 0, InlineSink(partial(context.store.heartbeat, OWNER))
    declare(context.store, context.declarations(context.definitions))
    async with open_runner(context, sink, 1, InlineRunner) as runner:
        while claims := _claim(context, attempts, history) or _claim_after_maintenance(
            context, attempts, history, scheduler
        ):
            first, *others = claims
            runner.start([first], {key_of(first): others})
            ended = [await sink.outcomes.get() for _ in claims]
            attempts += len(claims)
            outcomes = write_pauses(context, [outcome for outcome, _ in ended])
            reply = context.store.exchange(OWNER, 0, outcomes, [])
            history.note(outcomes, reply)
            overruled = reply.overruled
            for outcome, confirm in ended:
                if confirm:
                    confirm(key_of(outcome), overruled.get(key_of(outcome), outcome.state))
            for outcome, (as_raised, _) in zip(outcomes, ended, strict=True):
                error = runner.errors.pop(outcome.id, None)
                if outcome.errors != as_raised.errors:  # its Retry paused a limit that the job is not under
                    error = InvalidOption(read_errors(outcome.errors)[-1].message)
                if outcome.errors and key_of(outcome) not in overruled:
                    on_error(outcome, error)
    return attempts


def _claim_after_maintenance(
    context: AppContext, turn: int, history: HistoryRecorder, scheduler: Scheduler
) -> list[Claim]:
    run_maintenance_until_idle(context, scheduler)
    return _claim(context, turn, history)


def _claim(context: AppContext, turn: int, history: HistoryRecorder) -> list[Claim]:
    """Claims one job, or one batch."""
    claims = _take(context, ClaimRequest(list(context.definitions), None, 1, turn), history)
    if claims and (batching := context.definitions[claims[0].task].batching) and batching.size > 1:
        claims += _take(context, ClaimRequest([claims[0].task], None, batching.size - 1), history)
    return claims


def _take(context: AppContext, request: ClaimRequest, history: HistoryRecorder) -> list[Claim]:
    while True:
        reply = context.aliases.exchange(context.store, OWNER, next(_numbers), [], [request])
        history.note([], reply)
        if reply.claims or reply.next_at is None or reply.next_at > reply.now:
            return reply.claims
