"""Actions on many jobs: which jobs an action may take, and a count that the action then keeps to."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.filters import PAGE, Conditions
from treadle.jobs.moves import apply_move
from treadle.jobs.stamps import stamp
from treadle.jobs.updates import UpdateRule
from treadle.model.names import check_name
from treadle.model.words import counted
from treadle.stores.types import FINISHED, Patch, State, StoredJob

Advance = Callable[[int], object]
See = Callable[[StoredJob], object]  # gives what must stay the same, for an action to change the job

_REQUEUES = "retry", "move"  # these go oldest first, and spare completed jobs unless asked
_DONE = {
    "retry": "Retried",
    "move": "Moved",
    "cancel": "Cancelled",
    "fail": "Failed",
    "archive": "Archived",
    "remove": "Removed",
}


class Slice(NamedTuple):
    """A bounded part of a count."""

    pages: list[dict[str, str]]  # the stamps, by id, of the jobs that the action would change; the newest first
    total: int  # of the jobs in `pages`
    read: int  # how many jobs it looked at
    before: int | None  # where the next slice begins, or None at the end


class BulkAction:
    """One action on the jobs that meet some conditions. `queue` is for "retry" and "move", and `reason` for "fail"."""

    def __init__(
        self, context: AppContext, conditions: Conditions, name: str, *, queue: str | None = None, reason: str = ""
    ) -> None:
        self._context = context
        self._conditions = conditions
        self._name = name
        self._queue = None if queue is None else check_name(queue, "The queue")
        self._reason = str(reason)
        self._spared = ("completed",) if name in _REQUEUES and conditions.selection.states is None else ()
        self._counted: list[str] | None = None  # JSON for each page, which is a fraction of the size of its objects
        self._step = -1 if name in _REQUEUES else 1
        self.stopping = 0  # of the jobs that it changed, those that were running, and so were only asked to stop

    def count(self) -> Counter[State]:
        """Counts, by state, the jobs that the action would change. `run` then takes only those, as they are now."""
        return self._count(stamp)

    def count_slice(self, before: int | None, within: int) -> Slice:
        """Counts among about `within` jobs, for a caller that keeps the stamps and gives them to `run_on`."""
        conditions, rule, read = self._conditions, self._rule(), 0
        stamps: list[tuple[str, str]] = []
        onward = None
        for page in conditions.pages(self._context.store, before, payloads=conditions.reads_args, size=PAGE):
            stamps += [(job.id, stamp(job)) for job in page if conditions.passes(job) and rule(job)]
            if (read := read + len(page)) >= within:
                onward = page[-1].seq
                break
        pages = [dict(stamps[start : start + PAGE]) for start in range(0, len(stamps), PAGE)]
        return Slice(pages, len(stamps), read, onward)

    def run(self, advance: Advance = lambda done: None) -> int:
        """Changes the counted jobs, or with no count, those that exist now. Returns how many it changed."""
        see: See = stamp
        if self._counted is None and self._name in _REQUEUES:
            # A store lists the newest first, and jobs that are requeued together must keep their order.
            self._count(see := _stage)
        rule, changed = self._rule(), 0
        if self._counted is None:
            for page in self._matching():
                changed += self._apply(rule, page, {job.id: job.seq for job in page}, lambda job: job.seq)
                advance(len(page))
            return changed
        for seen in filter(None, map(json.loads, self._counted[:: self._step])):
            changed += self._apply_to_seen(rule, seen, see)
            advance(len(seen))
        return changed

    def run_on(self, pages: Sequence[Mapping[str, str]]) -> int:
        """Changes those of the jobs, given by id and newest first, that still have these stamps. Returns how many."""
        rule = self._rule()
        return sum(self._apply_to_seen(rule, stamps, stamp) for stamps in pages[:: self._step])

    def _count(self, see: See) -> Counter[State]:
        rule, states = self._rule(), Counter[State]()
        self._counted = []
        for page in self._matching():
            jobs = [job for job in page if rule(job)]
            states.update(job.state for job in jobs)
            self._counted.append(json.dumps({job.id: see(job) for job in jobs}, separators=(",", ":")))
        return states

    def _matching(self) -> Iterator[list[StoredJob]]:
        return self._conditions.matching(self._context.store)

    def _rule(self) -> UpdateRule:
        now = self._context.store.now()
        rules: dict[str, UpdateRule] = {
            "retry": partial(controls.retry, now=now, queue=self._queue),
            "move": partial(controls.move, queue=self._queue or ""),
            "cancel": controls.cancel,
            "fail": partial(controls.fail, reason=self._reason, now=now),
            "archive": controls.archive,
            "remove": controls.remove,
        }
        rule = rules[self._name]
        return lambda job: None if job.state in self._spared else rule(job)

    def _apply_to_seen(self, rule: UpdateRule, seen: Mapping[str, object], see: See) -> int:
        ids = list(seen)[:: self._step]
        found = self._context.store.get(ids, payloads=False)
        return self._apply(rule, [found[id] for id in ids if id in found], seen, see)

    def _apply(self, rule: UpdateRule, jobs: Sequence[StoredJob], seen: Mapping[str, object], see: See) -> int:
        """Applies the rule to each job that still matches, and for which `see` still gives what was seen."""
        is_asked: dict[str, bool] = {}  # a stale write has the rule decide again, and the last decision lands

        def if_unchanged(job: StoredJob) -> Patch | None:
            patch = rule(job) if see(job) == seen[job.id] and self._conditions.still_matches(job) else None
            is_asked[job.id] = patch is not None and job.state == "running"
            return patch

        changed = apply_move(self._context, jobs, if_unchanged, self._queue)
        self.stopping += min(sum(is_asked.values()), changed)
        return changed


def describe_done(name: str, changed: int, stopping: int) -> str:
    """Says what an action did. `stopping` of the changed jobs still run, so it does not claim that they have ended."""
    ended = changed - stopping
    done = f"{_DONE[name]} {counted(ended)}."
    if not stopping:
        return done
    asked = f"Asked {counted(stopping, 'running job')} to stop."
    return f"{done} {asked}" if ended else asked


def _stage(job: StoredJob) -> list[object]:
    """A looser `stamp`, for a count that nobody saw: any change between states that have not run leaves it the same."""
    state = job.state if job.state == "running" or job.state in FINISHED else ""
    return [job.seq, state, job.finished_at or job.started_at]
