"""What runs in a child process: the handlers of the jobs that its supervisor sends."""

import asyncio
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from multiprocessing.process import BaseProcess

from treadle.context import AppContext
from treadle.jobs.attempt import Notice
from treadle.stores.protocol import PoolingStore
from treadle.stores.types import to_claim
from treadle.worker.loop import run_on_own_loop
from treadle.worker.processes.async_job_reader import AsyncJobReader
from treadle.worker.processes.import_threads import exit_despite_import_threads
from treadle.worker.processes.isolated_runner import IsolatedRunner
from treadle.worker.processes.main_thread import MainThread
from treadle.worker.processes.messages import LendAnswered, Ping, Pong, Quit, Ready, Retaken, Settled, Start, Stop
from treadle.worker.processes.outcome_sender import OutcomeSender
from treadle.worker.processes.output import flush_output
from treadle.worker.processes.pipe import Pipe, keep_from_subprocesses
from treadle.worker.processes.timed_jobs import TimedJobs
from treadle.worker.runner import Runner, open_runner
from treadle.worker.running_loop import outside_the_loop, separate_greenlets
from treadle.worker.signals import hold_stop_signals, ignore_stop_signals, kill_group
from treadle.worker.threads import start_thread


def child_main(
    load: Callable[[], AppContext],
    end: socket.socket,
    async_end: socket.socket,
    timed_jobs: object,
    concurrency: int,
    max_memory: int | None,
    isolated: bool,
) -> None:
    """Loads the app, and runs jobs until it is told to quit. `async_end` brings the jobs for the event loop."""
    supervisor = multiprocessing.parent_process()
    assert supervisor
    _end_with(supervisor)
    _set_up_process()
    ends = [end, async_end]
    keep_from_subprocesses(ends)
    ignore_stop_signals()
    hold_stop_signals(False)
    context = load()
    ignore_stop_signals()  # again, in case the import set handlers
    # No thread starts before the import, since gevent can patch only a process that has no other.
    start_thread("treadle-supervisor-watch", partial(_watch, supervisor))
    separate_greenlets()
    exit_despite_import_threads(lambda: 0)
    # gevent may have replaced the class since the sockets were made, and then the old one would block every greenlet.
    ends[:] = end, async_end = socket.socket(fileno=end.detach()), socket.socket(fileno=async_end.detach())
    main_thread = MainThread() if isolated else None
    make_runner = partial(IsolatedRunner, main_thread) if main_thread else Runner
    for hooks in context.worker_hooks:
        hooks.child_starting()
    if isinstance(store := context.store, PoolingStore):
        store.keep_no_connection()  # only handlers use it, and an idle worker may have many children
    with _lifespan_outside_the_loop(context):
        serving = _serve(context, make_runner, Pipe(end), async_end, TimedJobs(timed_jobs), concurrency, max_memory)
        if main_thread:
            main_thread.run(serving)
        else:
            with outside_the_loop():
                run_on_own_loop(serving, concurrency)
    for hooks in context.worker_hooks:
        hooks.child_stopped()
    context.store.close()


def _set_up_process() -> None:
    # A spawned process is set to spawn its own, and would refuse the app's `set_start_method`.
    multiprocessing.set_start_method(None, force=True)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # multiprocessing replaces only `sys.stdin`, which subprocesses do not use


@contextmanager
def _lifespan_outside_the_loop(context: AppContext) -> Iterator[None]:
    """Enters a sync lifespan before the loop runs, if the app has isolated tasks. Playwright refuses a running loop."""
    with ExitStack() as stack:
        if context.lifespan and any(each.isolated for each in context.definitions.values()):
            lifespan = context.lifespan()
            if not isinstance(lifespan, AbstractAsyncContextManager):
                lifespan = nullcontext(stack.enter_context(lifespan))
            context.lifespan = lambda: lifespan
        yield


def _end_with(supervisor: BaseProcess) -> None:
    """Sees that this process dies if its supervisor does, since the lease goes too and the jobs will run elsewhere."""
    if sys.platform != "win32":
        # In a group of its own, handlers' subprocesses are spared a Ctrl-C, and are killed along with it.
        os.setsid()
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the group when this pipe closes, even while a handler holds the GIL.
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _watch(supervisor: BaseProcess) -> None:
    """Ends this process with its supervisor, where the kernel does not."""
    supervisor.join()
    kill_group(os.getpid())
    os._exit(1)


async def _serve(
    context: AppContext,
    make_runner: Callable[..., Runner],
    pipe: Pipe,
    async_end: socket.socket,
    timed_jobs: TimedJobs,
    concurrency: int,
    max_memory: int | None,
) -> None:
    sender, told_to_quit = OutcomeSender(pipe, timed_jobs, max_memory), asyncio.Event()
    async with open_runner(context, sender, concurrency, make_runner) as runner:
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
                    start_thread("treadle-flush", flush_output)  # a kill may follow, and would lose half a line
                case Settled(key, state):
                    sender.settled(key, state)
                case LendAnswered(key, answer):
                    sender.lend_answered(key, answer)
                case Retaken(key):
                    sender.retaken(key)
                case Notice():
                    sender.noticed(message)
                case Ping():
                    pipe.send(Pong(runner.on_loop_now()))
                case Quit():
                    runner.loop.call_soon_threadsafe(told_to_quit.set)
                    return
    except Exception as error:
        runner.context.logger.error("Treadle met a fault", exc_info=error)
        os._exit(1)  # a child that read no more commands would strand its jobs
