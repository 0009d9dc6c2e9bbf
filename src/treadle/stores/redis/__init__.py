"""The Redis engine, for Redis 7 and later and for Valkey."""

from treadle.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
