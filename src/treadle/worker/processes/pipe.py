"""The socket that carries messages between a supervisor and a child.

Each message is its length and then its pickle. Only Treadle's own values are pickled: a job's payload stays JSON text.
"""

import os
import pickle
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from treadle.worker.processes.messages import Message
from treadle.worker.threads import start_thread

_PlainSocket = socket.socket
_LENGTH_BYTES = 8
_KINDS = get_args(Message)  # a message's class travels as its index here, since pickling a class is slow
_READ_BYTES = 1 << 18
if sys.platform == "linux":
    _DONT_WAIT = socket.MSG_DONTWAIT
else:
    _DONT_WAIT = 0  # Windows has no such flag, and macOS may ignore it


def for_child(end: socket.socket) -> socket.socket:
    """Turns a socket into one that multiprocessing can pass to a child, even if gevent has replaced the class."""
    return _PlainSocket(fileno=end.detach())


def keep_from_subprocesses(ends: list[socket.socket]) -> None:
    """Sees that no subprocess or fork keeps the sockets in this list open, which would hide this process's death."""

    def close() -> None:
        while ends:
            os.close(ends.pop().detach())

    for end in ends:
        end.set_inheritable(False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=close)


class Decoder:
    """Turns the bytes that are read from a pipe back into messages."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(_READ_BYTES))  # the caller reads into this
        self._unread = bytearray()

    def decode(self, count: int) -> Iterator[Message]:
        """Takes the first `count` bytes of `buffer`, and yields each message that is now whole."""
        unread = self._unread
        unread += self.buffer[:count]
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            kind, *fields = pickle.loads(memoryview(unread)[_LENGTH_BYTES:end])
            del unread[:end]
            yield _KINDS[kind](*fields)


class Pipe:
    """One end of a pipe. Any thread may send, and one receives."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the user's code has set
        self._end = end
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        """Writes a message, or drops it if the other process has ended."""
        data = pickle.dumps((_KINDS.index(type(message)), *message))
        with self._lock:
            self._write(len(data).to_bytes(_LENGTH_BYTES) + data)

    def receive(self) -> Iterator[Message]:
        """Yields messages until the other process ends."""
        decoder = Decoder()
        with suppress(OSError):
            while count := self._end.recv_into(decoder.buffer):
                yield from decoder.decode(count)

    def _write(self, data: bytes | memoryview) -> None:
        with suppress(OSError):  # the receiving thread deals with a broken pipe
            self._end.sendall(data)


class NonBlockingPipe(Pipe):
    """The supervisor's end. Sending never blocks, since a child may be frozen: a thread writes what does not fit."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        self._backlog: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._unwritten = 0  # pieces that are in the backlog, or being written from it
        self._writer = start_thread("treadle-pipe-writer", self._write_backlog)

    def close(self) -> None:
        """Ends the writing thread, and closes the socket."""
        self._backlog.put(None)
        self._writer.join(1)
        with self._lock:
            self._end.close()

    def _write(self, data: bytes | memoryview) -> None:
        try:
            sent = self._end.send(data, _DONT_WAIT) if _DONT_WAIT and not self._unwritten else 0
        except OSError:
            sent = 0
        if sent < len(data):
            self._unwritten += 1
            self._backlog.put(memoryview(data)[sent:])

    def _write_backlog(self) -> None:
        while data := self._backlog.get():
            super()._write(data)
            with self._lock:
                self._unwritten -= 1
