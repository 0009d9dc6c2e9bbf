"""Tells other processes to look at the database now, and not at their next poll.

On Linux, a listener binds one of a few abstract sockets, which leave no file behind and vanish with their process.
A ring carries nothing, so one that is lost or forged costs only a poll's delay or a needless look.
"""

import hashlib
import socket
import sys
import time
from contextlib import suppress

_SLOTS = 4  # listeners past this many only poll
_ABSENCE = 0.25  # seconds for which an empty slot is passed over; a listener that takes it meanwhile only polls


class Bell:
    def __init__(self, name: str) -> None:
        digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
        self._addresses = [f"\0treadle-{digest}-{slot}" for slot in range(_SLOTS)] if sys.platform == "linux" else []
        self._ringer: socket.socket | None = None
        self._answering, self._try_all_at = self._addresses, 0.0

    def ring(self) -> None:
        if (now := time.monotonic()) >= self._try_all_at:
            self._answering, self._try_all_at = self._addresses, now + _ABSENCE
        for address in self._answering:
            try:
                self._ringer = self._ringer or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                self._ringer.sendto(b"", socket.MSG_DONTWAIT, address)
            except ConnectionRefusedError:
                self._answering = [each for each in self._answering if each != address]
            except OSError:  # they have rings waiting
                continue

    def ear(self) -> socket.socket | None:
        """A socket that receives the rings, if one is to be had."""
        for address in self._addresses:
            ear = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with suppress(OSError):
                ear.bind(address)
                self._try_all_at = 0
                return ear
            ear.close()
        return None

    def __del__(self) -> None:
        if self._ringer:
            self._ringer.close()
