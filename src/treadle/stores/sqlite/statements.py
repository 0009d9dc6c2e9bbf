"""The engine's SQL, by name, and the class that runs it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain
from typing import Any

import pydantic_core

from treadle.stores.encoding import fill_constants
from treadle.stores.formats import OLDEST_RELEASE
from treadle.stores.types import NEEDS_KEYS

Row = Sequence[Any]

# All that the engine needs of a connection, so that it can also run inside a transaction of the user's.
Execute = Callable[[str, Sequence[Any]], Sequence[Row]]

# The `parked_on` of a job that waits behind another, as lines.py describes. Neither is a gate.
IN_LINE = "in line"
IN_FAIR_LINE = "in fair line"

HOLDER_END = 3  # characters of a lease owner's id in the column `holder_end`; a change needs a migration

# `run_rows` gives a statement a multiple of _ROW_STEP rows, or fewer than that, so few forms of it are ever compiled.
_ROW_STEP, _MOST_ROWS = 8, 64

_FILES = ("jobs", "exchange", "gates", "lines", "sweep", "reads", "portable")


@cache
def statements(namespace: str) -> dict[str, str]:
    """Each `-- name:` section of the files. `{name}` in one stands for an earlier section."""
    named: dict[str, str] = {}
    for file in _FILES:
        for section in _source(file).split("-- name: ")[1:]:
            name, _, body = section.partition("\n")
            named[name] = render(body, namespace).format_map(named)
    return named


def schema(namespace: str) -> list[str]:
    """The statements that create a namespace's tables."""
    return render(_source("schema"), namespace).removesuffix(";").split(";")


def _source(file: str) -> str:
    return (files("treadle.stores.sqlite") / "sql" / f"{file}.sql").read_text(encoding="utf-8")


def render(sql: str, namespace: str) -> str:
    """The SQL with no comments, its constants filled in, and the namespace in place of `ns`."""
    markers = {"NEEDS_KEYS": NEEDS_KEYS, "IN_LINE": IN_LINE, "IN_FAIR_LINE": IN_FAIR_LINE}
    filled = fill_constants(re.sub(r"--.*", "", sql), OLDEST_RELEASE=OLDEST_RELEASE, HOLDER_END=HOLDER_END, **markers)
    return re.sub(r"\bns_", f"{namespace}_", filled).strip()


@lru_cache(maxsize=1024)
def _with_rows(statement: str, count: int, width: int) -> str:
    return statement.replace("<rows>", "VALUES " + ", ".join([f"({', '.join('?' * width)})"] * count))


class Sql:
    """Runs one namespace's statements on one connection."""

    def __init__(self, execute: Execute, namespace: str) -> None:
        self.execute = execute
        self.namespace = namespace
        self.text = statements(namespace)

    def run(self, name: str, *params: object) -> Sequence[Row]:
        """Runs the named statement, and returns its rows."""
        return self.execute(self.text[name], params)

    def run_rows(self, name: str, rows: Sequence[Row], *params: object) -> list[Row]:
        """Runs the named statement on all the rows, which take the place of its `<rows>`. `params` come before that.

        Unlike `executemany` it gives up the GIL once for many rows, and unlike JSON it parses nothing.
        """
        results: list[Row] = []
        done = 0
        while left := min(len(rows) - done, _MOST_ROWS):
            count = left - left % _ROW_STEP or left
            values = [*params, *chain.from_iterable(rows[done : done + count])]
            results += self.execute(_with_rows(self.text[name], count, len(rows[0])), values)
            done += count
        return results

    def column(self, name: str, *params: object) -> list[Any]:
        """Returns the first column of every row."""
        return [row[0] for row in self.run(name, *params)]

    def value(self, name: str, *params: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(self.text[name], params)
        return rows[0][0] if rows else None

    def changes(self, name: str, *params: object) -> int:
        """Runs the named write, and returns how many rows it changed."""
        self.run(name, *params)
        return int(self.value("changes"))

    def json(self, name: str, *params: object) -> Any:
        """The decoded value of a statement that returns one aggregate. Few of its strings recur, so none is cached."""
        return pydantic_core.from_json(self.execute(self.text[name], params)[0][0], cache_strings=False)
