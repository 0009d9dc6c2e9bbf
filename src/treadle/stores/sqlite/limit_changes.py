"""What a changed LIMITS, OVERRIDES or GATE_PAUSES record does to the gates that it governs."""

from collections.abc import Iterable, Sequence

from treadle.stores.limit_records import read_rules
from treadle.stores.sqlite.overrides import Overrides
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import LIMITS, OVERRIDES, LimitRule, Put


def follow_limit_changes(tx: Transaction, puts: Sequence[Put]) -> None:
    """Gives buckets their new pace, and has the gates that these written records govern looked at again."""
    tx.gates.overrides = Overrides(tx.sql)
    for put in puts:
        if put.scope == LIMITS:
            for rule in _bucket_rules([put.value or "[]"]):
                _retime(tx, rule["name"], rule)
        elif put.scope == OVERRIDES:
            for rule in _bucket_rules(tx.sql.column("limit_records")):
                if put.name == rule["name"] or put.name.startswith(rule["name"] + "#"):
                    _retime(tx, put.name, rule)
    tx.gates.flush()
    if any(put.scope == LIMITS for put in puts):
        tx.sql.run("reopen_gates", tx.now)
    else:
        for put in puts:
            tx.sql.run("reopen_governed_gates", put.name, tx.now)


def _retime(tx: Transaction, name: str, rule: LimitRule) -> None:
    for gate in tx.sql.column("drawn_buckets", name, tx.now):
        tx.gates.retime(gate, rule)


def _bucket_rules(records: Iterable[str]) -> list[LimitRule]:
    """The buckets' rules in these LIMITS records. A damaged record has none."""
    return [rule for record in records for rule in read_rules(record) or () if rule["period"] and rule["burst"]]
