"""A child process as its supervisor sees it."""

import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import compress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Literal, NamedTuple

from treadle.context import AppContext
from treadle.jobs import outcomes
from treadle.jobs.outcomes import StopReason
from treadle.jobs.spec import read_spec
from treadle.stores.types import SECOND, Claim, Micros, Outcome
from treadle.worker.executor import AttemptKey, BatchMembers, key_of
from treadle.worker.processes.child_main import child_main
from treadle.worker.processes.messages import Ping, Start, Stop
from treadle.worker.processes.pipe import NonBlockingPipe, for_child
from treadle.worker.processes.timed_jobs import TimedJobs
from treadle.worker.settings import STOP_PATIENCE
from treadle.worker.signals import hold_stop_signals, kill_group
from treadle.worker.suspects import Group, crash_outcomes

# A retired child finishes its jobs and gets no more. A quitting one has none left, and has been told to exit.
Phase = Literal["starting", "serving", "retired", "quitting", "killed"]

_FROZEN_AFTER = 3.0  # seconds


@dataclass(frozen=True)
class ChildSettings:
    """What every child of a supervisor is started with."""

    load: Callable[[], AppContext]  # imports the app in a child, so it must pickle
    max_jobs: int | None = None
    max_memory: int | None = None  # bytes


class _StopAsked(NamedTuple):
    """Why and when a job was asked to stop."""

    reason: StopReason
    at: float


class _BatchMember(NamedTuple):
    """A job that runs in the batch of another."""

    leader: AttemptKey
    claim: Claim


class Child:
    """Starts one child process, and tracks the jobs that it has. The pool's lock guards all of its fields."""

    def __init__(self, settings: ChildSettings, slots: int, most_jobs: int, *, isolated: bool) -> None:
        spawn = multiprocessing.get_context("spawn")
        (ours, theirs), (our_async_end, their_async_end) = _socket_pair(), _socket_pair()
        theirs, their_async_end = for_child(theirs), for_child(their_async_end)
        memory = TimedJobs.new_memory(spawn, most_jobs)
        self._timed_jobs = TimedJobs(memory)
        arguments = settings.load, theirs, their_async_end, memory, slots, settings.max_memory, isolated
        self.process = spawn.Process(target=child_main, args=arguments, name="treadle-child")
        _start(self.process)
        theirs.close()
        their_async_end.close()
        self.pipe = NonBlockingPipe(ours)
        self._async_pipe = NonBlockingPipe(our_async_end)
        self._slots = slots
        self._max_jobs = settings.max_jobs
        self.group: Group | None = None  # of its latest job, if it was started on demand
        self.phase: Phase = "starting"
        self.since = time.monotonic()  # of the phase
        self.jobs: dict[AttemptKey, Claim] = {}  # all but batch members
        self.lent: set[AttemptKey] = set()  # those of `jobs` that have lent their slots
        self.used_at = self.since  # when it became ready, or a job of a group last left it
        self._members: dict[AttemptKey, _BatchMember] = {}
        self._jobs_given = 0
        self.unconfirmed = 0  # outcomes for which it has yet to be sent `Settled`
        self.completing: set[AttemptKey] = set()
        self.deadlines: dict[AttemptKey, float] = {}
        self.stopping: dict[AttemptKey, _StopAsked] = {}
        self.pinged_at: float | None = None  # while a ping has no answer
        self._on_loop: AttemptKey | None = None  # the job that the latest pong named
        self._on_loop_since = 0.0

    def enter(self, phase: Phase) -> None:
        """Moves to another phase."""
        self.phase, self.since = phase, time.monotonic()
        self.used_at = self.since

    def room(self) -> int:
        """How many more jobs it can take now."""
        if self.phase != "serving":
            return 0
        room = max(self._slots - len(self.jobs) + len(self.lent), 0)
        return room if self._max_jobs is None else min(room, self._max_jobs - self._jobs_given)

    def retire(self) -> None:
        """Sees that it gets no more jobs."""
        if self.phase == "serving":
            self.enter("retired")

    def give(self, claims: list[Claim], members: BatchMembers, loop_tasks: Container[str]) -> None:
        """Sends it jobs. Those of `loop_tasks` go down the pipe that its event loop reads."""
        on_loop = [claim[:] for claim in claims if claim.task in loop_tasks]
        if on_loop:
            self._async_pipe.send(Start(on_loop, members))
        if len(on_loop) < len(claims):
            self.pipe.send(Start([claim[:] for claim in claims if claim.task not in loop_tasks], members))
        self.jobs.update(zip(map(key_of, claims), claims, strict=True))
        self._jobs_given += len(claims)
        for leader, batch in members.items():
            self._members.update({key_of(claim): _BatchMember(leader, claim) for claim in batch})
            self._jobs_given += len(batch)
        if self._max_jobs and self._jobs_given >= self._max_jobs:
            self.retire()

    def take_back(self, reported: list[Outcome]) -> list[Outcome]:
        """Forgets the jobs that have ended, and returns the outcomes of those that it had."""
        keys = list(map(key_of, reported))
        if self.deadlines or self.stopping or self.completing or self.lent:
            for key in (self.deadlines.keys() | self.stopping.keys()).intersection(keys):
                self.deadlines.pop(key, None)
                self.stopping.pop(key, None)
            self.completing.difference_update(keys)
            self.lent.difference_update(keys)
        if self.group:
            self.used_at = time.monotonic()
        return list(compress(reported, [self.jobs.pop(key, None) or self._members.pop(key, None) for key in keys]))

    def ask_to_stop(self, key: AttemptKey, reason: StopReason) -> None:
        """Asks a job to stop, once."""
        if key not in self.stopping and not (reason == "lost" and key in self.completing):
            self.stopping[key] = _StopAsked(reason, time.monotonic())
            self.pipe.send(Stop(key, reason))

    def stop_timed_out(self) -> None:
        """Asks each job that is past its timeout to stop. Its time counts from the first call that finds it begun."""
        begun, now = self._timed_jobs.begun(self.jobs.keys() - self.deadlines.keys()), time.monotonic()
        self.deadlines.update({key: now + self._timeout_of(key) for key in begun})
        for key in [key for key, deadline in self.deadlines.items() if deadline <= now]:
            self.ask_to_stop(key, "timeout")

    def _timeout_of(self, key: AttemptKey) -> float:
        """The seconds that a job has, or the shortest such time in its batch."""
        claims = [self.jobs[key], *(claim for leader, claim in self._members.values() if leader == key)]
        return min(filter(None, (read_spec(claim.spec).timeout for claim in claims))) / SECOND

    def overdue(self) -> list[AttemptKey]:
        """The jobs that were asked to stop, have had their time to, and still run."""
        now = time.monotonic()
        return [key for key, asked in self.stopping.items() if now - asked.at >= STOP_PATIENCE]

    def ping(self) -> None:
        """Asks for a sign of life, unless the last ping is still unanswered."""
        if self.pinged_at is None:
            self.pinged_at = time.monotonic()
            self.pipe.send(Ping())

    def pong(self, on_loop: AttemptKey | None) -> None:
        """Notes the answer to a ping."""
        self.pinged_at = None
        if on_loop != self._on_loop:
            self._on_loop, self._on_loop_since = on_loop, time.monotonic()

    def is_silent(self, seconds: float = STOP_PATIENCE / 2) -> bool:
        """Whether a ping has gone unanswered for this long."""
        return self.pinged_at is not None and time.monotonic() - self.pinged_at >= seconds

    def holds_gil(self) -> bool:
        """Whether it has been silent for so long that a handler must be holding the GIL."""
        return self.is_silent(_FROZEN_AFTER)

    def loop_blocker(self) -> AttemptKey | None:
        """The job that every pong has found on the event loop for some seconds, if any."""
        return self._on_loop if time.monotonic() - self._on_loop_since >= _FROZEN_AFTER else None

    def kill(self) -> None:
        """Kills the process, and those that its handlers started."""
        self.enter("killed")
        self.kill_subprocesses()
        self.process.kill()

    def close_pipes(self) -> None:
        """Closes the supervisor's ends of both pipes."""
        self.pipe.close()
        self._async_pipe.close()

    def kill_subprocesses(self) -> None:
        """Kills its process group, which has the processes that its handlers started."""
        if self.process.pid:
            kill_group(self.process.pid)

    def abandon_jobs(self, now: Micros) -> list[tuple[Claim, Outcome]]:
        """Gives up the jobs that it held when it ended, and returns each with its outcome."""
        held = [*self._members.values(), *self.jobs.items()]
        self._members, self.jobs, self.lent = {}, {}, set()
        if self.phase != "killed":
            claims = [claim for _, claim in held]
            return list(zip(claims, crash_outcomes(claims, now, self.cause_of_death), strict=True))
        return [
            (claim, outcomes.stopped(claim, now, self.stopping[key].reason))
            if key in self.stopping
            else (claim, outcomes.caught_in_kill(claim, now))
            for key, claim in held
        ]

    @property
    def cause_of_death(self) -> str:
        """How the process ended, as the rest of a sentence."""
        code = self.process.exitcode or 0
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    if sys.platform == "win32":  # there the pair is TCP, which would hold back small messages
        for end in pair:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def _start(process: BaseProcess) -> None:
    """Starts it with the stop signals held, or one sent to the group would kill it before it has set its handlers."""
    if sys.platform != "win32":
        resource_tracker.ensure_running()  # its own first start would release them
    hold_stop_signals(True)
    try:
        process.start()
    finally:
        hold_stop_signals(False)
