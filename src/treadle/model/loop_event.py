"""A way for any thread to end a coroutine's wait, in fewer turns of the loop than `asyncio.wait` takes."""

import asyncio
from contextlib import suppress


class LoopEvent:
    """An event for the coroutine that made it. Once set, it stays so."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_set = False
        self._pause: asyncio.Future[None] | None = None

    def set(self) -> None:
        """Ends the wait. Any thread may call this."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._set_on_loop)

    async def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether it has been set."""
        if not self._is_set:
            self._pause = self._loop.create_future()
            timer = self._loop.call_later(seconds, self._end_pause)
            try:
                await self._pause
            finally:
                timer.cancel()
        return self._is_set

    def _set_on_loop(self) -> None:
        self._is_set = True
        self._end_pause()

    def _end_pause(self) -> None:
        if self._pause and not self._pause.done():
            self._pause.set_result(None)
