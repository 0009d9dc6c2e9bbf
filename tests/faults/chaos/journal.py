"""The logs that producers and handlers keep of what they did, on a clock that all processes share."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Journal:
    """A file for each process, and unbuffered, so that a kill loses at most the line being written."""

    def __init__(self, folder: Path, role: str) -> None:
        path = folder / f"{role}-{os.getpid()}-{os.getppid()}.log"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, *lines: str) -> None:
        os.write(self._file, ("\n".join(lines) + "\n").encode())


def lines(path: Path) -> Iterator[list[str]]:
    with path.open() as file:
        yield from (line.split() for line in file if line.endswith("\n"))


class Accepted(NamedTuple):
    id: str
    task: str
    created: bool
    sent: float
    note: str


@dataclass(slots=True)
class Run:
    """One call of a handler. It returns its `stamp`, so a stored result names the run that it came from."""

    task: str
    attempt: int
    stamp: int  # when it began, in nanoseconds
    note: str
    queue: str
    pid: int
    supervisor: int
    ended: float | None = None
    how: str = "vanished"  # or "returned", "waits", "Planned", or the name of another exception

    @property
    def began(self) -> float:
        return self.stamp / 1e9


@dataclass
class History:
    accepted: list[Accepted] = field(default_factory=list)  # in the order sent
    runs: dict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))  # by job, in the order claimed
    step_values: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    given_up: set[int] = field(default_factory=set)  # children that a supervisor ended because a job did not stop


def read(folder: Path) -> History:
    history = History()
    for path in folder.glob("producer*.log"):
        history.accepted += (
            Accepted(id, task, created == "True", float(sent), note) for id, task, created, sent, note in lines(path)
        )
    history.accepted.sort(key=lambda each: each.sent)
    for path in folder.glob("handler-*.log"):
        pid, supervisor = map(int, path.stem.split("-")[1:])
        under_way: dict[tuple[str, str], Run] = {}
        for event, id, stamp, *rest in lines(path):
            if event == "start":
                under_way[id, stamp] = run = Run(rest[0], int(rest[1]), int(stamp), rest[2], rest[3], pid, supervisor)
                history.runs[id].append(run)
            elif event == "end":
                run = under_way[id, stamp]
                run.ended, run.how = float(rest[0]), rest[1]
            else:
                history.step_values[id].add(stamp)
    for path in folder.glob("worker*.out"):
        history.given_up.update(map(int, re.findall(r"did not stop, so process (\d+) will end", path.read_text())))
    for runs in history.runs.values():
        runs.sort(key=lambda run: (run.attempt, run.stamp))
    return history
