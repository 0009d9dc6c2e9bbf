"""The server's settings that decide whether jobs are safe in it."""

import logging
from collections.abc import Mapping
from contextlib import suppress

import redis

from treadle.model.errors import IncompatibleStore
from treadle.model.logs import GuardedLogger
from treadle.stores.redis.topology import Connection, ask

logger = GuardedLogger(logging.getLogger("treadle"))


def check_version(info: Mapping[str, str], description: str) -> None:
    """Raises IncompatibleStore if the server is too old."""
    version = info.get("redis_version", "")
    if (major := version.partition(".")[0]).isdecimal() and int(major) < 7:
        raise IncompatibleStore(f"Redis at {description} is version {version}. Treadle needs Redis 7 or Valkey.")


def warn_if_not_durable(connection: Connection, description: str) -> None:
    """Logs a warning if a crash of the server would lose recent writes."""
    if (read_info(connection).get("aof_enabled") or read_config(connection, "appendonly")) in ("0", "no"):
        logger.warning(
            "Redis at %s has appendonly off, so if it crashes it loses the jobs and results since its last snapshot. "
            "Set appendonly yes.",
            description,
        )


def read_info(connection: Connection) -> dict[str, str]:
    """Returns the fields of INFO, or none if the server hides them."""
    with suppress(redis.ResponseError):
        return dict(line.split(":", 1) for line in ask(connection, "INFO").splitlines() if ":" in line)
    return {}


def read_config(connection: Connection, name: str) -> str | None:
    """Returns one setting, or None if the server hides it."""
    with suppress(redis.ResponseError, IndexError):
        return str(ask(connection, "CONFIG", "GET", name)[1])
    return None
