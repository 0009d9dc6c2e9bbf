"""The SQLite engine: a file, `memory://` and `broadcast://`."""

from treadle.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
