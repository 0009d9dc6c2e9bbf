"""Worker processes for the benchmarks, and the CPU that they use."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from run_log import RunLog

PATIENCE = 60


class Failed(Exception):
    """A measure gave no figure. The text says why."""


class Workers:
    """Worker processes that run in a folder, and log to a file there."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._folder = folder
        self._environment = os.environ | environment | {"PYTHONPATH": str(Path(__file__).parent.absolute())}
        self._supervisors: list[subprocess.Popen[bytes]] = []

    def start(self, command: list[str]) -> None:
        """Starts one more worker."""
        with (self._folder / "workers.log").open("ab") as log:
            self._supervisors.append(
                subprocess.Popen(command, cwd=self._folder, env=self._environment, stdout=log, stderr=log)
            )

    def wait_until(self, condition: Callable[[], object], what: str, every: float = 0.01) -> None:
        """Polls the condition. Raises `Failed` if a worker exits first, or it takes too long."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or any(each.poll() is not None for each in self._supervisors):
                raise Failed(f"Gave up waiting for {what}.\n{(self._folder / 'workers.log').read_text()[-3000:]}")
            time.sleep(every)

    def wait_for_all(self, log: RunLog) -> None:
        """Waits until each of the log's jobs has run. Raises `Failed` if any ran twice."""
        self.wait_until(lambda: not log.count(0), f"all {log.jobs} jobs to run")
        if repeated := log.jobs - log.count(1):
            raise Failed(f"{repeated} of {log.jobs} jobs ran more than once.")

    def are_idle(self) -> bool:
        """Watches them for a moment, and says whether they used under a fifth of a core."""
        before = sum(cpu_seconds(self.pids()).values())
        time.sleep(0.2)
        return sum(cpu_seconds(self.pids()).values()) - before < 0.04

    def pids(self) -> set[int]:
        """Returns the ids of the supervisors and their children."""
        pids = {each.pid for each in self._supervisors}
        for pid in pids.copy():
            with suppress(psutil.NoSuchProcess):
                pids |= descendants(pid)
        return pids

    def kill(self) -> None:
        """Ends them all at once, since their store is thrown away."""
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for each in self._supervisors:
            each.wait()


@contextmanager
def running(folder: Path, environment: dict[str, str], command: list[str], count: int = 1) -> Iterator[Workers]:
    """Runs that many workers."""
    workers = Workers(folder, environment)
    try:
        for _ in range(count):
            workers.start(command)
        yield workers
    finally:
        workers.kill()


def treadle_worker(*arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name("treadle")), "worker", *arguments]


def descendants(pid: int) -> set[int]:
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """Reads Linux's CPU clock of each process. psutil counts in steps of 10 ms, too coarse for a short drain."""
    seconds = {}
    for pid in pids:
        with suppress(OSError):
            seconds[pid] = time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    return seconds
