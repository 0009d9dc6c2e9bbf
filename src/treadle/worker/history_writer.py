"""The thread that writes a worker's part of the tasks' history, so that none of it delays a claim."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.context import AppContext
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.model.errors import IncompatibleStore, StoreSealed, StoreUnavailable
from treadle.worker.threads import start_thread

_INTERVAL = 2.0


class HistoryWriter:
    """Writes a recorder's counts every two seconds, and when it is closed."""

    def __init__(self, context: AppContext, recorder: HistoryRecorder) -> None:
        self._context = context
        self._recorder = recorder
        self._closing = threading.Event()
        self._thread = start_thread("treadle-history", self._run)

    def close(self, timeout: float) -> None:
        """Has the thread write what is left, and waits up to `timeout` for that."""
        self._closing.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL):
            with self._reporting():
                self._recorder.write()
        with self._reporting():
            self._recorder.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (StoreUnavailable, StoreSealed, IncompatibleStore):
            pass  # the claim thread reports these, and the recorder keeps its counts
        except Exception as error:
            self._context.report(error)
