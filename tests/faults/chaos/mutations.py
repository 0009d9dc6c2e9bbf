"""Faults put into a scratch copy of Treadle, which then runs on SQLite, to show that the checker can fail."""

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
        path = folder / "treadle" / self.file
        text = path.read_text()
        for old, new in self.edits.items():
            if text.count(old) != 1:
                raise LookupError(f"{self.file} no longer has exactly one {old!r}")
            text = text.replace(old, new)
        path.write_text(text)


MUTATIONS = {
    "token": Mutation(
        "stores/sqlite/settle.py",
        {" or job.token != outcome.token": "", "held_under != outcome.token": "held_under is None"},
        {"outcome", "rerun"},
        faults=3,
    ),
    "renewal": Mutation(  # by a heartbeat, and by a claim, which alone may keep a busy worker's lease
        "stores/sqlite/sql/exchange.sql",
        {" expires_at = excluded.expires_at,": "", "number), expires_at = excluded.expires_at": "number)"},
        {"rerun"},
    ),
    "permit": Mutation(
        "stores/sqlite/gates.py",
        {"def give_back(self, names: Sequence[str]) -> None:": "def give_back(self, _, names=()):"},
        {"left over"},
    ),
    "step error": Mutation(
        "workflows/steps.py", {'step.text, state="failed"': 'step.text, state="running"'}, {"workflow replay"}
    ),
    "signal": Mutation("workflows/inbox.py", {"Put(scope, value.record, None), ": ""}, {"workflow signal"}),
    "undo": Mutation("workflows/undo_calls.py", {"{_LAST_PLACE - order:09}": "{order:09}"}, {"workflow undo"}),
}

# For the run of deploys and an operator's actions.
LIMIT_MUTATIONS = {
    "strictest": Mutation("tasks/live_limits.py", {'min(each["max"] for': 'max(each["max"] for'}, {"deploy"}),
    "new key": Mutation(
        "stores/sqlite/rules.py",
        {'key_for.get(rule["name"])) is None': 'key_for.get(rule["name"], "")) is None'},
        {"deploy"},
    ),
    "queue": Mutation("stores/sqlite/limits.py", {'f"queue:{self._lanes[lane][0]}"': '"queue:default"'}, {"move"}),
    "override": Mutation(
        "stores/sqlite/overrides.py",
        {"self._number(OVERRIDES, gate)": 'max(self._number(OVERRIDES, gate), rule["max"])'},
        {"override"},
    ),
    "pause": Mutation("stores/sqlite/overrides.py", {"self._number(GATE_PAUSES, gate)": "0"}, {"pause"}),
    "cost": Mutation("stores/sqlite/costs.py", {"costs[gate] = int(cost)": "costs[gate] = 1"}, {"cost"}),
    "weight": Mutation("stores/sqlite/ranks.py", {"1 / weight": "1"}, {"fairness"}),
}
