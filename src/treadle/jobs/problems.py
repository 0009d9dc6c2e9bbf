"""What is wrong now. The overview, `treadle status` and `treadle health` all show what is worked out here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from treadle.context import AppContext
from treadle.jobs.blockers import explain_seal
from treadle.jobs.failures import FailedJobReader, Failure, Failures, read_failures
from treadle.jobs.lost import Attendance, LostWorker
from treadle.jobs.sharing import read_warnings
from treadle.jobs.stamps import stamp
from treadle.jobs.stats import QueueInfo
from treadle.limits.report import DAMAGED
from treadle.limits.rules import describe_gate
from treadle.limits.stored_limits import rules_by_owner
from treadle.model.times import to_datetime
from treadle.model.words import counted
from treadle.schedules.report import overdue_schedules
from treadle.stores.protocol import Store
from treadle.stores.types import DAMAGED_PREFIX, State

_MAX_GROUPED = 200  # failed jobs, and as many retrying ones
_MAX_GATES = 500
_MAX_OVERDUE = 50
_RECENT = timedelta(hours=1)  # how long a lost worker stays a problem, once it holds no job
_LONG_WAIT = timedelta(minutes=5)  # for a job that could start

Kind = Literal[
    "sealed", "lost_worker", "lost_jobs", "no_worker", "warning", "damaged", "blocked", "overdue", "failed", "retrying",
    "unserved", "misqueued", "slow", "paused", "unread",
]  # fmt: skip


@dataclass(frozen=True)
class Problem:
    """One thing that needs attention, in words, with what it is about."""

    kind: Kind
    title: str
    detail: str
    about: dict[str, str] = field(default_factory=dict)  # a "job", or filters that select its jobs
    at: datetime | None = None  # when the error, or the worker, was last seen
    stamp: str | None = None  # of the job that blocks a key, so that a button acts only on the job as it was read


class Report(NamedTuple):
    """All the problems that a bounded read finds. It has none only if nothing was left unread."""

    problems: list[Problem]  # the most urgent first
    workers: int  # that are sending heartbeats
    lost_jobs: int


def read_problems(
    context: AppContext, queues: Sequence[QueueInfo], warnings: Sequence[str], failed: FailedJobReader
) -> Report:
    """Finds what needs attention, given what `App.queues` and `App.warnings` returned."""
    store = context.store
    attendance = Attendance(store)
    lost_workers, lost_jobs = attendance.lost_workers(), len(attendance.lost_jobs(_count(queues, "running")))
    by_state: dict[Literal["failed", "retrying"], Failures] = {
        "failed": failed.read(store, sum(queue.stats.total_failed for queue in queues), _MAX_GROUPED),
        "retrying": read_failures(store, "retrying", _MAX_GROUPED),
    }
    problems = [
        Problem("sealed", "No job can start", f"That is because {why}.") for why in [explain_seal(store)] if why
    ]
    problems += worker_problems(attendance, lost_workers)
    if lost_jobs > sum(worker.held for worker in lost_workers):
        detail = "The worker is gone. Another takes its jobs back."
        problems.append(Problem("lost_jobs", f"{counted(lost_jobs)} lost", detail, {"state": "running"}))
    if not attendance.present and (pending := lost_jobs + _count(queues, "waiting", "scheduled", "retrying")):
        detail = f"{counted(pending)} cannot go on until one starts."
        problems.append(Problem("no_worker", "No worker is running", detail))
    shared = read_warnings(store) if warnings else []
    problems += [
        Problem("warning", "Two apps may share a name" if each in shared else "The store needs attention", each)
        for each in warnings
    ]
    problems += [
        Problem("damaged", f"Jobs cannot pass {describe_gate(DAMAGED_PREFIX + owner)}", f"{DAMAGED.capitalize()}.")
        for owner, rules in rules_by_owner(store).items()
        if rules is None
    ]
    blocked, unread = _blocked_keys(store, by_state["failed"])
    problems += blocked + schedule_problems(context)
    for state, found in by_state.items():
        problems += [describe_failure(group, state, found.next_before is not None) for group in found.groups]
        if found.next_before is not None:
            detail = f"Only the newest {found.passed + len(found.scanned):,} were read, counting archived ones."
            unread.append(Problem("unread", f"Older {state} jobs may need attention", detail, {"state": state}))
    problems += _queue_problems(queues, attendance) + unread
    return Report(problems, len(attendance.present), lost_jobs)


def worker_problems(attendance: Attendance, lost: Sequence[LostWorker]) -> list[Problem]:
    """The lost workers that still hold jobs, or were lost recently."""
    since = to_datetime(attendance.now) - _RECENT
    return [_describe_lost(worker) for worker in lost if worker.held or worker.seen_at > since]


def schedule_problems(context: AppContext) -> list[Problem]:
    """The schedules that are longest overdue."""
    return [
        Problem("overdue", f"Schedule {each.name} is overdue", f"No worker has made the job that was due at {due}.")
        for each in overdue_schedules(context, _MAX_OVERDUE)
        for due in [f"{each.next_at:%Y-%m-%d %H:%M:%S %Z}"]
    ]


def describe_failure(group: Failure, state: Literal["failed", "retrying"], is_partial: bool) -> Problem:
    """A group of failures in words, with the filters that select exactly its jobs."""
    error = group.error
    title = f"{group.task}: {'at least ' * is_partial}{counted(group.size)} {state}"
    about = {"job": group.latest, "state": state, "task": group.task, "error_group": group.group}
    if error is None:
        return Problem(state, title, "No error was recorded.", about)
    about["error"] = error.type
    detail = error.message[:200] or "It has no message."
    return Problem(state, f"{title} with {error.type[:80]}", detail, about, error.at)


def _describe_lost(worker: LostWorker) -> Problem:
    parts = []
    if worker.held:
        parts.append(f"It holds {counted(worker.held)}, which a live worker takes back once the lease has run out.")
    if worker.recovered:
        parts.append(f"Other workers took back {counted(worker.recovered)}.")
    title, about = f"Worker {worker.host} (pid {worker.pid}) was lost", {"state": "running"} if worker.held else {}
    return Problem("lost_worker", title, " ".join(parts) or "It held no job.", about, worker.seen_at)


def _blocked_keys(store: Store, failed: Failures) -> tuple[list[Problem], list[Problem]]:
    """The ordered gates with a failed job in front, and a problem that says so if there may be others.

    It starts from the failed jobs, so no number of healthy backlogs hides one.
    """
    names = failed.gates
    gates = store.gates(names[:_MAX_GATES]) if names else []
    stamps: dict[str | None, str] = {job.id: stamp(job) for job in failed.scanned}
    unread = []
    if failed.next_before is not None or names[_MAX_GATES:]:
        fullest = store.gates(None, _MAX_GATES)
        gates += fullest
        fronts = [gate.first for gate in fullest if gate.first and gate.first not in stamps]
        stamps |= {id: stamp(job) for id, job in store.get(fronts, payloads=False).items() if job.state == "failed"}
        if len(fullest) == _MAX_GATES:
            detail = f"Only the {_MAX_GATES} longest backlogs and the keys of the newest failed jobs were read."
            unread.append(Problem("unread", "More keys may be blocked", detail))
    blocked = {gate.name: gate for gate in gates if gate.first in stamps}
    return [
        Problem(
            "blocked",
            f"A failed job blocks {describe_gate(gate.name)}",
            f"It is in front{f' of {counted(gate.parked)}' if gate.parked else ''}. "
            "Retry it, or cancel it to let the rest go on.",
            {"job": gate.first or ""},
            stamp=stamps[gate.first],
        )
        for gate in sorted(blocked.values(), key=lambda gate: (-gate.parked, gate.name))
    ], unread


def _queue_problems(queues: Sequence[QueueInfo], attendance: Attendance) -> list[Problem]:
    runnable = {task for worker in attendance.present for task in worker.tasks}
    problems = []
    for queue in queues:
        for task in queue.unserved:
            about = {"state": "ready", "queue": queue.name, "task": task}
            title = f"No worker takes {task} from queue {queue.name}"
            if task in runnable:
                detail = "Start a worker for this queue, or move the jobs to one that is served."
                problems.append(Problem("misqueued", title, detail, about))
            else:
                problems.append(Problem("unserved", title, "No live worker has this task. Start one that does.", about))
        if queue.stats.oldest_startable > _LONG_WAIT and not queue.unserved:
            minutes = queue.stats.oldest_startable // timedelta(minutes=1)
            detail = (
                f"At least {counted(queue.stats.startable)} could start, and the oldest has waited {minutes:,} min. "
                "Add workers, or give them more slots."
            )
            about = {"state": "ready", "queue": queue.name}
            problems.append(Problem("slow", f"Jobs in queue {queue.name} wait for a slot", detail, about))
    for queue in queues:
        if queue.paused:
            detail = f"It holds {counted(queue.stats.counts['ready'], 'ready job')}."
            problems.append(Problem("paused", f"Queue {queue.name} is paused", detail, {"queue": queue.name}))
    return problems


def _count(queues: Sequence[QueueInfo], *states: State) -> int:
    return sum(queue.stats.counts[state] for queue in queues for state in states)
