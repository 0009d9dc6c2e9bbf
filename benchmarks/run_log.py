"""Which jobs ran and when, in memory that the handlers share with the benchmark."""

import mmap
import time
from pathlib import Path

BYTES_A_JOB = 17  # two times and a count


class RunLog:
    """Has a place for each job's number. Times are `time.monotonic`, one clock for all of a machine's processes."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self.jobs = jobs = len(memory) // BYTES_A_JOB
        self.starts = memory[: 8 * jobs].cast("d")
        self.ends = memory[8 * jobs : 16 * jobs].cast("d")
        self._runs = memory[16 * jobs :]

    @classmethod
    def create(cls, path: Path, jobs: int) -> "RunLog":
        """Makes the file, for jobs numbered from 0."""
        path.write_bytes(bytes(BYTES_A_JOB * jobs))
        return cls(path)

    def record(self, number: int, started: float = 0) -> int:
        """Notes that a job's handler is ending, and returns a result for it."""
        self.ends[number] = now = time.monotonic()
        self.starts[number] = started or now
        self._runs[number] += 1
        return number + 1

    def seconds(self) -> float:
        """Returns the time from the first handler's start to the last one's end."""
        return max(self.ends) - min(self.starts)

    def count(self, runs: int) -> int:
        """Returns how many jobs have run just that many times."""
        return self._runs.tobytes().count(runs)
