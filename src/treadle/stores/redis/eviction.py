"""Keeping jobs out of a server that would evict them."""

import logging
from collections.abc import Mapping

from treadle.model.errors import IncompatibleStore
from treadle.model.logs import GuardedLogger
from treadle.stores.redis.scripts import Script, script
from treadle.stores.redis.sending import run_script
from treadle.stores.redis.settings import read_config
from treadle.stores.redis.topology import Connection

logger = GuardedLogger(logging.getLogger("treadle"))

_SHOW_POLICY = "Let Treadle read the policy, with ACL SETUSER <user> +info"


class EvictionGuard:
    """Refuses a server that evicts jobs. If it finds that out after first use, it refuses only new jobs.

    A server that hides its policy is judged by what `lua/calls/eviction.lua` can see. That cannot tell `allkeys-lru`
    from the safe `volatile-lru`, so such a server takes no new jobs, though workers may drain those that it has. A
    policy that cannot be seen at all shows once the server evicts a canary: a key that is kept only to go first.
    """

    def __init__(self, description: str, prefix: str, key_args: list[bytes]) -> None:
        self._refusal: str | None = None  # why new jobs are refused
        self._where = f"Redis at {description}"
        self._prefix = prefix
        self._key_args = key_args
        self._has_passed = False
        self._has_looked = False  # into a hidden policy

    def check(self, connection: Connection, info: Mapping[str, str], writes: bool, deadline: float) -> None:
        """Judges the server, and raises if it fails and has never passed. It writes only for a call that writes."""
        if policy := info.get("maxmemory_policy") or read_config(connection, "maxmemory-policy"):
            refusal = self._judge_policy(policy)
        elif writes:
            refusal = self._judge_signs(connection, deadline)
        else:
            return
        if refusal and not self._has_passed:
            raise IncompatibleStore(refusal)
        is_news = refusal != self._refusal
        self._refusal, self._has_passed = refusal, True
        if refusal and is_news:
            logger.error("%s New jobs are refused until then.", refusal)

    def admit(self, call: Script) -> None:
        """Raises if the server failed its last check, for the scripts that a full server refuses too: new jobs'."""
        if self._refusal and b"allow-oom" not in call.source.partition(b"\n")[0]:
            raise IncompatibleStore(self._refusal)

    def _judge_policy(self, policy: str) -> str | None:
        if not policy.startswith("allkeys"):
            return None
        return (
            f"{self._where} has the maxmemory-policy {policy}, so it would drop jobs when it is full. "
            "Run CONFIG SET maxmemory-policy noeviction and put that in its redis.conf, or use another server."
        )

    def _judge_signs(self, connection: Connection, deadline: float) -> str | None:
        was_planted, missing, may_evict, has_had_jobs = run_script(
            connection, script("eviction"), self._key_args, deadline
        )
        if self._has_looked and not was_planted:
            logger.error(
                "%s has lost keys under %s, and any jobs in them. It evicted them, was flushed or restarted empty.",
                self._where,
                self._prefix,
            )
        if missing:
            return (
                f"{self._where} has evicted keys under {self._prefix}, so jobs may have been lost. Set its "
                f"maxmemory-policy to noeviction. {_SHOW_POLICY}, or else delete the keys {self._prefix}canaries*."
            )
        is_first_look, self._has_looked = not self._has_looked, True
        if may_evict:
            self._has_passed |= bool(has_had_jobs)
            return (
                f"{self._where} evicts keys, and hides whether its maxmemory-policy is an allkeys one, which would "
                f"drop jobs. {_SHOW_POLICY}, or set maxmemory-policy noeviction."
            )
        if is_first_look:
            logger.warning(
                "%s hides its maxmemory-policy. An allkeys one would drop jobs. %s.", self._where, _SHOW_POLICY
            )
        return None
