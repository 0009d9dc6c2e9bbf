"""What an integration can do as `treadle worker` starts and stops."""

from typing import TypedDict


class WorkerDefaults(TypedDict, total=False):
    """Values for the options of `treadle worker` that its command line leaves out."""

    concurrency: int
    grace: float  # seconds, or infinity
    isolated: int
    max_jobs: int
    max_memory: int  # bytes


class WorkerHooks:
    """The moments in the life of `treadle worker`, in order. Each method does nothing until a subclass overrides it.

    An embedded worker and the test kit call none of them, since their process belongs to the user.
    """

    def loaded(self, log_level: str | None) -> None:
        """In every process, on its main thread: the app is imported, and Treadle has yet to set up logging."""

    def defaults(self) -> WorkerDefaults:
        """In the supervisor: the options that the integration's own settings ask for."""
        return {}

    def starting(self) -> None:
        """In the supervisor: logging is set up, and no child has started."""

    def ready(self) -> None:
        """In the supervisor, on a thread of its own: the worker has begun to claim."""

    def child_starting(self) -> None:
        """In a child, on its main thread, before the lifespan."""

    def stopping(self) -> None:
        """In the supervisor, on its main thread: a signal has asked for a graceful stop."""

    def child_stopped(self) -> None:
        """In a child that was not killed, on its main thread, after the lifespan."""

    def stopped(self) -> None:
        """In the supervisor, on its main thread: the run is over."""
