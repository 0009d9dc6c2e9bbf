"""Running scripts on a server that may be slow, gone or no longer the primary.

`ScriptClient` keeps its own connections rather than a redis-py client, whose timeouts and retries add up to no fixed
deadline. Every script is safe to send again.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

import redis
from redis import exceptions

from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.stores.protocol import DEADLINE
from treadle.stores.redis.eviction import EvictionGuard
from treadle.stores.redis.refusals import ServerFull
from treadle.stores.redis.replicas import Replicas
from treadle.stores.redis.scripts import Script, script
from treadle.stores.redis.sending import REPLY_TIMEOUT, pack, run_script, send
from treadle.stores.redis.settings import check_version, read_info
from treadle.stores.redis.topology import Connection, Endpoint, Topology, closed_on_error

RETRY_SECONDS = DEADLINE - 1.0  # how long one call keeps trying; the last second is a margin for a busy machine
CHECK_SECONDS = 2.0  # between looks at the server's settings, its replicas and whether it is still the primary
SHORT_CHECK_SECONDS = 0.2  # the same for a writer, while a replica is missing
MAX_PAUSE = 0.25  # seconds between two tries

# Errors that end by themselves, or that another server will not repeat. Each list has some that the other lacks:
# when redis-py has a class for an error, it drops the word from the message.
_TRANSIENT_WORDS = ("BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN", "READONLY", "TRYAGAIN")
_TRANSIENT_ERRORS = (
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.MasterDownError,
    exceptions.TryAgainError,
    exceptions.InvalidResponse,
    redis.ConnectionError,
    redis.TimeoutError,
    OSError,
)


@dataclass
class _Pool:
    """The connections to one primary, from when it is found until a call fails."""

    replicas: Replicas
    idle: list[Connection] = field(default_factory=list)  # `pop` and `append` are atomic, so a fork copies no lock
    checked_at: dict[bool, float] = field(default_factory=dict)  # the latest check, by whether it was for writes

    def needs_check(self, *, writes: bool) -> bool:
        """Whether a call must first look at the server. A replica may have gone missing since the latest check."""
        pause = SHORT_CHECK_SECONDS if writes and self.replicas.is_short else CHECK_SECONDS
        return time.monotonic() >= self.checked_at.get(writes, -inf) + pause

    def close(self) -> None:
        """Closes the idle connections."""
        with suppress(IndexError):
            while True:
                self.idle.pop().disconnect()


class ScriptClient:
    """Runs one namespace's scripts on a pool of connections, and tries again until a deadline."""

    def __init__(self, topology: Topology, namespace: str) -> None:
        self.description = topology.description
        self.prefix = f"{{{namespace}}}:"
        self._topology = topology
        self._format_key = f"{self.prefix}format".encode()
        # While a cluster moves the slot, a script could reach a moved key after its first write, and stop half done.
        # So each call also names a key that never exists: the server then refuses the script until the move is over.
        self._key_args = [b"2", self._format_key, f"{self.prefix}absent".encode()]
        self.moves = 0  # how many times another server has been found to be the primary
        self._pool: _Pool | None = None
        self._replicas: Replicas | None = None  # of the last primary; it outlasts a pool
        self._guard = EvictionGuard(self.description, self.prefix, self._key_args)
        self._pid = os.getpid()

    def run(self, name: str, *texts: str) -> Any:
        """Runs the script `name` with `texts` as its ARGV, and returns its reply."""
        args = [*self._key_args, *[text.encode("utf-8", "surrogatepass") for text in texts]]
        return self._send_with_retries(args, script(name))

    def read_fields(self, key: str, fields: Sequence[str]) -> list[str | None]:
        """Reads fields of one of the namespace's hashes, with no script."""
        return list(self._send_with_retries([b"HMGET", (self.prefix + key).encode(), *map(str.encode, fields)]))

    def command(self, *args: bytes) -> Any:
        """Sends a command that writes nothing, and returns its reply."""
        return self._send_with_retries(list(args))

    def _send_with_retries(self, args: list[bytes], script: Script | None = None) -> Any:
        """Runs the script with `args`, or with no script sends `args` as a command."""
        deadline, pause, redirected = time.monotonic() + RETRY_SECONDS, 0.0, False
        while True:
            try:
                return self._try_once(args, script, deadline, is_resend=pause > 0)
            except (redis.RedisError, OSError) as error:
                # Raise outside this block, and keep only text: the error's traceback holds the password.
                refusal, cause = self._refusal(error, redirected), str(error)
                redirected = isinstance(error, exceptions.AskError)
            if refusal:
                raise refusal
            self.close()  # the idle connections are as likely to be dead as the one that failed
            if time.monotonic() + pause + 0.05 >= deadline:
                raise StoreUnavailable(f"Redis at {self.description} is unavailable: {cause}")
            time.sleep(pause)
            pause = min(pause * 2 + 0.01, MAX_PAUSE)

    def connect(self, deadline: float) -> Connection:
        """Opens a connection to the server that has the namespace now."""
        return _open(self._topology.locate(self._format_key, deadline), deadline)

    def close(self) -> None:
        """Closes the idle connections.

        This is safe after a fork, since redis-py shuts a socket down only in the process that opened it.
        """
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _try_once(self, args: list[bytes], script: Script | None, deadline: float, *, is_resend: bool) -> Any:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        pool, writes = self._pool or self._new_pool(deadline), script is not None and script.writes
        try:
            connection = pool.idle.pop()
        except IndexError:
            connection = _open(pool.replicas.primary, deadline)
        try:
            if pool.needs_check(writes=writes):
                self._check(pool, connection, writes, deadline)
            if script is None:
                reply = send(connection, pack(*args), deadline)
            elif writes:
                reply = self._write(pool, connection, script, args, deadline, is_resend)
            else:
                reply = run_script(connection, script, args, deadline)
        except BaseException:
            connection.disconnect()
            raise
        if connection.socket_timeout == REPLY_TIMEOUT:
            pool.idle.append(connection)
        else:  # it was opened near a call's deadline, so its timeout is too short for another call
            connection.disconnect()
        if pool is not self._pool:
            pool.close()
        return reply

    def _new_pool(self, deadline: float) -> _Pool:
        primary, replicas = self._topology.locate(self._format_key, deadline), self._replicas
        if replicas is None or replicas.primary.address != primary.address:
            self.moves += replicas is not None
            usual = replicas.usual if replicas else 0
            self._replicas = replicas = Replicas(self._topology, primary, self._key_args, usual)
        self.close()  # another thread may have made a pool meanwhile
        self._pool = pool = _Pool(replicas)
        return pool

    def _check(self, pool: _Pool, connection: Connection, writes: bool, deadline: float) -> None:
        """Looks again at all that can change on the server."""
        began, info = time.monotonic(), read_info(connection)
        check_version(info, self.description)
        self._guard.check(connection, info, writes, deadline)
        if writes:
            pool.replicas.count(connection, info, deadline)
        else:
            pool.replicas.survey(deadline)
        pool.checked_at[False] = pool.checked_at[writes] = began

    def _write(
        self, pool: _Pool, connection: Connection, script: Script, args: list[bytes], deadline: float, is_resend: bool
    ) -> Any:
        """Runs a script, and returns its reply once the replicas that are in step have what it wrote."""
        self._guard.admit(script)
        replicas = pool.replicas
        wanted, wait = replicas.wait_command()
        if wanted and is_resend:  # a resend may write nothing, and answer for what its first copy wrote
            replicas.touch(connection, deadline)
        reply = run_script(connection, script, args, deadline, then=wait)
        if wanted:
            replicas.confirm(connection, wanted, deadline)
        if replicas.has_uncounted or (replicas.is_short and pool.needs_check(writes=True)):
            replicas.survey(deadline)  # since the last check, a missing replica may have come back and taken over
        return reply

    def _refusal(self, error: Exception, redirected: bool) -> TreadleError | None:
        """Returns the error to raise at once, or None if another try may work."""
        where, text = f"Redis at {self.description}", str(error)
        if isinstance(error, exceptions.AuthenticationError) or text.startswith(("WRONGPASS", "AUTH ")):
            return IncompatibleStore(f"{where} refused the user name or password: {text}")
        if isinstance(error, exceptions.OutOfMemoryError) or text.startswith("OOM"):
            return ServerFull(f"{where} has reached its maxmemory, so it takes no new jobs.")
        if isinstance(error, exceptions.AskError):  # which includes MOVED
            if redirected and "+cluster:" not in self.description:
                return IncompatibleStore(f"{where} is a node of a cluster: use redis+cluster:// or a RedisCluster.")
            return None
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return IncompatibleStore(f"{where} has a certificate that is not trusted. Set ssl_ca_certs. {text}")
        if isinstance(error, _TRANSIENT_ERRORS) or text.startswith(_TRANSIENT_WORDS):
            return None
        if text.startswith("WRONGTYPE"):
            return IncompatibleStore(
                f"{where} has keys under {self.prefix} that are not Treadle's. Choose another namespace."
            )
        return IncompatibleStore(f"{where} refused a command: {text}")


def _open(server: Endpoint, deadline: float) -> Connection:
    connection = server.build(min(REPLY_TIMEOUT, max(deadline - time.monotonic(), 0.05)))
    with closed_on_error(connection):
        connection.connect()
    return connection
