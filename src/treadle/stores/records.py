"""Reading all the records of a scope."""

from treadle.stores.protocol import Reader


def all_records(store: Reader, scope: str, prefix: str = "") -> dict[str, str]:
    """Every record of a scope whose name starts with `prefix`, read a page at a time."""
    found: dict[str, str] = {}
    while page := store.records(scope, prefix, after=next(reversed(found), "")):
        found |= page
    return found
