"""The PostgreSQL store, connected to a PGlite engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg_pool import ConnectionPool

from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.stores.pglite.engine import PORT, Engine
from treadle.stores.postgres import PostgresStore
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.pools import MAX_CONNECTIONS, OwnPool
from treadle.stores.postgres.server import Server
from treadle.stores.postgres.wire import Column
from treadle.stores.protocol import DEADLINE, UserTransaction
from treadle.stores.types import LeaseOwner, Progress

# All are spelled out, so that no PG* variable meant for a real server applies.
_OPTIONS = {
    "hostaddr": "",
    "port": PORT,
    "user": "postgres",
    "dbname": "postgres",
    "sslmode": "disable",
    "gssencmode": "disable",
    "channel_binding": "disable",
    "target_session_attrs": "any",
    "prepare_threshold": None,  # connections share a session, so their statements' names would collide
}


class PgliteStore(PostgresStore):
    """The PostgreSQL store on the PGlite database in a folder."""

    def __init__(self, folder: Path, namespace: str, *, migrate: bool) -> None:
        def prepare() -> None:
            with suppress(IncompatibleStore):  # the call that needs the schema will say so
                self.functions.prepare(install=migrate)

        super().__init__(EngineServer(EngineAddress(Engine.of(folder)), prepare), namespace, migrate=migrate)

    def _write_last_progress(self, tx: UserTransaction, progress: Progress) -> None:
        """Writes inside the transaction, which has the only session."""
        request = {"owner": LeaseOwner(progress.token, 0), "progress": [progress]}
        self.functions.call_in(tx, "heartbeat", request, self._clock_time())


class EngineAddress(Address):
    """The address of an engine's socket. Connecting starts the engine if it is not running."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.options = dict(_OPTIONS)
        self.description = f"pglite:///{engine.folder}"

    def start(self) -> str:
        """Starts the engine if it is not running, and returns the folder of its socket."""
        self.options["host"] = host = self.engine.acquire(self)
        return host

    def connect(self, deadline: float) -> psycopg.Connection[Any]:
        self.start()
        try:
            return super().connect(deadline)
        except StoreUnavailable:
            if not self.engine.is_ending():
                raise
        self.start()
        return super().connect(self.extend(deadline))

    def extend(self, deadline: float) -> float:
        """Returns the deadline, moved so that installing and starting PGlite do not count against a call."""
        return max(deadline, self.engine.started_at + DEADLINE)


class EngineServer(Server):
    """A `Server` that starts its engine for the first statement, and releases the engine when it is closed."""

    shared = False
    bytes_per_second = 1 << 16  # WebAssembly is slower, and a second try would only queue behind the first

    def __init__(self, address: EngineAddress, prepare: Callable[[], None]) -> None:
        super().__init__(OwnPool(address))
        self._address = address
        self._prepare = prepare
        self._prepared_host = ""

    @property
    def client(self) -> ConnectionPool[Any]:
        self._host_for_transactions()  # fail here, since the pool would report any failure as a timeout
        return super().client

    def new_client(self) -> ConnectionPool[Any]:
        prepared_host = self._host_for_transactions

        class Connection(psycopg.Connection[Any]):
            @classmethod
            def connect(cls, conninfo: str = "", **options: Any) -> Self:
                return super().connect(conninfo, **{**options, **_OPTIONS, "host": prepared_host()})

        return ConnectionPool(connection_class=Connection, min_size=0, max_size=MAX_CONNECTIONS, open=True)

    def query(self, sql: str, params: Sequence[str | None], deadline: float, *, urgent: bool = False) -> Column:
        self._address.start()
        return super().query(sql, params, self._address.extend(deadline), urgent=urgent)

    def close(self) -> None:
        super().close()
        self._address.engine.release(self._address)

    def _host_for_transactions(self) -> str:
        """Starts the engine, checks the schema, and returns the host for a user's connection.

        The check cannot wait for the store's first call, since by then a user's transaction may have the only session.
        """
        if (host := self._address.start()) != self._prepared_host:
            self._prepare()
            self._prepared_host = host
        return host
