"""Sending a command or a script on one connection, so that only a call that makes no progress times out."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import redis

from treadle.stores.redis.scripts import Script
from treadle.stores.redis.topology import UNSENT_BYTES, Connection

REPLY_TIMEOUT = 4.0  # seconds in which nothing moves, after which a connection is taken for dead

# A proxy or a tunnel may take a request at once and pass it on slowly, which no sender can see. So the reply gets as
# long as this much of the request would take at this speed. That also covers the script of a large batch.
_HIDDEN_BYTES = 4 << 20
_HIDDEN_BYTES_PER_SECOND = 125_000

_KEY_ARGS = 3  # a script's first arguments, the number of keys and two keys, are the same in every call


def pack(*command: bytes) -> bytes:
    """Encodes a command as Redis reads it."""
    return b"*%d\r\n%b" % (len(command), _pack_parts(command))


def run_script(connection: Connection, script: Script, args: list[bytes], deadline: float, then: bytes = b"") -> Any:
    """Runs a script, and returns its reply. `then` is a packed command to follow it, whose reply the caller reads."""
    left = deadline - time.monotonic()
    try:
        start = _pack_start(len(args), script.sha, *args[:_KEY_ARGS])
        return send(connection, start + _pack_parts(args[_KEY_ARGS:]) + then, deadline)
    except redis.exceptions.NoScriptError:
        if then:
            with suppress(redis.ResponseError):
                connection.read_response()
        return send(connection, pack(b"EVAL", script.source, *args) + then, time.monotonic() + left)


def send(connection: Connection, packed: bytes, deadline: float) -> Any:
    """Sends packed commands, and reads the first reply. The time that they take to send does not count as waiting."""
    patience = min(max(deadline - time.monotonic(), 0.05), REPLY_TIMEOUT)
    if len(packed) <= UNSENT_BYTES:
        connection.send_packed_command([packed], check_health=False)
    else:  # a socket's timeout covers the whole of one send
        view = memoryview(packed)
        pieces = [view[at : at + UNSENT_BYTES] for at in range(0, len(packed), UNSENT_BYTES)]
        connection.send_packed_command(pieces, check_health=False)
        patience += min(len(packed), _HIDDEN_BYTES) / _HIDDEN_BYTES_PER_SECOND
    if patience != connection.socket_timeout and not connection.can_read(patience):
        raise redis.TimeoutError("It did not reply in time.")
    return connection.read_response()  # the socket's timeout starts again with each piece that arrives


@lru_cache(maxsize=1024)
def _pack_start(arg_count: int, sha: bytes, *key_args: bytes) -> bytes:
    """Encodes an EVALSHA with this many arguments, as far as its keys."""
    return b"*%d\r\n%b" % (2 + arg_count, _pack_parts((b"EVALSHA", sha, *key_args)))


def _pack_parts(parts: Sequence[bytes]) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in parts])
