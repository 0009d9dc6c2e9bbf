"""Reading all the records of a scope."""

from treadle.stores.protocol import Reader

_PAGE = 1000


def all_records(store: Reader, scope: str, prefix: str = "") -> dict[str, str]:
    """Every record of a scope whose name starts with `prefix`, read a page at a time."""
    found: dict[str, str] = {}
    while True:
        found |= (page := store.records(scope, prefix, next(reversed(found), ""), _PAGE))
        if len(page) < _PAGE:
            return found
