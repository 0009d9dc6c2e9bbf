"""Seeded random workflows, what people do to them, and how they must end. TREADLE_WORKFLOW_ROUNDS makes a run longer.

`workflow_workload.py` follows the programs. The model here uses only the public API and the handlers' logs.
"""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from treadle import App, JobInfo, JobNotFound
from treadle.stores.types import FINISHED

from .workflow_workload import EARLY, LATE, TASKS, Log

ROUNDS = int(os.environ.get("TREADLE_WORKFLOW_ROUNDS", "1"))

# The instructions that call a step's function, and how often each does so if nothing crashes.
CALLS = {"step": 1, "stumble": 2, "own attempts": 3, "caught": 1, "exhausted": 2}
ANSWERS = {"gather": [0, 1], "caught child": "child failed", "wait timeout": "timed out", "gather timeout": "timed out"}
ANSWERS["changed gather"] = ANSWERS["failed child"] = ANSWERS["gather"]
BODY = [*CALLS, "sleep", "gather", "caught child", "wait timeout", "gather timeout", "deploy"]
BODY += ["early", "late"] * 2 + ["undo", "emit"] * 3
WAITS_FOR_A_VALUE = ("early", "late", "deploy")

# By fate: the program's last instructions, the job's last state, and the type of its last error.
FATES = {
    "completes": ([], "completed", None),
    "fails": (["fail"], "failed", "Fail"),
    "is retried": (["fail"], "completed", None),
    "child fails": (["failed child"], "failed", "JobFailed"),
    "child is retried": (["failed child"], "completed", None),
    "wait times out": (["uncaught wait timeout"], "failed", "StepTimeout"),
    "gather times out": (["uncaught gather timeout"], "failed", "StepTimeout"),
    "gather changes": (["changed gather", "deploy"], "failed", "StepError"),
    "cancelled asleep": (["long sleep"], "cancelled", None),
    "cancelled waiting": (["long wait"], "cancelled", None),
    "cancelled gathering": (["long gather"], "cancelled", None),
    "cancelled anywhere": (["long sleep"], "cancelled", None),
    "removed": (["long wait"], None, None),
}
_PLANNED_ERRORS = {"ConnectionError", *(error for _, _, error in FATES.values())}

Problem = tuple[str, str]  # the check that failed, and how


class Workflow:
    """One program, the person who attends to its job, and the checks of its end."""

    def __init__(self, app: App, folder: Path, seed: int) -> None:
        rng = random.Random(seed)
        self.fate = [*FATES, "completes", "cancelled anywhere"][seed % (len(FATES) + 2)]
        ending, self.state, self.error = FATES[self.fate]
        left_out = {"is retried": WAITS_FOR_A_VALUE, "gather changes": ("deploy",)}.get(self.fate, ())
        self.program = rng.choices([kind for kind in BODY if kind not in left_out], k=rng.randint(2, 9)) + ending
        self.kinds = {f"{kind} {number}": kind for number, kind in enumerate(self.program)}
        if self.fate == "child is retried" and self.named("undo"):  # a job whose undo has begun is not revived
            _, self.state, self.error = FATES["child fails"]
        self.app, self.task, self.job = app, rng.choice(["flow", "async_flow"]), app.job(f"workflow-{seed}")
        self.log = Log(folder / f"{self.job.id}.jsonl")
        self.cancel_after = rng.randrange(len(self.program)) if self.fate == "cancelled anywhere" else None
        self.is_started = self.is_over = False
        self.sent: set[str] = set()
        self.problems: list[Problem] = []

    def named(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def attend(self) -> None:
        """Does what is now due from the person. It is safe to repeat if the store was unavailable."""
        if not self.is_started:
            self.log.path.touch()
            self.app.tasks[self.task].using(id=self.job.id).enqueue(self.program, str(self.log.path))
            for name in self.named("early"):
                self._send(EARLY, name)
            self.is_started = True
            return
        if not (info := self._info()) or info.state in FINISHED:
            retry = {"is retried": self._retry, "child is retried": self._retry_child}.get(self.fate)
            self.is_over = retry(info) if retry and info and info.state == "failed" else True
            return
        if self.cancel_after is not None and len(self.log.read("saw")) >= self.cancel_after:
            self.job.cancel()
            return
        for step in info.steps:
            kind = self.kinds.get(step.name, "") if step.state == "waiting" else ""
            if kind == "deploy":
                self.log.write("deployed")
            if kind in ("late", "deploy"):
                self._send(LATE, step.name)
            elif kind.startswith("long"):
                self.job.remove() if self.fate == "removed" else self.job.cancel()

    def _send(self, signal, name: str) -> None:
        if name not in self.sent:
            self.job.send(signal, f"for {name}", id=name)
            self.sent.add(name)
        if self.job.send(signal, f"again for {name}", id=name):
            self.problems.append(("signal", f"the id {name!r} was accepted twice"))

    def _retry(self, info: JobInfo) -> bool:
        """Retries the job once its undo is over. Returns whether there is nothing more to do."""
        if not self.log.read("mended"):
            undoing = [self.app.job(runs[0][0]).info().state for runs in self.log.read("undoing").values()]
            if undoing != ["completed"] * len(self.named("undo")):
                return False
            self.problems += self._check_undo(self.named("undo"))
            if _was_disturbed(info):  # a worker that lost the job may yet write to its log
                self.fate, (_, self.state, self.error) = "fails", FATES["fails"]
                return True
            if undoing:  # the job starts afresh, and so does its log
                self.log.path.write_text("")
            self.log.write("mended")
        elif sum(error.type == "Fail" for error in info.errors) > 1:
            return True
        self.job.retry()
        return False

    def _retry_child(self, info: JobInfo) -> bool:
        """Retries the child that failed the job, once any undo has begun. Returns whether it has."""
        if self.named("undo") and not self.log.read("undoing"):
            return False
        self.log.write("mended", self.named("failed child")[0])
        self.app.job(f"{info.id}.part").retry()
        return True

    def _info(self) -> JobInfo | None:
        try:
            return self.job.info()
        except JobNotFound:
            return None

    def check(self) -> Iterator[Problem]:
        yield from self.problems
        info, saw = self._info(), self.log.read("saw")
        if (state := info and info.state) != self.state or (self.error and info.errors[-1].type != self.error):
            yield "end", f"it is {state}, after {info and [(each.type, each.message) for each in info.errors]}"
            return
        reached = list(self.kinds)[: len(self.program) - (self.state != "completed")]
        if self.fate == "cancelled anywhere":
            reached = reached[: len(saw)]
        if list(saw) != reached:
            yield "end", f"it got through {list(saw)}"
        yield from self._check_answers(info, saw)
        due = [name for name in reached if self.kinds[name] == "undo" and self.state in ("failed", "cancelled")]
        following = list(self.kinds)[len(reached) : len(reached) + 1]
        if self.fate == "cancelled anywhere":  # the handler may have been stopped between an undo and its log line
            due += [name for name in following if name in self.log.read("undoing")]
        yield from self._check_undo(due)
        if info:
            yield from self._check_output(info, reached)
            if not _was_disturbed(info) and self.fate != "cancelled anywhere":
                yield from self._check_calls(info)

    def _check_answers(self, info: JobInfo | None, saw: dict[str, list]) -> Iterator[Problem]:
        """Every run of the handler got the same answer from each instruction, and it is the model's."""
        calls = self.log.read("called")
        for name, answers in saw.items():
            kind = self.kinds[name]
            if kind in ("caught", "exhausted"):
                allowed = [repr(ConnectionError(name))]
                if kind == "exhausted" and (
                    not info or _was_disturbed(info)
                ):  # a crash may have cut its last try short
                    allowed.append("interrupted")
            elif kind in CALLS:
                allowed = calls[name][CALLS[kind] - 1 :]
            else:
                allowed = [f"for {name}" if kind in WAITS_FOR_A_VALUE else ANSWERS.get(kind)]
            if answers[0] not in allowed or answers != answers[:1] * len(answers):
                yield "signal" if kind in WAITS_FOR_A_VALUE else "replay", f"{name!r} gave {answers}"
        if self.state == "completed" and info.result != [answers[0] for answers in saw.values()]:
            yield "replay", f"its result is {info.result}"

    def _check_calls(self, info: JobInfo) -> Iterator[Problem]:
        calls = self.log.read("called")
        for name in self.named(*CALLS):
            if len(calls[name]) != CALLS[self.kinds[name]]:
                yield "calls", f"{name!r} was called {len(calls[name])} times"
        spent = len(self.named("stumble"))  # a step's own attempts spend none of the job's
        if self.state != "cancelled" and "retried" not in self.fate and info.attempt != spent + 1:
            yield "calls", f"it ended at attempt {info.attempt}"

    def _check_undo(self, due: list[str]) -> Iterator[Problem]:
        began, ended = self.log.read("undoing"), self.log.read("undone")
        if list(began) != due[::-1] or list(ended) != due[::-1]:
            yield "undo", f"of {due}, {list(began)} began and {list(ended)} ended"
            return
        for name, runs in began.items():
            if len({id for id, _ in runs}) > 1:
                yield "undo", f"{name!r} ran as several jobs"
        for first, second in pairwise(began):
            if began[second][0][1] < ended[first][0]:
                yield "undo", f"{second!r} began before {first!r} had ended"

    def _check_output(self, info: JobInfo, reached: list[str]) -> Iterator[Problem]:
        output = list(self.job.output())
        values, wanted = [each.value for each in output], [name for name in reached if self.kinds[name] == "emit"]
        firsts = list(dict.fromkeys(values))
        if self.fate == "cancelled anywhere":  # what a stopped or lost run emitted after its last step may be missing
            wanted = self.named("emit")[: len(firsts)]
        if firsts != wanted:
            yield "output", f"it emitted {values}"
        elif not _was_disturbed(info) and "retried" not in self.fate:
            for name in wanted:  # a value comes again only if no step was stored between it and a failure
                rest = self.program[list(self.kinds).index(name) :]
                following = next((kind for kind in rest if kind != "emit"), None)
                if values.count(name) > (
                    CALLS[following] if following in ("stumble", "own attempts", "exhausted") else 1
                ):
                    yield "output", f"it repeated {name!r} in {values}"
        if output and list(self.job.output(after=output[0].cursor)) != output[1:]:
            yield "output", "a reader that resumed saw other values"


def _was_disturbed(info: JobInfo) -> bool:
    """Whether a fault cost the job an attempt, after which a step that was not yet stored runs again."""
    return any(error.type not in _PLANNED_ERRORS for error in info.errors)


class Workflows:
    """Many workflows at once. Call `attend` until it is true, while workers run, and then ask for `problems`."""

    def __init__(self, app: App, folder: Path, seeds: Iterable[int]) -> None:
        self.app, self.all = app, [Workflow(app, folder, seed) for seed in seeds]

    def attend(self, share: float = 1) -> bool:
        """Attends to that share of the workflows. Returns whether all of them, and all their jobs, have ended."""
        for each in self.all[: round(share * len(self.all))]:
            if not each.is_over:
                each.attend()
        return all(each.is_over for each in self.all) and not (
            self._unfinished() or self.app.store.stats().needs_followup
        )

    def _unfinished(self) -> list[str]:
        stats = self.app.store.stats()
        return [
            f"{count} jobs of {lane.task} are {state}"
            for lane in stats.lanes
            for state, count in lane.counts.items()
            if count and lane.task in TASKS and state not in FINISHED
        ]

    def problems(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for each in self.all:
            for check, text in each.check():
                found[f"workflow {check}"].append(f"{each.job.id} ({each.fate}): {text}. It runs {each.program}")
        flagged = self.app.store.sweep(1000, recover=False, prune=False).needs_followup
        # A schedule's jobs never stop coming, so one may have ended just as the workers were stopped.
        unfollowed = [f"{job.id} of {job.task} still needs its follow-up" for job in flagged if job.task != "tick"]
        if unfinished := self._unfinished() + unfollowed:
            found["workflow end"] += unfinished
        return dict(found)

    def disturbed(self) -> int:
        """How many of the jobs lost an attempt to a fault."""
        return sum(_was_disturbed(info) for task in TASKS for info in self.app.tasks[task].jobs)
