"""Deciding whether a ready job may start."""

from collections.abc import Iterable, Mapping, Sequence

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.candidates import Candidate
from treadle.stores.sqlite.rules import NO_RULES, JobRules, LaneRules, job_rules, lane_rules
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import LimitRule


class Limits:
    """The limits that one exchange applies. A claim opens no gate and changes no gate's front, so it caches both."""

    def __init__(self, tx: Transaction, lanes: Mapping[int, tuple[str, str]], *, limited: bool) -> None:
        self.of_job: dict[int, JobRules] = {}  # by seq, for the candidates given to `read_ahead`
        self._tx = tx
        self._lanes = lanes  # the queue and the task of each
        self._limited = limited  # whether there is any LIMITS record
        self._rules: dict[int, LaneRules] = {}  # of the lanes that have any
        self._lanes_read: set[int] = set()
        self._has_overrides = False  # not looked for until a candidate has a gate
        self._shut: set[tuple[int, str]] = set()
        self._fronts: dict[str, int | None] = {}

    def govern_any(self, lanes: Iterable[int]) -> bool:
        """Whether any of these lanes has a rule."""
        if not self._limited:
            return False
        wanted = set(lanes)
        if unread := wanted - self._lanes_read:
            self._read_rules(unread)
        return not wanted.isdisjoint(self._rules)

    def read_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Finds the candidates' rules, and reads their gates, ranks and fronts with one statement for each kind."""
        self.govern_any([row[3] for row in candidates])
        of_job, of_lane = self.of_job, self._rules.get
        counted: list[tuple[str, LimitRule]] = []
        ordered: list[str] = []
        fair: list[str] = []
        for row in candidates:
            job = row[-1]
            keys, ordered_gates = (job[3], job[4]) if job else (None, None)
            rules = of_job[row[2]] = job_rules(of_lane(row[3], NO_RULES), keys, ordered_gates)
            counted += rules.counted
            ordered += rules.ordered_gates
            if rules.fair:
                fair.append(rules.fair.gate)
        if counted or ordered or fair:
            if self._tx.gates.overrides.exist:
                self._has_overrides = True
                self._tx.gates.overrides.read_ahead([*dict(counted), *ordered, *fair])
            self._tx.gates.read_ahead(counted)
            self._tx.ranks.read_ahead(fair)
        if unread := [gate for gate in ordered if gate not in self._fronts]:
            self._fronts.update(zip(unread, self._tx.sql.json("ordered_gate_fronts", to_json(unread)), strict=True))

    def shut_gate(self, seq: int, lane: int, rules: JobRules) -> str | None:
        """The first gate that has another job in front or is shut. Costs are not tried here."""
        for gate in rules.ordered_gates:
            if self._fronts[gate] != seq:
                return gate
        if self._has_overrides:
            tried: Iterable[tuple[str, LimitRule]] = (*rules.pausable.items(), *rules.gates.items())
        else:
            tried = rules.counted  # only a pause shuts the others
        for gate, rule in tried:
            if self.is_shut(lane, gate, rule):
                return gate
        return None

    def is_shut(self, lane: int, gate: str, rule: LimitRule) -> bool:
        """Whether the gate refuses a start from this lane now."""
        if self._shut and (lane, gate) in self._shut:
            return True
        if is_shut := self._tx.gates.is_shut(gate, rule):
            self._shut.add((lane, gate))
        return is_shut

    def _read_rules(self, lanes: set[int]) -> None:
        self._lanes_read |= lanes
        names = {lane: (f"task:{self._lanes[lane][1]}", f"queue:{self._lanes[lane][0]}") for lane in lanes}
        found = self._tx.sql.json("limits_named", to_json(list({name for pair in names.values() for name in pair})))
        for lane, pair in names.items() if found else ():
            if (rules := lane_rules(*[(name, found[name]) for name in pair if name in found])) is not NO_RULES:
                self._rules[lane] = rules
