"""Faults put into a scratch copy of the SQLite store, to show that the checker can fail."""

import shutil
from pathlib import Path
from typing import NamedTuple

import treadle


class Mutation(NamedTuple):
    file: str
    edits: dict[str, str]
    caught_as: set[str]  # any of these checks
    faults: int = 0  # freezes of a supervisor

    def apply(self, folder: Path) -> None:
        shutil.copytree(Path(treadle.__file__).parent, folder / "treadle")
        path = folder / "treadle/stores/sqlite" / self.file
        text = path.read_text()
        for old, new in self.edits.items():
            if text.count(old) != 1:
                raise LookupError(f"{self.file} no longer has exactly one {old!r}")
            text = text.replace(old, new)
        path.write_text(text)


MUTATIONS = {
    "token": Mutation(
        "settle.py",
        {" or job.token != outcome.token": "", "held_under != outcome.token": "held_under is None"},
        {"outcome", "rerun"},
        faults=3,
    ),
    "renewal": Mutation("sql/exchange.sql", {" expires_at = excluded.expires_at,": ""}, {"rerun"}),
    "permit": Mutation("transitions.py", {"tx.gates.give_back(gate)": "pass"}, {"left over"}),
}

LIMIT_MUTATIONS: dict[str, Mutation] = {}
