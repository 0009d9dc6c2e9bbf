"""Holds the producers' and handlers' logs to the guarantees. The store is asked only what it ended up with."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from .actors import Fault
from .journal import History, Run
from .remains import Remains
from .rules import PERIOD, POOL, RATE

# A cut, a dropped reply or a frozen child must cost no lease, so they excuse only a handler's own error.
_COSTS_A_LEASE = {"kill child", "kill supervisor", "freeze supervisor", "stall", "migrate"}
_CLOCK_SLACK = 0.05  # between the store's clock and the logs'


class Checker:
    def __init__(self, history: History, faults: list[Fault], remains: Remains, lease: float) -> None:
        self._history, self._faults, self._remains, self._lease = history, faults, remains, lease
        self.reruns = 0
        # The run whose result was stored. Its token held to the end, and so did its permits and its place.
        self.recorded = {
            id: run
            for id, job in remains.jobs.items()
            for run in history.runs.get(id, ())
            if str(run.stamp) == job.result
        }

    def problems(self) -> dict[str, list[str]]:
        checks = {
            "lost": self._lost(),
            "outcome": self._outcomes(),
            "rerun": self._reruns(),
            "limit": self._limits(),
            "order": self._order(),
            "schedule": self._schedules(),
            "value": self._values(),
            "effect": self._effects(),
            "left over": self._left_over(),
        }
        return {name: found for name, check in checks.items() if (found := list(check))}

    def _lost(self) -> Iterator[str]:
        for each in self._history.accepted:
            if each.id not in self._remains.jobs:
                yield f"{each.task} {each.id} was accepted, and is not stored"
            elif each.id not in self._history.runs:
                yield f"{each.task} {each.id} was accepted, and never ran"

    def _outcomes(self) -> Iterator[str]:
        for id, job in self._remains.jobs.items():
            run, runs = self.recorded.get(id), self._history.runs.get(id, [])
            if job.state in ("failed", "cancelled"):
                yield f"{job.task} {id} is {job.state}"
            elif job.state == "completed" and (run is None or run.attempt != runs[-1].attempt):
                yield f"{job.task} {id} has the result {job.result}, which is not its last attempt's: {runs}"

    def _reruns(self) -> Iterator[str]:
        # An enqueue that a deduped job absorbed may have come long after the fault that struck that job.
        sent = {each.id: each.sent for each in self._history.accepted if each.created}
        for id, runs in self._history.runs.items():
            # An attempt that left no line was claimed by a worker that was struck before it could begin.
            if runs[0].attempt > 1 and not self._struck(None, sent.get(id, 0), runs[0].began):
                yield f"{id} began at a later attempt, with no fault: {runs}"
            for run, following in pairwise(runs):
                if run.attempt == following.attempt:
                    if run.how != "waits" and not self._crashed(run, following.began):
                        yield f"{id} ran one attempt twice: {runs}"
                elif run.how != "Planned":
                    self.reruns += 1
                    # The attempt that follows a wait has the same number, and may have left no line.
                    if not self._struck(None if run.how == "waits" else run, run.began, following.began):
                        yield f"{id} ran again, with no fault: {run}, then {following}"

    def _struck(self, run: Run | None, since: float, until: float) -> bool:
        """Whether a fault hit the run's own process, its supervisor or the whole store. With no run, any process."""
        raised = run is not None and run.how in ("OperationalError", "StoreUnavailable", "ConnectionTimeout")
        return any(
            fault.began <= until
            and min(since, until) <= fault.ended + self._lease
            and (run is None or fault.pid in (None, run.pid, run.supervisor))
            and (raised or fault.pid is None or fault.kind in _COSTS_A_LEASE)
            for fault in self._faults
        )

    def _crashed(self, run: Run, until: float) -> bool:
        """Whether a rerun's process was killed. Of the crashes that a job shares, only the first spends an attempt."""
        kinds = {fault.kind for fault in self._faults if fault.pid == run.pid and fault.began <= until}
        # A supervisor kills a frozen child to stop one of its jobs, and that costs the others no attempt.
        was_given_up = "freeze child" in kinds and run.pid in self._history.given_up
        return was_given_up or (run.attempt > 1 and "kill child" in kinds)

    def _limits(self) -> Iterator[str]:
        most = {"limited": POOL, "deduped": 1}
        changes: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
        for run in self.recorded.values():
            if run.task in most and run.ended:
                changes[run.task, run.note] += [(run.began, 1), (run.ended, -1)]
        for (task, key), moments in changes.items():
            running = 0
            for at, change in sorted(moments):
                if (running := running + change) > most[task]:
                    yield f"{running} {task} jobs of key {key} ran at once, at {at}"
        # A rate counts claims, which a frozen worker's handlers follow by any length of time.
        starts = sorted(job.started_at for job in self._remains.jobs.values() if job.task == "rated" and job.started_at)
        for first, last in zip(starts, starts[RATE:], strict=False):
            if last - first < round(PERIOD * 1e6):
                yield f"{RATE + 1} rated jobs started within {last - first} microseconds"

    def _order(self) -> Iterator[str]:
        lines = defaultdict(list)
        for each in self._history.accepted:
            if each.task == "ordered":
                lines[each.note].append(each.id)
        for ids in lines.values():
            for ahead, behind in pairwise(ids):
                ended = run.ended if (run := self.recorded.get(ahead)) else None
                if any(ended is None or each.began < ended for each in self._history.runs.get(behind, ())):
                    yield f"{behind} began before {ahead} had ended"

    def _schedules(self) -> Iterator[str]:
        ticks: dict[str, str] = {}
        for id, runs in self._history.runs.items():
            for run in runs:
                if run.task == "delayed" and run.began < float(run.note) - _CLOCK_SLACK:
                    yield f"{id} began early: {run}"
                if run.task == "tick" and ticks.setdefault(run.note, id) != id:
                    yield f"the tick at {run.note} made two jobs"

    def _values(self) -> Iterator[str]:
        jobs = self._remains.jobs
        for each in self._history.accepted:
            wanted = each.note
            if each.task == "join":
                wanted = ",".join(str(jobs[id].result) for id in each.note.split(",") if id in jobs)
            for run in self._history.runs.get(each.id, ()):
                if (run.task, run.note) != (each.task, wanted):
                    yield f"{each.task} {each.id} was sent {wanted}: {run}"
        for id, values in self._history.step_values.items():
            if len(values) > 1:
                yield f"a step of {id} returned each of {values}"

    def _effects(self) -> Iterator[str]:
        booked = defaultdict(list)
        for id, stamp in self._remains.ledger:
            booked[id].append(str(stamp))
        for id, job in self._remains.jobs.items():
            if job.task == "book" and booked[id] != ([job.result] if job.state == "completed" else []):
                yield f"{id} is {job.state} with {job.result}, and the ledger has {booked[id]}"

    def _left_over(self) -> Iterator[str]:
        yield from (str(gate) for gate in self._remains.gates if gate.held or gate.parked or gate.first)
        yield from (f"dedupe key {key}" for key in self._remains.taken_keys)
        for id, job in self._remains.jobs.items():
            if job.state not in ("completed", "failed", "cancelled") and job.task != "tick":
                yield f"{job.task} {id} is {job.state}"
