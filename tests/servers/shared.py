"""One PostgreSQL and one Redis for a whole test run, each started when a test first asks for it.

A PGlite belongs to one process, so each of xdist's workers has its own.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

from treadle.stores.pglite.engine import Engine

from .postgres import PostgresServer
from .programs import put_on_path
from .redis import RedisServer
from .server import Server

_KINDS: dict[str, Callable[[], Server]] = {"postgres": PostgresServer, "redis": RedisServer}


class SharedServers:
    """The first process of the run owns them, since any of xdist's workers may finish before the others."""

    def __init__(self) -> None:
        self.owner: str | None = None  # in a worker, the address that `serve` returned
        self._urls: dict[str, str] = {}
        self._address: str | None = None
        self._stack = ExitStack()

    def url(self, kind: str) -> str:
        if kind not in self._urls:
            self._urls[kind] = os.environ.get(f"TREADLE_TEST_{kind.upper()}_URL") or self._obtain(kind)
        return self._urls[kind]

    def serve(self) -> str:
        """Answers other processes, at the address returned."""
        if not self._address:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))
            self._address = os.path.join(folder, "servers")
            listener = self._stack.enter_context(Listener(self._address, backlog=64))
            threading.Thread(target=self._answer, args=[listener], daemon=True).start()
        return self._address

    def close(self) -> None:
        self._stack.close()

    def _obtain(self, kind: str) -> str:
        if kind == "pglite":
            put_on_path("node")
            engine = Engine.of(Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))))
            engine.acquire(self)
            self._stack.callback(engine.release, self)
            return f"pglite:///{engine.folder}"
        if not self.owner:
            return self._stack.enter_context(_KINDS[kind]()).url
        with Client(self.owner) as owner:
            owner.send(kind)
            url, problem = owner.recv()
        if problem:
            raise RuntimeError(problem)
        return str(url)

    def _answer(self, listener: Listener) -> None:
        while True:
            try:
                worker = listener.accept()
            except OSError:
                return
            with suppress(OSError, EOFError), worker:
                kind = worker.recv()
                try:
                    worker.send((self.url(kind), None))
                except Exception as error:
                    worker.send((None, repr(error)))


shared = SharedServers()
