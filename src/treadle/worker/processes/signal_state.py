"""Undoing what a job does to its process's signals."""

import asyncio
import signal
import sys


class SignalState:
    """The signal handlers, the mask and the idle timers at one moment. Only the main thread may use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # A handler that C code has set reads as None, and cannot be set again.
        self._handlers = {
            each: found for each in signal.valid_signals() if (found := signal.getsignal(each)) is not None
        }
        if sys.platform != "win32":
            timers = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
            self._idle_timers = [each for each in timers if not any(signal.getitimer(each))]
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

    def restore(self) -> None:
        """Cancels the alarms that have been set since, and puts the handlers and the mask back."""
        if sys.platform != "win32":
            for timer in self._idle_timers:
                signal.setitimer(timer, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        for each, handler in self._handlers.items():
            if signal.getsignal(each) != handler:
                if sys.platform != "win32" and not callable(handler):
                    self._loop.remove_signal_handler(each)  # in case the job set it through the loop
                signal.signal(each, handler)
