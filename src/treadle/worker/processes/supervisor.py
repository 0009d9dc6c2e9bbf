"""The main process of `treadle worker`."""

from math import inf

from treadle.context import AppContext
from treadle.worker.processes.child import ChildSettings
from treadle.worker.processes.pool import Pool
from treadle.worker.run import StopCondition, WorkerRun
from treadle.worker.settings import WorkerSettings
from treadle.worker.signals import wait_with_signals
from treadle.worker.threads import run_in_thread, start_thread


def supervise(context: AppContext, worker: WorkerSettings, settings: ChildSettings, *, until_empty: bool) -> bool:
    """Runs a worker on a pool of children. Returns whether it ended gracefully, and not by a second signal."""
    for hooks in context.worker_hooks:
        hooks.starting()
    run = WorkerRun(context, worker, StopCondition(until_empty))
    pool = Pool(context, run.dispatcher, worker, settings)
    graceful = True

    def on_signal(count: int) -> None:
        nonlocal graceful
        if count == 1:
            grace = "as long as they need" if worker.grace == inf else f"{worker.grace:g} s"
            context.logger.info("Stopping. Running jobs have %s to finish; signal again to stop at once.", grace)
            run.stop()
            for hooks in context.worker_hooks:
                hooks.stopping()
        else:
            graceful = False
            run.abort()
            pool.kill_all()

    def announce_ready() -> None:
        run.started.wait()
        for hooks in context.worker_hooks:
            hooks.ready()

    def run_pool() -> None:
        finished = run_in_thread("treadle-run", lambda: run.run(pool))
        finished.add_done_callback(lambda _: pool.close())
        try:
            pool.supervise(lambda: run.is_stopping)
        except BaseException:
            run.abort()
            pool.kill_all()
            raise
        finally:
            finished.result()

    if context.worker_hooks:
        start_thread("treadle-ready", announce_ready)
    wait_with_signals(run_in_thread("treadle-pool", run_pool), on_signal)
    for hooks in context.worker_hooks:
        hooks.stopped()
    return graceful
