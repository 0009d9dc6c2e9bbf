"""What a person can do to a schedule, declared or added: pause it, resume it, and run it now."""

from dataclasses import replace
from types import EllipsisType

from treadle.context import AppContext
from treadle.model.errors import InvalidOption, suggest
from treadle.model.names import check_name, new_id
from treadle.schedules.added import ADDED, AddedSchedule, read_added, rewrite_added
from treadle.schedules.last_run import follow
from treadle.schedules.overlap import RecentJobs, TickMade
from treadle.schedules.pauses import pausing, unpausing
from treadle.schedules.report import declared_schedules
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.schedules.withdrawal import take_up
from treadle.stores.protocol import Store
from treadle.stores.types import Change, Enqueued, Put


def pause(context: AppContext, name: str) -> None:
    """Stops a schedule's ticks from making jobs."""
    while True:
        versions, unchanged = _find(context, name)
        puts = pausing(list({name: None for each in versions for name in each.pause_names}))
        if versions[0].is_added:  # moving its cursor makes stale any tick that was read before the pause
            unchanged = _moving_to_now(context.store, versions[0]) or unchanged
        if context.store.apply(Change(puts=puts + unchanged)) is not None:
            return


def resume(context: AppContext, name: str) -> None:
    """Ends a schedule's pause. The same write moves its cursor past the ticks that no worker was up to drop."""
    store = context.store
    while True:
        versions, _ = _find(context, name)
        if not (puts := unpausing(store, [name for each in versions for name in each.pause_names])):
            return
        moves = {(put.scope, put.name): put for each in versions for put in _moving_to_now(store, each)}
        if store.apply(Change(puts=[*puts, *moves.values()])) is not None:
            return


def run_now(context: AppContext, name: str, after: str | EllipsisType | None = ...) -> Enqueued:
    """Enqueues a schedule's call, and returns the job. The cursor is left as it is.

    An earlier job is returned instead if `overlap="skip"` waits for it, or if the latest that `run_now` made is not
    `after`. So a request that is sent twice makes one job.
    """
    store = context.store
    while True:
        [schedule, *_], unchanged = _find(context, name)
        recent, now, id = RecentJobs(store, schedule.names, _cursors_job(store, schedule)), store.now(), new_id()
        earlier = None if after in (..., recent.last_manual) else recent.last_manual
        if earlier := earlier or (recent.unfinished(now) if schedule.spec.overlap == "skip" else None):
            return Enqueued(earlier, False)
        jobs = schedule.jobs(store, schedule.current_manifest(store), {id: now})
        puts = recent.adding({id: TickMade.manual(now)}) + unchanged
        if made := store.apply(Change(puts=puts, jobs=jobs)):
            break
    [job] = made
    if job.created:
        context.announce("enqueued", [id])
    else:
        while store.apply(Change(puts=RecentJobs(store, schedule.names).replacing({id: job.id}))) is None:
            pass
        follow(context, {job.id: schedule.name})
    return job


def check_exists(context: AppContext, name: str) -> None:
    """Raises InvalidOption if no schedule has this name."""
    _find(context, name)


def _find(context: AppContext, name: str) -> tuple[list[ScheduledCall], list[Put]]:
    """The schedule of this name, in each version during a deploy, and a write that is stale if it is removed."""
    name = check_name(name, "A schedule's name")
    [text] = context.store.lookup([(ADDED, name)])
    if added := read_added(name, text):
        return [added.schedule], [Put(ADDED, name, text, text)]
    declared = declared_schedules(context)
    if found := [each for each in declared if each.name == name]:
        return found, []
    names = [*(each.name for each in declared), *context.store.records(ADDED)]
    raise InvalidOption(f"There is no schedule named {name!r}.{suggest(name, names)}")


def _cursors_job(store: Store, schedule: ScheduledCall) -> str | None:
    """The job that a cursor of format 1 names."""
    if not schedule.is_added:
        return take_up(schedule, store.lookup(schedule.cursor_keys), store.now()).last_job
    found = read_added(schedule.name, store.lookup([(ADDED, schedule.name)])[0])
    return found.cursor.last_job if found else None


def _moving_to_now(store: Store, schedule: ScheduledCall) -> list[Put]:
    now = store.now()
    if schedule.is_added:
        [text] = store.lookup([(ADDED, schedule.name)])
        if not (found := read_added(schedule.name, text)):
            return []
        moved = replace(found.cursor, passed=max(found.cursor.passed, now))
        return rewrite_added(schedule.name, text, AddedSchedule(found.schedule, moved))
    if not any(copies := store.lookup(schedule.cursor_keys)):
        return []  # no worker has begun it
    cursor = take_up(schedule, copies, now)
    return schedule.rewrite_cursor(copies, replace(cursor, passed=max(cursor.passed, now)))
