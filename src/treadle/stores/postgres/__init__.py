"""The store on PostgreSQL. Its logic is in the stored functions under `sql/`."""

from treadle.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
