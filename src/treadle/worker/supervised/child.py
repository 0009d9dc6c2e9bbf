"""A child process as its supervisor sees it. The pool's lock guards all of it."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from typing import Literal

from treadle.client.hub import Hub
from treadle.model import outcomes
from treadle.model.outcomes import StopReason
from treadle.model.records import Claim, Micros, Outcome
from treadle.worker.crew import Key
from treadle.worker.settings import STOP_PATIENCE
from treadle.worker.supervised.child_main import child_main
from treadle.worker.supervised.pipe import Pipe

Phase = Literal["starting", "serving", "retired", "quitting", "killed"]

_FROZEN_AFTER = 3.0  # seconds with no answer from its event loop


class Child:
    def __init__(self, load: Callable[[], Hub], slots: int, max_memory: int | None, *, solitary: bool) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.process = context.Process(target=child_main, args=(load, theirs, slots, max_memory), name="treadle-child")
        self.process.start()
        theirs.close()
        self.pipe = Pipe(ours)
        self.slots = slots
        self.solitary = solitary  # it runs suspects, one at a time
        self.phase: Phase = "starting"
        self.since = time.monotonic()  # of the phase
        self.jobs: dict[Key, Claim] = {}
        self.jobs_given = 0
        self.unconfirmed = 0
        self.completing: set[Key] = set()
        self.deadlines: dict[Key, float] = {}
        self.asked: dict[Key, tuple[StopReason, float]] = {}  # to stop: why, and when
        self.pinged_at: float | None = None

    def enter(self, phase: Phase) -> None:
        self.phase, self.since = phase, time.monotonic()

    def retire(self) -> None:
        if self.phase == "serving":
            self.enter("retired")

    def give(self, claims: list[Claim]) -> None:
        self.jobs.update({claim[:2]: claim for claim in claims})
        self.jobs_given += len(claims)
        self.pipe.send("start", list(map(tuple, claims)))

    def take_back(self, key: Key) -> bool:
        self.deadlines.pop(key, None)
        self.asked.pop(key, None)
        self.completing.discard(key)
        return self.jobs.pop(key, None) is not None

    def ask_to_stop(self, key: Key, reason: StopReason) -> None:
        if key not in self.asked and not (reason == "lost" and key in self.completing):
            self.asked[key] = reason, time.monotonic()
            self.pipe.send("stop", (key, reason))

    def stubborn(self) -> list[Key]:
        """The jobs that were asked to stop, and have had their time to."""
        now = time.monotonic()
        for key in [key for key, deadline in self.deadlines.items() if deadline <= now]:
            self.ask_to_stop(key, "timeout")
        return [key for key, (_, asked_at) in self.asked.items() if now - asked_at >= STOP_PATIENCE]

    def is_frozen(self) -> bool:
        """Whether a handler has blocked its loop or its GIL, so that waiting for its other jobs is useless."""
        if self.pinged_at is None:
            self.pinged_at = time.monotonic()
            self.pipe.send("ping")
        return time.monotonic() - self.pinged_at >= _FROZEN_AFTER

    def kill(self) -> None:
        self.enter("killed")
        self.process.kill()

    def orphans(self, now: Micros) -> list[Outcome]:
        """The outcomes of the jobs that it held when it ended."""
        if self.phase != "killed":
            return [outcomes.crashed(claim, now, f"Its process {self.cause_of_death}.") for claim in self.jobs.values()]
        # One that merely shared the process goes back as in a shutdown.
        reasons: dict[Key, StopReason] = {key: reason for key, (reason, _) in self.asked.items()}
        return [outcomes.stopped(claim, now, reasons.get(key, "shutdown")) for key, claim in self.jobs.items()]

    @property
    def cause_of_death(self) -> str:
        code = self.process.exitcode or 0
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
