"""Recognising a namespace's schema, and judging whether this code can use it."""

import json
from collections.abc import Callable

from treadle.model.errors import IncompatibleStore
from treadle.stores import formats
from treadle.stores.postgres import migration

Query = Callable[[str], str | None]


def channel(namespace: str) -> str:
    """Returns the name of the channel on which `notify_workers` notifies."""
    return f'"{namespace}".wake'


def ends_channel(namespace: str) -> str:
    """Returns the name of the channel on which `notify_waiters` notifies."""
    return f'"{namespace}".ends'


def describe(namespace: str, server: str) -> str:
    """Returns the words with which an error about the schema begins."""
    return f"The schema {namespace!r} of {server}"


def why_behind(query: Query, namespace: str, server: str) -> IncompatibleStore | None:
    """Returns None if the schema is up to date, and otherwise the error for a store that may not migrate it.

    It raises IncompatibleStore for a server or a schema that no migration can mend. It only reads.
    """
    where = describe(namespace, server)
    survey = json.loads(query(migration.survey(namespace)) or "")
    if survey["version"] < 130_000:
        raise IncompatibleStore(
            f"Treadle needs PostgreSQL 13 or later, and {server} has {survey['version'] // 10_000}."
        )
    if survey["encoding"] not in ("UTF8", "SQL_ASCII"):
        raise IncompatibleStore(f"{server} has the encoding {survey['encoding']}. Use a database that has UTF8.")
    if survey["refusal"]:
        raise IncompatibleStore(f"{where} {survey['refusal']}.")
    if not survey["ours"]:
        return IncompatibleStore(
            f"{server} has no Treadle tables in the schema {namespace!r}, and migrate is off. "
            "Check the namespace. If it is new, run `treadle migrate`, or open it once with migrate=True."
        )
    if not (meta := json.loads(query(f'SELECT to_json(meta) FROM "{namespace}".meta') or "null")):
        raise IncompatibleStore(f"{where} is damaged: its table 'meta' is empty.")
    found = meta["treadle_format"]
    if formats.needs_migration(found, meta.get("oldest_release"), where):
        return formats.not_migrated(found, where)
    if found > formats.FORMAT:
        return None
    if not (installed := query(f"""SELECT digest || ' ' || release FROM "{namespace}".definitions""")):
        raise IncompatibleStore(f"{where} is damaged: its table 'definitions' is empty.")
    digest, release = installed.split()
    is_newer = formats.release_key(release) > formats.release_key(formats.RELEASE)
    if is_newer or digest == migration.definitions_digest(namespace):
        return None
    return IncompatibleStore(
        f"{where} has the functions of Treadle {release}, which differ from this code's. Run `treadle migrate`."
    )
