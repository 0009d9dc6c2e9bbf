"""A child's reports to its supervisor."""

import queue
from collections.abc import Callable, Sequence

from treadle.jobs.attempt import Notice
from treadle.stores.types import Outcome, Progress, State
from treadle.worker.executor import AttemptKey, Confirm, Loan, LoanAnswer, key_of
from treadle.worker.processes.messages import AskForNotices, Completing, Finished, Lend, OverMemory, Progressed, Retake
from treadle.worker.processes.pipe import Pipe
from treadle.worker.processes.timed_jobs import TimedJobs
from treadle.worker.threads import start_thread


class OutcomeSender:
    """A child's `OutcomeSink`. Its thread gets the GIL when handlers let go of it, and sends all that is queued."""

    def __init__(self, pipe: Pipe, timed_jobs: TimedJobs, max_memory: int | None) -> None:
        self._timed_jobs = timed_jobs
        self._has_timed = False
        self._pipe = pipe
        self._is_over_memory = _memory_check(max_memory) if max_memory else None
        self._confirms: dict[AttemptKey, Confirm] = {}
        self._on_answer: dict[AttemptKey, Callable[[LoanAnswer], object]] = {}
        self._on_slot: dict[AttemptKey, Callable[[], object]] = {}
        self._on_notice: dict[str, Callable[[Notice], object]] = {}  # by job id
        self._queued: queue.SimpleQueue[Outcome | Progress] = queue.SimpleQueue()
        start_thread("treadle-outcomes", self._send_queued)

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        if confirm:
            self._confirms[key_of(outcome)] = confirm
        self._queued.put(outcome)

    def progressed(self, progress: Progress) -> None:
        self._queued.put(progress)

    def timing(self, key: AttemptKey) -> None:
        self._has_timed = True
        self._timed_jobs.add(key)

    def completing(self, key: AttemptKey) -> None:
        """Sends at once, so that the supervisor knows before the job leaves it."""
        self._pipe.send(Completing(key))

    def lend(self, loan: Loan, on_answer: Callable[[LoanAnswer], object]) -> None:
        self._on_answer[loan.key] = on_answer
        self._pipe.send(Lend(loan))

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        self._on_slot[key] = on_slot
        self._pipe.send(Retake(key))

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        self._on_notice.update(dict.fromkeys(ids, on_notice))
        self._pipe.send(AskForNotices(ids))

    def noticed(self, notice: Notice) -> None:
        """Passes on one of the supervisor's answers to `ask_for_notices`."""
        self._on_notice.pop(notice.id)(notice)

    def lend_answered(self, key: AttemptKey, answer: LoanAnswer) -> None:
        """Passes on the supervisor's answer to `lend`."""
        self._on_answer.pop(key)(answer)

    def retaken(self, key: AttemptKey) -> None:
        """Passes on the supervisor's answer to `retake`."""
        self._on_slot.pop(key)()

    def settled(self, key: AttemptKey, state: State | None) -> None:
        """Calls the `confirm` that came with this outcome."""
        self._confirms.pop(key)(key, state)

    def _send_queued(self) -> None:
        take = self._queued.get
        while True:
            reports = [take()]
            reports += [take() for _ in range(self._queued.qsize())]
            outcomes = [each for each in reports if type(each) is Outcome]
            if len(outcomes) < len(reports):
                self._pipe.send(Progressed([each for each in reports if type(each) is Progress]))
            if outcomes:
                if self._has_timed:
                    self._timed_jobs.discard(map(key_of, outcomes))
                if self._is_over_memory and self._is_over_memory():
                    self._pipe.send(OverMemory())
                to_confirm = (
                    {key for key in map(key_of, outcomes) if key in self._confirms} if self._confirms else set()
                )
                self._pipe.send(Finished([outcome[:] for outcome in outcomes], to_confirm))


def _memory_check(most: int) -> Callable[[], bool]:
    """Returns a test of whether this process has more than `most` bytes resident."""
    import psutil  # here, so that a child with no limit starts sooner

    process = psutil.Process()
    return lambda: process.memory_info().rss > most
