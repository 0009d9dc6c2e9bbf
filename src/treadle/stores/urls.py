"""From a URL to its store."""

import re
from collections.abc import Callable
from pathlib import Path

from treadle.model.errors import InvalidOption, suggest
from treadle.stores.protocol import Store

_NAMESPACE = re.compile(r"[a-z_][a-z0-9_]{0,39}")
_BROADCAST_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def open_store(url: str, namespace: str, *, migrate: bool = True) -> Store:
    """Checks the URL, and connects to nothing. No message repeats the URL, which may hold a password."""
    check_namespace(namespace)
    scheme, found, rest = url.strip().partition("://")
    known = ", ".join(f"{each}://" for each in _OPENERS)
    if not found or not re.fullmatch(r"[\w+.-]+", scheme):
        raise InvalidOption(f"A store's URL starts with one of {known}. For a file, write sqlite:///jobs.db.")
    scheme = scheme.lower()
    if scheme not in _OPENERS:
        raise InvalidOption(f"There is no store {scheme!r}.{suggest(scheme, _OPENERS)} The stores are {known}.")
    return _OPENERS[scheme](scheme, rest, namespace, migrate)


def check_namespace(namespace: object) -> None:
    if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
        raise InvalidOption(
            "A namespace has up to 40 lower-case letters, digits and underscores, and does not start with a digit. "
            f"{namespace!r:.80} does not fit."
        )


def _local_path(scheme: str, rest: str) -> Path:
    if not rest.startswith("/") or not rest.strip("/") or "\0" in rest:
        raise InvalidOption(
            f"Write {scheme}:///name for a relative path, or {scheme}:////dir/name for an absolute one."
        )
    if "?" in rest:
        raise InvalidOption(f"A {scheme}:// URL takes a path and no options.")
    return Path(rest[1:]).expanduser().absolute()


def _sqlite(scheme: str, rest: str, namespace: str, migrate: bool) -> Store:
    from treadle.stores.sqlite import SqliteStore

    if rest.strip("/") == ":memory:":
        raise InvalidOption("For a store in memory, write memory://.")
    return SqliteStore.file(_local_path(scheme, rest), namespace, migrate=migrate)


def _memory(scheme: str, rest: str, namespace: str, migrate: bool) -> Store:
    from treadle.stores.sqlite import SqliteStore

    if rest.strip("/"):
        raise InvalidOption("memory:// takes no name. To share jobs by name on one machine, write broadcast://NAME.")
    return SqliteStore.memory(namespace)


def _broadcast(scheme: str, rest: str, namespace: str, migrate: bool) -> Store:
    from treadle.stores.sqlite import SqliteStore

    name = rest.rstrip("/")
    if not _BROADCAST_NAME.fullmatch(name):
        raise InvalidOption("Write broadcast://NAME, where the name has letters, digits, '_', '-' and '.'.")
    return SqliteStore.broadcast(name.lower(), namespace)  # like a host's name, it has no letter case


_OPENERS: dict[str, Callable[[str, str, str, bool], Store]] = {
    "sqlite": _sqlite,
    "memory": _memory,
    "broadcast": _broadcast,
}
