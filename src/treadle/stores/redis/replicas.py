"""Keeping a write from being acknowledged until it would survive a failover.

Redis replicates after it replies, and a primary that has been replaced goes on taking writes until it is told. So each
write is followed by a WAIT for all the replicas that are in step, since any of them may be the one that is promoted.
A replica that has been promoted no longer answers its old primary, and that silence is how a writer learns of it.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress

import redis

from treadle.model.logs import GuardedLogger
from treadle.stores.redis.scripts import script
from treadle.stores.redis.sending import pack, run_script
from treadle.stores.redis.topology import DISCOVERY_TIMEOUT, Connection, Endpoint, Shard, Topology, ask

logger = GuardedLogger(logging.getLogger("treadle"))

WAIT_MS = 1000  # for the replicas that are in step; one that takes longer is then out of step
PROBE_MS = 100  # for a replica that was out of step to show that it no longer is
PROBE_PAUSE = 5  # after asking a silent server, how many times that long to leave it alone
MAX_LAG = 2  # seconds since a replica last reported, which it does every second
# Seconds between searches for replicas that nothing lists, when none is known and when some are.
SEARCH_SECONDS = (10.0, 60.0)
_ALL = 1000  # more replicas than any primary has


class PrimaryReplaced(redis.ConnectionError):
    """The connection's server may no longer be the primary, so the call must be sent again."""

    def __init__(self) -> None:
        super().__init__("A failover is under way.")


class Replicas:
    """What one process knows of one primary's replicas. Threads share it, and the worst of a race is a second look."""

    def __init__(self, topology: Topology, primary: Endpoint, key_args: list[bytes], usual: int = 0) -> None:
        self.primary = primary
        self.usual = usual  # the most replicas that have been in step, with this primary or an earlier one
        self._topology = topology
        self._key_args = key_args
        self._key = key_args[1]
        self._in_step = 0
        self._is_counted = False
        self._can_wait = True
        self._listed = (0, 0)  # how many replicas followed at the last count, by the topology and by the primary
        self._survey_at = self._probe_at = self._search_at = 0.0  # when each may next be done

    @property
    def is_short(self) -> bool:
        """Whether a replica is missing, which may come back and be promoted at any moment."""
        return self._can_wait and self._in_step < self.usual

    @property
    def has_uncounted(self) -> bool:
        """Whether a replica that writes do not wait for is listed as following, and so can be promoted right now."""
        return self._can_wait and self._in_step < self._listed[0]

    def survey(self, deadline: float) -> Shard:
        """Asks which replicas the primary has, or raises PrimaryReplaced. Calls go on if nobody answers."""
        if (began := time.monotonic()) < self._survey_at:
            return Shard(self.primary)
        try:
            shard = self._topology.survey(self._key, deadline)
        except (redis.RedisError, OSError):
            if not self._is_counted:
                raise
            self._survey_at = _after_pause(began)
            return Shard(self.primary)
        if shard.primary.address != self.primary.address or shard.is_promoting:
            raise PrimaryReplaced
        return shard

    def count(self, connection: Connection, info: Mapping[str, str], deadline: float) -> None:
        """Finds the replicas that have come into step. Only `confirm` lowers the count, since it asks why."""
        shard = self.survey(deadline)
        # Sentinels and nodes still list a replica that has just been promoted, which the primary itself does not.
        listed = shard.following, _reporting(info)
        risen = [now for now, before in zip(listed, self._listed, strict=True) if now > before]
        self._in_step, self._listed = max([self._in_step, *risen]), listed
        if self._can_wait and time.monotonic() >= self._probe_at:
            if not info and not any(listed) and time.monotonic() >= self._search_at and _has_had_replicas(connection):
                self._probe(connection, _ALL, shard, deadline)
                self._search_at = time.monotonic() + SEARCH_SECONDS[self._in_step > 0]
            elif (sought := max(*listed, 0 if info else shard.alive)) > self._in_step:
                self._probe(connection, sought, shard, deadline)
        self.usual = max(self.usual, self._in_step, shard.alive, min(shard.known, 1))
        self._is_counted = True

    def wait_command(self) -> tuple[int, bytes]:
        """Returns how many replicas a write needs, and the command to send after it, which is empty for none."""
        wanted = self._in_step if self._can_wait else 0
        return wanted, pack(b"WAIT", b"%d" % wanted, b"%d" % WAIT_MS) if wanted else b""

    def touch(self, connection: Connection, deadline: float) -> None:
        """Makes the connection's next WAIT cover every write so far. From Redis 7.2, it covers only its own."""
        run_script(connection, script("touch"), self._key_args, deadline)

    def confirm(self, connection: Connection, wanted: int, deadline: float) -> None:
        """Reads the reply to `wait_command`. Raises a redis-py error if the write must be sent again."""
        answered = self._read_wait(connection)
        if answered >= wanted or not self._can_wait:
            self._in_step = max(self._in_step, answered)
            return
        # If nobody can say who the primary is, this raises too: the primary may be on the wrong side of a partition.
        if self._topology.is_replaced(self.primary, self._key, max(deadline, time.monotonic() + DISCOVERY_TIMEOUT)):
            raise PrimaryReplaced
        if answered < self._in_step:
            self._in_step = answered
            logger.warning(
                "Redis at %s had an answer from %d of its %d replicas in time. Writes go on without the others until "
                "they are back in step, and a failover to one of them meanwhile would lose those writes.",
                self._topology.description,
                answered,
                wanted,
            )
        if not self._topology.names_primary and time.monotonic() + DISCOVERY_TIMEOUT < deadline:
            raise PrimaryReplaced  # only a new connection can tell whether the address now leads to another server

    def _probe(self, connection: Connection, sought: int, shard: Shard, deadline: float) -> None:
        """Waits briefly for more replicas than are in step, and counts those that answer."""
        began = time.monotonic()
        self.touch(connection, deadline)
        connection.send_command("WAIT", sought, PROBE_MS)
        answered = self._read_wait(connection)
        if answered < shard.following and self._topology.is_replaced(self.primary, self._key, deadline):
            raise PrimaryReplaced
        self._in_step, self._probe_at = max(self._in_step, answered), _after_pause(began)

    def _read_wait(self, connection: Connection) -> int:
        try:
            return int(connection.read_response())
        except redis.ResponseError as error:
            if str(error).startswith(("UNBLOCKED", "WAIT cannot be used with replica", "BUSY")):
                raise PrimaryReplaced from None
            self._can_wait = False
            logger.warning(
                "Redis at %s refuses WAIT, so a failover can lose the last writes: %s",
                self._topology.description,
                str(error),
            )
            return 0


def _after_pause(began: float) -> float:
    """Returns when to ask again, so that a silent server takes little of the time."""
    now = time.monotonic()
    return now + PROBE_PAUSE * min(now - began, DISCOVERY_TIMEOUT)


def _reporting(info: Mapping[str, str]) -> int:
    """Counts the replicas that, by the primary's INFO, have all its data and are still reporting."""
    lines = [info.get(f"slave{number}", "") for number in range(int(info.get("connected_slaves", 0)))]
    replicas = [dict(field.partition("=")[::2] for field in line.split(",")) for line in lines]
    return sum(each.get("state") == "online" and int(each.get("lag", 0)) <= MAX_LAG for each in replicas)


def _has_had_replicas(connection: Connection) -> bool:
    """Whether the server keeps a backlog for replicas. An ACL that hides INFO as dangerous still shows this."""
    with suppress(redis.ResponseError):
        stats = ask(connection, "MEMORY", "STATS")
        return bool(dict(zip(stats[::2], stats[1::2], strict=True)).get("replication.backlog"))
    return False
