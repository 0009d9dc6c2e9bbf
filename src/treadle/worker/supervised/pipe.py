"""The messages between a supervisor and a child, and the pipe that carries them."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Literal

Kind = Literal[
    # To a child
    "start",  # claims as plain tuples, and their riders
    "stop",  # key, reason
    "settled",  # key, state
    "ping",
    "quit",
    # From a child
    "ready",
    "finished",  # an outcome as a plain tuple, and whether to confirm it
    "progressed",
    "timing",  # key, seconds
    "completing",  # key
    "pong",  # the key of the job that is on its event loop just now, if any
    "heavy",  # it is past its limit of memory
]
Message = tuple[Kind, Any]


class Pipe:
    """Sending never blocks, since the other end may be frozen. What queues up meanwhile goes in one write."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._writing = threading.Lock()
        self._sender = threading.Thread(target=self._send_queued, name="treadle-pipe", daemon=True)
        self._sender.start()

    def send(self, kind: Kind, body: Any = None) -> None:
        self._outbox.put((kind, body))

    def send_now(self, kind: Kind, body: Any) -> None:
        """For a message that must leave before a handler can take the GIL and keep it."""
        self._write([(kind, body)])

    def receive(self) -> Iterator[list[Message]]:
        """Ends when the other process does."""
        with suppress(EOFError, OSError):
            while True:
                yield pickle.loads(self._connection.recv_bytes())

    def close(self) -> None:
        self._outbox.put(None)
        self._sender.join(1)

    def _send_queued(self) -> None:
        while True:
            batch = [self._outbox.get()]
            batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
            self._write([message for message in batch if message])
            if None in batch:
                return

    def _write(self, messages: list[Message]) -> None:
        data = pickle.dumps(messages)  # Treadle's own plain values; a job's payload stays JSON text
        with self._writing, suppress(OSError):  # the receiving thread deals with a broken pipe
            self._connection.send_bytes(data)
