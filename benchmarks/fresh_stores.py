"""New stores for the benchmarks, with the durability that every queue is compared on."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from support.servers import PostgresServer, RedisServer

ROOT = Path(__file__).parents[1]
ENGINES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "redis": "Redis"}


class Stores(ExitStack):
    """Gives each trial a new store. Not in the system's temporary folder, where a sync often costs nothing."""

    @cached_property
    def folder(self) -> Path:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix=".benchmark-", dir=ROOT)))
        folder.chmod(0o755)  # under root, PostgreSQL runs as another user, who must be able to reach it
        return folder

    @cached_property
    def postgres(self) -> PostgresServer:
        reachable = os.geteuid() or all(each.stat().st_mode & 1 for each in self.folder.parents)
        return self.enter_context(PostgresServer(durable=True, parent=self.folder if reachable else "/var/tmp"))

    @contextmanager
    def new(self, store: str) -> Iterator[tuple[str, Path]]:
        """Gives the URL of a new store of that engine, and a folder to work in. A URL is passed on as it is."""
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            folder = Path(name)
            if store == "redis":
                with RedisServer("--appendfsync", "everysec", parent=folder) as server:
                    yield server.url, folder
            elif store == "postgres":
                database = f"bench_{secrets.token_hex(4)}"
                self.postgres.administer(f"CREATE DATABASE {database} OWNER treadle")
                try:
                    yield f"{self.postgres.url.rpartition('/')[0]}/{database}", folder
                finally:
                    self.postgres.administer(f"DROP DATABASE {database} WITH (FORCE)")
            elif store == "sqlite":
                yield f"sqlite:///{folder}/jobs.db", folder
            else:
                yield store, folder
