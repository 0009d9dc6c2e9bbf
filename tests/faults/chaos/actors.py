"""Workers and producers as real processes, and what can be done to them."""

import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from support.servers import Proxy

from .plan import Step
from .sites import PATIENCE, Site


class Fault(NamedTuple):
    """One that really struck."""

    kind: str
    pid: int | None  # None is everyone
    began: float
    ended: float


class Actor:
    """One process at a time, with a proxy of its own, so that a fault has one known victim."""

    def __init__(self, argv: list[str], environment: Mapping[str, str], output: Path, site: Site) -> None:
        self._argv, self._output, self._site = argv, output, site
        self._proxy = Proxy(site.url) if site.takes_proxy else None
        self._environment = {**environment, "CHAOS_URL": self._proxy.url if self._proxy else site.url}
        self._start()

    def _start(self) -> None:
        with self._output.open("a") as output:
            self.process = subprocess.Popen(
                self._argv,
                cwd=self._output.parent,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def close(self) -> None:
        self.process.kill()  # its children die with it
        self.process.wait()
        if self._proxy:
            self._proxy.close()

    def stop(self) -> None:
        """Asks it to shut down, as a deploy does, and waits."""
        self.process.terminate()
        self.process.wait(PATIENCE)

    def child(self, but: int = 0) -> int | None:
        """Waits for one that has loaded the workload."""
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            for path in self._output.parent.glob(f"handler-*-{self.process.pid}.log"):
                with suppress(psutil.NoSuchProcess):
                    child = psutil.Process(int(path.stem.split("-")[1]))
                    if child.pid != but and child.ppid() == self.process.pid and child.status() != psutil.STATUS_ZOMBIE:
                        return int(child.pid)
            time.sleep(0.05)
        return None

    def suffer(self, step: Step, lease: float) -> Fault | None:
        """None if there was nothing to strike."""
        pid = self.child() if step.kind.endswith("child") else self.process.pid
        if pid is None or self.process.poll() is not None:
            return None
        began, seconds, everyone = time.monotonic(), step.leases * lease, False
        try:
            if step.kind.startswith("kill"):
                self._kill(pid)
            elif step.kind.startswith("freeze"):
                everyone = self._freeze(pid, seconds)
            elif not self._disturb(step.kind, seconds):
                return None
        except psutil.NoSuchProcess:
            return None
        return Fault(step.kind, None if everyone else pid, began, time.monotonic())

    def _kill(self, pid: int) -> None:
        psutil.Process(pid).kill()
        if pid == self.process.pid:
            self.process.wait()
            self._start()
        elif self.child(but=pid) is None and self._output.read_text().endswith("as it started.\n"):
            self._start()  # a supervisor gives up if its first child dies before it is ready

    def _freeze(self, pid: int, seconds: float) -> bool:
        """Returns whether that locked the store."""
        victim, thaw_at = psutil.Process(pid), time.monotonic() + seconds
        victim.send_signal(signal.SIGSTOP)
        try:
            locked = self._site.is_locked()
            time.sleep(max(0, thaw_at - time.monotonic()))
            return locked
        finally:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGCONT)

    def _disturb(self, kind: str, seconds: float) -> bool:
        assert self._proxy
        if kind == "drop reply":
            if self._proxy.drop_reply().wait(3):
                return True
            self._proxy.drop_reply(request="\0disarmed\0")
            return False
        if kind == "stall":
            with self._proxy.silence():
                time.sleep(seconds)
        self._proxy.cut()
        return True
