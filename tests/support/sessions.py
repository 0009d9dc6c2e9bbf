"""PostgreSQL connections that outlast a test. A new session spends longer on compiling functions than a test takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from psycopg_pool import ConnectionPool

from treadle.stores.postgres import PostgresStore
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.pools import OwnPool
from treadle.stores.postgres.server import Server


class _WatchedServer(Server):
    """Notes whether a test took its client, in whose sessions the test may have left anything."""

    gave_client = False

    def new_client(self) -> ConnectionPool[Any]:
        self.gave_client = True
        return super().new_client()


_spare: dict[str, _WatchedServer] = {}  # by namespace


@contextmanager
def store_on_used_sessions(url: str, namespace: str) -> Iterator[PostgresStore]:
    """Makes a new store on the connections of the namespace's last one. Its `close` still closes them."""
    server = _spare.pop(namespace, None) or _WatchedServer(OwnPool(Address.parse(url, namespace)))
    yield PostgresStore(server, namespace)
    if server.gave_client:
        server.close()
    else:
        _spare[namespace] = server
