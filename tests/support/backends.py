"""The backends that a test can run on: a kind of store, with its fast paths on or off."""

import glob
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest

from treadle.stores.postgres import migration
from treadle.stores.protocol import Store
from treadle.stores.types import JobTemplate, Outcome
from treadle.stores.urls import open_store

from .servers.namespaces import discard, empty
from .servers.shared import shared as servers
from .sessions import store_on_used_sessions

REUSED = "reused_"


@dataclass(frozen=True)
class Backend:
    """Where one test keeps its jobs. It starts empty."""

    name: str
    url: str
    namespace: str

    def open(self) -> AbstractContextManager[Store]:
        """Opens its store, for use in `with`."""
        if self.name.startswith("postgres") and self.namespace.startswith(REUSED):
            return store_on_used_sessions(self.url, self.namespace)
        return closing(open_store(self.url, self.namespace))


@contextmanager
def sqlite_url(namespace: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="treadle-", ignore_cleanup_errors=True) as folder:
        yield f"sqlite:///{Path(folder, 'jobs.db')}"


@contextmanager
def memory_url(namespace: str) -> Iterator[str]:
    yield "memory://"


@contextmanager
def broadcast_url(namespace: str) -> Iterator[str]:
    yield f"broadcast://{namespace}"
    for root in ("/dev/shm", tempfile.gettempdir()):
        # Path.glob would raise when another test deletes a folder that matches.
        for path in glob.glob(f"treadle*/{namespace}*", root_dir=root):
            with suppress(FileNotFoundError, PermissionError):  # Windows deletes no file that is still open
                Path(root, path).unlink()


@contextmanager
def server_url(kind: str, namespace: str) -> Iterator[str]:
    yield (url := servers.url(kind))
    (empty if namespace.startswith(REUSED) else discard)(url, namespace)


class Kind(NamedTuple):
    """How to make a backend, and what it can do."""

    url: Callable[[str], AbstractContextManager[str]]  # takes the namespace, and cleans up on exit
    shared: bool  # a second process can open it
    needs_server: bool = False
    reusable: bool = False  # a new namespace is slow: it needs a schema, or its own text of each statement
    fast_paths: bool = True


BACKENDS = {
    "sqlite": Kind(sqlite_url, shared=True, reusable=True),
    "memory": Kind(memory_url, shared=False, reusable=True),
    "broadcast": Kind(broadcast_url, shared=True),
    "postgres": Kind(partial(server_url, "postgres"), shared=True, needs_server=True, reusable=True),
    "redis": Kind(partial(server_url, "redis"), shared=True, needs_server=True),
    "pglite": Kind(partial(server_url, "pglite"), shared=False, needs_server=True, reusable=True),
}
# These are not shared, since a second process would have its fast paths on.
BACKENDS |= {
    f"{name}_general": BACKENDS[name]._replace(shared=False, fast_paths=False)
    for name in ("memory", "postgres", "redis")
}

spare_namespaces: dict[str, list[str]] = {name: [] for name in BACKENDS}


def turn_off_fast_paths(monkeypatch: pytest.MonkeyPatch) -> None:
    """Sends every job and outcome of this process down a store's general path."""
    monkeypatch.setattr(JobTemplate, "is_plain", False)
    monkeypatch.setattr(Outcome, "is_plain", False)


def raise_floors_always(monkeypatch: pytest.MonkeyPatch) -> None:
    """Has PostgreSQL give every queue a floor, with no old snapshot, and raise it in every exchange."""
    monkeypatch.setitem(migration._CONSTANTS, "FLOOR_EXCHANGES", 1)
    monkeypatch.setitem(migration._CONSTANTS, "FLOOR_PAGES", 0)
    monkeypatch.setattr(migration, "_definitions", cache(migration._definitions.__wrapped__))


@contextmanager
def fresh_backend(name: str, *, reuse: bool = False) -> Iterator[Backend]:
    """Makes an empty backend. With `reuse`, it may have an earlier test's namespace, and on a server its schema."""
    reuse = reuse and BACKENDS[name].reusable
    spare = spare_namespaces[name] if reuse else []
    namespace = spare.pop() if spare else f"{REUSED if reuse else 'test_'}{uuid.uuid4().hex[:12]}"
    with BACKENDS[name].url(namespace) as url:
        yield Backend(name, url, namespace)
    spare.append(namespace)


def discard_spare_schemas() -> None:
    """Leaves nothing on PostgreSQL, which may be the user's own server."""
    for name, namespaces in spare_namespaces.items():
        if name.startswith("postgres"):
            for namespace in namespaces:
                discard(servers.url("postgres"), namespace)
