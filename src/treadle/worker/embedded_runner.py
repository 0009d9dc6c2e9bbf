"""The runner of an embedded worker."""

from treadle.jobs.outcomes import StopReason
from treadle.worker.executor import AttemptKey
from treadle.worker.runner import Runner
from treadle.worker.settings import STOP_PATIENCE


class EmbeddedRunner(Runner):
    """A runner with no supervisor to kill a hung handler. It warns of each, since the worker is then a slot short."""

    def stop(self, key: AttemptKey, reason: StopReason) -> None:
        attempt = self.find_attempt(key)
        if attempt and not attempt.stop_reason and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.call_later, STOP_PATIENCE, self._warn_if_running, key)
        super().stop(key, reason)

    def _warn_if_running(self, key: AttemptKey) -> None:
        if self.find_attempt(key):
            job_id, _ = key
            self.context.logger.warning(
                "Job %s did not stop, and keeps its slot until its handler returns. Only `treadle worker` can kill it.",
                job_id,
            )
