"""Real `treadle worker` processes, running workload.py in a folder of their own."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.imports import hide_opentelemetry
from support.waiting import until

from treadle import App, Job

LEASE = 2
PATIENCE = 45  # seconds; only a failing test waits this long
TREADLE = Path(sysconfig.get_path("scripts"), "treadle.exe" if sys.platform == "win32" else "treadle")

on_servers = pytest.mark.parametrize("backend", ["postgres", "redis"], indirect=True)


def is_alive(pid: int) -> bool:
    """A zombie counts as dead: in a container, nothing may ever reap an orphan."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        if Path("/proc/self").exists():
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


class Command:
    """In a session of its own, so that a signal to its group never reaches the tests. Its children end with it."""

    def __init__(self, argv: list[str], folder: Path, output: Path) -> None:
        self._output = output
        environment = {name: value for name, value in os.environ.items() if name not in ("TREADLE_URL", "FORCE_COLOR")}
        with output.open("w") as file:
            self._process = subprocess.Popen(
                argv,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        return self._output.read_text()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def signal(self, number: int, *, group: bool = False) -> None:
        (os.killpg if group else os.kill)(self.pid, number)

    def wait(self) -> int:
        return self._process.wait(PATIENCE)

    def kill(self) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                self.signal(signal.SIGKILL, group=True)
        elif self.is_running:  # treadle.exe only launches Python
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(self.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._process.kill()
        self.wait()


class Fleet:
    def __init__(self, folder: Path, url: str, namespace: str, workload: str = "workload.py") -> None:
        self.folder = folder
        self.commands: list[Command] = []
        (folder / "settings.json").write_text(json.dumps({"store": url, "namespace": namespace}))
        (folder / "log").touch()
        hide_opentelemetry(folder)
        copy = shutil.copy(Path(__file__).with_name(workload), folder / "workload.py")
        self.app: App = runpy.run_path(str(copy))["app"]

    def run(self, *argv: object) -> Command:
        command = Command(list(map(str, argv)), self.folder, self.folder / f"output-{len(self.commands)}")
        self.commands.append(command)
        return command

    def worker(self, *flags: object, target: str = "workload:app", lease: float = LEASE) -> Command:
        return self.run(TREADLE, "worker", target, "--lease", lease, *flags)

    def watched_worker(self, *flags: object, lease: float = LEASE) -> Command:
        """Logs an "error" event for each problem that the worker reports."""
        (self.folder / "watched.py").write_text(
            "from workload import *\napp.on('error', lambda error: log('error', type(error).__name__))\n"
        )
        return self.worker(*flags, target="watched:app", lease=lease)

    def enqueue(self, task: str, *args: object, **options: object) -> Job:
        return self.app.tasks[task].using(**options).enqueue(*args)

    def log(self) -> list[tuple[str, str, int]]:
        return [tuple(json.loads(line)) for line in (self.folder / "log").read_text().split("\n")[:-1]]

    def pids(self, event: str, name: str | None = None) -> list[int]:
        return [pid for *what, pid in self.log() if what[0] == event and name in (None, what[1])]

    def started(self, name: str, times: int = 1) -> int:
        """Waits for that start of the named job, and returns the process that it is in."""
        return until(lambda: self.pids("start", name)[times - 1 :], PATIENCE)[0]

    def release(self, *names_or_pids: object) -> None:
        for each in names_or_pids:
            (self.folder / f"release-{each}").touch()

    def close(self) -> None:
        for command in self.commands:
            command.kill()
            print(f"--- {command.pid}\n{command.output[-4000:]}")
        self.app.close()


def errors(job: Job) -> list[str]:
    return [each.type for each in job.info().errors]


def reach(job: Job, state: str) -> None:
    until(lambda: job.info().state == state, PATIENCE)
