"""Actions on many jobs: which jobs an action may take, and a count that the action then keeps to."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.filters import Conditions
from treadle.jobs.moves import apply_move
from treadle.jobs.outcomes import read_errors
from treadle.jobs.updates import UpdateRule
from treadle.model.names import check_name
from treadle.model.times import Micros, to_moment
from treadle.stores.types import FINISHED, Patch, State, StoredJob

Advance = Callable[[int], object]

_REQUEUES = "retry", "move"  # these go oldest first, and spare completed jobs unless asked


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

    def count(self, *, unchanged_since: Micros | None = None) -> Counter[State]:
        """Counts, by state, the jobs that the action would change. `run` then takes only those, as they are now.

        `unchanged_since` is for a count that another process showed at that time: it leaves out what has changed since.
        """
        rule, now, states = self._rule(), self._context.store.now(), Counter[State]()
        self._counted = []
        for page in self._matching():
            jobs = [job for job in page if rule(job)]
            if unchanged_since is not None:
                jobs = [job for job in jobs if _changed_at(job, now) < unchanged_since]
            states.update(job.state for job in jobs)
            self._counted.append(json.dumps({job.id: _stage(job) for job in jobs}, separators=(",", ":")))
        return states

    def run(self, advance: Advance = lambda done: None) -> int:
        """Changes the counted jobs, or with no count, those that exist now. Returns how many it changed."""
        if self._counted is None and self._name in _REQUEUES:
            self.count()  # a store lists the newest first, and jobs that are requeued together must keep their order
        rule, changed = self._rule(), 0
        if self._counted is None:
            for page in self._matching():
                changed += self._apply(rule, page, {job.id: job.seq for job in page}, lambda job: job.seq)
                advance(len(page))
            return changed
        step = -1 if self._name in _REQUEUES else 1
        for stages in filter(None, map(json.loads, self._counted[::step])):
            ids = list(stages)[::step]
            found = self._context.store.get(ids, payloads=False)
            changed += self._apply(rule, [found[id] for id in ids if id in found], stages, _stage)
            advance(len(ids))
        return changed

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

    def _apply(
        self, rule: UpdateRule, jobs: Sequence[StoredJob], seen: dict[str, object], see: Callable[[StoredJob], object]
    ) -> int:
        """Applies the rule to each job that still matches, and for which `see` still gives what was seen."""

        def if_unchanged(job: StoredJob) -> Patch | None:
            return rule(job) if see(job) == seen[job.id] and self._conditions.still_matches(job) else None

        return apply_move(self._context, jobs, if_unchanged, self._queue)


def _stage(job: StoredJob) -> list[object]:
    """What tells a job from a later one with its id, and from itself once it has started, finished or been retried.

    A job that only falls due stays at its stage, or a slow answer would spare it from being cancelled.
    """
    state = job.state if job.state == "running" or job.state in FINISHED else ""
    return [job.seq, state, job.finished_at or job.started_at]


def _changed_at(job: StoredJob, now: Micros) -> Micros:
    """When the job was last enqueued, made ready, started or finished, or had an error."""
    ready_at = job.run_at if job.state == "ready" and job.run_at <= now else 0
    errors: Iterable[Micros] = (to_moment(last.at, "An error's time") for last in read_errors(job.errors)[-1:])
    return max(job.enqueued_at, ready_at, job.started_at or 0, job.finished_at or 0, *errors)
