"""Running scripts on a server that may be slow, gone or no longer the primary.

It keeps its own connections rather than a redis-py client, whose timeouts and retries add up to no fixed deadline.
Every script is safe to send again.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis import exceptions

from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.stores.protocol import DEADLINE
from treadle.stores.redis.scripts import script
from treadle.stores.redis.settings import check_server
from treadle.stores.redis.topology import Connection, Topology, closed_on_error

BUDGET = DEADLINE - 1.0  # the rest is a margin, for a busy machine
SILENCE = 4.0  # seconds with no reply, after which a connection is taken for dead
LARGE_REQUEST = 1 << 20  # bytes, past which a script may well be silent for longer
LONGEST_PAUSE = 0.25

# Refusals that pass, or that another server will not repeat. redis-py gives some of them a class and drops the word.
_PASSING_WORDS = ("BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN", "READONLY", "TRYAGAIN")
_PASSING = (
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.MasterDownError,
    exceptions.TryAgainError,
    exceptions.InvalidResponse,
    redis.ConnectionError,
    redis.TimeoutError,
    OSError,
)


class Link:
    def __init__(self, topology: Topology, namespace: str) -> None:
        self.description = topology.description
        self.prefix = f"{{{namespace}}}:"
        self._topology = topology
        self._namespace = namespace
        self._key = f"{self.prefix}format".encode()
        # While a cluster moves the slot, a script could reach a moved key after its first write, and stop half done.
        # Naming a key that never exists has it refused before it starts, until the move is over.
        self._keys = [b"2", self._key, f"{self.prefix}absent".encode()]
        self._idle: list[Connection] = []  # `pop` and `append` are atomic, so there is no lock for a fork to copy
        self._pid = os.getpid()
        self._checked = False

    def run(self, name: str, *texts: str) -> Any:
        args = [*self._keys, *[text.encode("utf-8", "surrogatepass") for text in texts]]
        return self._persist([b"EVALSHA", script(name).sha, *args], name)

    def read_fields(self, key: str, fields: Sequence[str]) -> list[str | None]:
        return list(self._persist([b"HMGET", (self.prefix + key).encode(), *map(str.encode, fields)]))

    def _persist(self, command: list[bytes], script_name: str = "") -> Any:
        deadline, pause, redirected = time.monotonic() + BUDGET, 0.0, False
        while True:
            try:
                return self._attempt(command, script_name, deadline)
            except (redis.RedisError, OSError) as error:
                # Only text outlives this block: the error's frames hold the password.
                refusal, cause = self._refusal(error, redirected), str(error)
                redirected = isinstance(error, exceptions.AskError)
            if refusal:
                raise refusal
            self.close()  # the others are as likely to be stale
            if time.monotonic() + pause + 0.05 >= deadline:
                raise StoreUnavailable(f"Redis at {self.description} is unavailable: {cause}")
            time.sleep(pause)
            pause = min(pause * 2 + 0.01, LONGEST_PAUSE)

    def connect(self, deadline: float) -> Connection:
        """A new connection to the server that has the namespace now."""
        endpoint = self._topology.locate(self._key, deadline)
        connection = endpoint.build(min(SILENCE, max(deadline - time.monotonic(), 0.05)))
        with closed_on_error(connection):
            connection.connect()
        return connection

    def close(self) -> None:
        """redis-py shuts a socket down only in the process that opened it, so this is safe after a fork."""
        self._checked = False
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def _attempt(self, command: list[bytes], script_name: str, deadline: float) -> Any:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect(deadline)
        try:
            if not self._checked:
                check_server(connection, self.description)
                self._checked = True
            try:
                reply = _send(connection, command, deadline)
            except exceptions.NoScriptError:
                reply = _send(connection, [b"EVAL", script(script_name).source, *command[2:]], deadline)
        except BaseException:
            connection.disconnect()
            raise
        if connection.socket_timeout == SILENCE:
            self._idle.append(connection)
        else:  # it was opened in the last moments of a call
            connection.disconnect()
        return reply

    def _refusal(self, error: Exception, redirected: bool) -> TreadleError | None:
        """What to raise at once, or None if another try may work."""
        where, text = f"Redis at {self.description}", str(error)
        if isinstance(error, exceptions.AuthenticationError) or text.startswith(("WRONGPASS", "AUTH ")):
            return IncompatibleStore(f"{where} refused the user name or password: {text}")
        if isinstance(error, exceptions.OutOfMemoryError) or text.startswith("OOM"):
            return StoreUnavailable(
                f"{where} has reached its maxmemory, so it takes no new jobs. Let workers drain it, "
                "keep finished jobs for less time, or raise maxmemory."
            )
        if isinstance(error, exceptions.AskError):  # which includes MOVED
            if redirected and "+cluster:" not in self.description:
                return IncompatibleStore(f"{where} is a node of a cluster: use redis+cluster:// or a RedisCluster.")
            return None
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return IncompatibleStore(f"{where} has a certificate that is not trusted. Set ssl_ca_certs. {text}")
        if isinstance(error, _PASSING) or text.startswith(_PASSING_WORDS):
            return None
        if found := re.match(r"TREADLEFORMAT treadle (\d+)", text):
            return IncompatibleStore(
                f"Namespace {self._namespace!r} in {where} has format {found[1]}, which is newer than this version "
                "of Treadle can read. Upgrade Treadle."
            )
        if text.startswith(("TREADLEFORMAT", "WRONGTYPE")):
            return IncompatibleStore(
                f"{where} has keys under {self.prefix} that are not Treadle's. Choose another namespace."
            )
        return IncompatibleStore(f"{where} refused a command: {text}")


def _send(connection: Connection, command: list[bytes], deadline: float) -> Any:
    packed = b"*%d\r\n%b" % (len(command), b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in command]))
    if len(packed) <= LARGE_REQUEST:
        connection.send_packed_command([packed], check_health=False)
    else:  # a socket's timeout covers the whole of one send
        view = memoryview(packed)
        pieces = [view[at : at + LARGE_REQUEST] for at in range(0, len(packed), LARGE_REQUEST)]
        connection.send_packed_command(pieces, check_health=False)
    left = max(deadline - time.monotonic(), 0.05)
    if (left < SILENCE or len(packed) > LARGE_REQUEST) and not connection.can_read(left):
        raise redis.TimeoutError("It did not reply in time.")
    return connection.read_response()
