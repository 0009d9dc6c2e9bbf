"""What runs in a child process: the handlers of the jobs that its supervisor sends."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import parent_process

from treadle.context import AppContext
from treadle.stores.types import to_claim
from treadle.worker.loop import run_on_own_loop
from treadle.worker.processes.async_job_reader import AsyncJobReader
from treadle.worker.processes.messages import LendAnswered, Ping, Pong, Quit, Ready, Retaken, Settled, Start, Stop
from treadle.worker.processes.outcome_sender import OutcomeSender
from treadle.worker.processes.pipe import Pipe
from treadle.worker.runner import Runner, open_runner
from treadle.worker.signals import STOP_SIGNALS, hold_stop_signals, kill_group
from treadle.worker.threads import start_thread


def child_main(
    load: Callable[[], AppContext],
    end: socket.socket,
    async_end: socket.socket,
    concurrency: int,
    max_memory: int | None,
    isolated: bool,
) -> None:
    """Loads the app, and runs jobs until it is told to quit. `async_end` brings the jobs for the event loop."""
    for each in STOP_SIGNALS:
        # It is for the supervisor to act on these. SIG_IGN would pass to handlers' subprocesses.
        signal.signal(each, lambda *_: None)
    hold_stop_signals(False)
    _end_with_supervisor()
    end.set_inheritable(False)  # a subprocess that kept it open would hide this process's death
    async_end.set_inheritable(False)
    context = load()
    run_on_own_loop(_serve(context, Pipe(end), async_end, concurrency, max_memory), concurrency)
    context.store.close()


def _end_with_supervisor() -> None:
    """Sees that this process dies if its supervisor does, since the lease goes too and the jobs will run elsewhere."""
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

    start_thread("treadle-supervisor-watch", watch)


async def _serve(
    context: AppContext, pipe: Pipe, async_end: socket.socket, concurrency: int, max_memory: int | None
) -> None:
    sender, told_to_quit = OutcomeSender(pipe, max_memory), asyncio.Event()
    async with open_runner(context, sender, concurrency, Runner) as runner:
        transport, async_jobs = await runner.loop.connect_accepted_socket(partial(AsyncJobReader, runner), async_end)
        start_thread("treadle-commands", partial(_read_commands, pipe, runner, async_jobs, sender, told_to_quit))
        pipe.send(Ready())
        await told_to_quit.wait()
        transport.close()


def _read_commands(
    pipe: Pipe, runner: Runner, async_jobs: AsyncJobReader, sender: OutcomeSender, told_to_quit: asyncio.Event
) -> None:
    try:
        for message in pipe.receive():
            match message:
                case Start(claims, members):
                    runner.start(list(map(to_claim, claims)), members)
                case Stop(key, reason):
                    async_jobs.stop(key, reason)
                case Settled(key, state):
                    sender.settled(key, state)
                case LendAnswered(key, answer):
                    sender.lend_answered(key, answer)
                case Retaken(key):
                    sender.retaken(key)
                case Ping():
                    pipe.send(Pong(runner.on_loop_now()))
                case Quit():
                    runner.loop.call_soon_threadsafe(told_to_quit.set)
                    return
    except Exception as error:
        runner.context.logger.error("Treadle met a fault", exc_info=error)
        os._exit(1)  # a child that read no more commands would strand its jobs
