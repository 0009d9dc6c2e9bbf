"""What runs in a child process: handlers, at its supervisor's word."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path

from treadle.client.hub import Hub
from treadle.model.records import Claim, Outcome, Progress
from treadle.worker.crew import Confirm, Key
from treadle.worker.loop import run_on_own_loop
from treadle.worker.runner import Runner, open_runner
from treadle.worker.signals import STOP_SIGNALS, hold_stop_signals, kill_group
from treadle.worker.supervised.pipe import Pipe


def child_main(load: Callable[[], Hub], connection: Connection, concurrency: int, max_memory: int | None) -> None:
    for each in STOP_SIGNALS:
        # It is for the supervisor to act on these. SIG_IGN would pass to handlers' subprocesses.
        signal.signal(each, lambda *_: None)
    hold_stop_signals(False)
    _end_with_supervisor()
    # A subprocess that kept the pipe open would hide this process's death.
    with suppress(OSError):
        os.set_inheritable(connection.fileno(), False)
    hub = load()
    run_on_own_loop(_Child(Pipe(connection), max_memory).serve(hub, concurrency))
    hub.store.close()


def _end_with_supervisor() -> None:
    """Its lease dies with the supervisor, so its jobs will soon run elsewhere."""
    supervisor = parent_process()
    assert supervisor
    if sys.platform != "win32":
        # In a group of its own, handlers' subprocesses are spared a Ctrl-C, and are killed along with it.
        os.setsid()
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the group when this pipe closes, even while a handler holds the GIL.
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        supervisor.join()
        kill_group(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, name="treadle-orphan", daemon=True).start()


class _Child:
    def __init__(self, pipe: Pipe, max_memory: int | None) -> None:
        self._pipe = pipe
        self._max_memory = max_memory
        self._confirms: dict[Key, Confirm] = {}

    async def serve(self, hub: Hub, concurrency: int) -> None:
        async with open_runner(hub, self, concurrency, Runner) as runner:
            told_to_quit = asyncio.Event()
            threading.Thread(target=self._obey, args=[runner, told_to_quit], name="treadle-orders", daemon=True).start()
            self._pipe.send("ready")
            await told_to_quit.wait()

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        if confirm:
            self._confirms[outcome[:2]] = confirm
        if self._max_memory and _resident_bytes() > self._max_memory:
            self._pipe.send("heavy")
        self._pipe.send("finished", (tuple(outcome), confirm is not None))

    def progressed(self, progress: Progress) -> None:
        self._pipe.send("progressed", progress)

    def timing(self, key: Key, timeout: float) -> None:
        self._pipe.send_now("timing", (key, timeout))

    def completing(self, key: Key) -> None:
        self._pipe.send_now("completing", key)

    def _obey(self, runner: Runner, told_to_quit: asyncio.Event) -> None:
        for messages in self._pipe.receive():
            for kind, body in messages:
                match kind:
                    case "start":
                        runner.start(list(map(Claim._make, body[0])), body[1])
                    case "stop":
                        runner.stop(*body)
                    case "settled":
                        self._confirms.pop(body[0])(*body)
                    case "ping":
                        self._pipe.send("pong", runner.on_loop_now())
                    case "quit":
                        runner.loop.call_soon_threadsafe(told_to_quit.set)
                        return


def _resident_bytes() -> int:
    if sys.platform == "linux":  # its peak figure would include the supervisor's, from before the exec
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
