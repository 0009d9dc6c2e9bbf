"""Tells other processes to look at the database now, and not at their next poll.

On Linux, a subscription binds one of a few abstract sockets, which leave no file behind and vanish with their process.
A notification is empty, so one that is lost or forged costs only a poll's delay or a needless read.
"""

import hashlib
import socket
import sys
import time
from contextlib import suppress

_SLOTS = 4  # subscriptions past this many only poll
_SKIP_SECONDS = (
    0.25  # seconds for which an empty slot is passed over; a subscription that takes it meanwhile only polls
)


class WakeSocket:
    """The sockets on which the processes that share one database and namespace notify each other."""

    def __init__(self, name: str) -> None:
        digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
        self._addresses = [f"\0treadle-{digest}-{slot}" for slot in range(_SLOTS)]
        self._sender: socket.socket | None = None
        self._bound, self._try_all_at = self._addresses, 0.0

    def notify(self) -> None:
        """Sends a notification to every bound socket, without blocking."""
        if sys.platform != "linux":
            return
        if (now := time.monotonic()) >= self._try_all_at:
            self._bound, self._try_all_at = self._addresses, now + _SKIP_SECONDS
        for address in self._bound:
            try:
                self._sender = self._sender or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
                self._sender.sendto(b"", address)
            except ConnectionRefusedError:
                self._bound = [each for each in self._bound if each != address]
            except OSError:  # the receiver's buffer is full of notifications already
                continue

    def bind(self) -> socket.socket | None:
        """Returns a socket that receives notifications, or None if no slot is free."""
        if sys.platform != "linux":
            return None
        for address in self._addresses:
            receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with suppress(OSError):
                receiver.bind(address)
                self._try_all_at = 0
                return receiver
            receiver.close()
        return None

    def __del__(self) -> None:
        if self._sender:
            self._sender.close()
