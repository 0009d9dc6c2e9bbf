"""A handle on a named limit, to change it at run time."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treadle.context import AppContext
from treadle.limits.carry_over import are_versions, scaled
from treadle.limits.given_keys import gates_for
from treadle.limits.pauses import pause_gates
from treadle.limits.rules import describe_gate, rules_of
from treadle.limits.stored_keys import rule_name_of
from treadle.limits.stored_limits import given_name, is_named, numbers_in, read_pauses, rules_by_owner, rules_in
from treadle.model.asynchronous import async_version
from treadle.model.errors import InvalidOption, suggest
from treadle.model.names import check_count, check_flag
from treadle.model.rule_names import digest
from treadle.model.times import Duration, to_micros
from treadle.stores.records import all_records
from treadle.stores.types import GATE_PAUSES, OVERRIDES, SECOND, UNTIL_RESUMED, Change, LimitRule, Micros, Put


class Limit:
    """A handle on the limit that was declared with this `name`, from `App.limit`. What it sets outlives deploys.

    A `key` is the value that a job has at the limit's `per`, or a tuple of them. With no `key`, a method acts on the
    limit as a whole, and leaves what was set for single keys as it is.
    """

    def __init__(self, context: AppContext, name: str) -> None:
        self._context = context
        self.name = name

    def set(self, value: int, *, key: object = ...) -> None:
        """Replaces the declared `max`, or under Fair the weight of 1. A key's own value goes before the limit's."""
        check_count(value, "A limit's value")
        rules = self._find_rules()
        # During a deploy the store may have a Rate with another period. The value is for the one in this code.
        meant, *others = self._in_code() or rules
        if others or not all(are_versions(meant, name) for name in rules):
            raise InvalidOption(
                f"Several limits are named {self.name!r}, and one value cannot suit them all: {', '.join(rules)}. "
                "Give each its own name, or if a deploy is changing the limit, wait until it is done."
            )
        if rules[meant].get("kind") == "ordered":
            raise InvalidOption(f"{self.name!r} is an Ordered limit, which has no value to set. It can be paused.")
        gates = self._gates(rules, key)
        self._write(Put(OVERRIDES, gate, str(scaled(value, meant, rule_name_of(gate)))) for gate in gates)

    def reset(self, *, key: object = ..., all_keys: bool = False) -> None:
        """Undoes `set` for the same `key`. With `all_keys`, it undoes every `set` of this limit."""
        self._delete(OVERRIDES, key, all_keys)

    def pause(self, duration: Duration | None = None, *, key: object = ...) -> None:
        """Starts no job for this long, or until `resume`. Running jobs go on, and a longer pause is not cut short."""
        micros = None if duration is None else to_micros(duration, "A pause's duration")
        gates = self._gates(self._find_rules(), key)
        self._pause(gates, UNTIL_RESUMED if micros is None else self._context.store.now() + micros)

    def resume(self, *, key: object = ..., all_keys: bool = False) -> None:
        """Ends the pause of the same `key`. With `all_keys`, it ends every pause of this limit."""
        if read_pauses(self._context.store, self._delete(GATE_PAUSES, key, all_keys)) and key is not ...:
            self._context.logger.warning("The key stays paused, since all of the limit %r is paused", self.name)

    aset = async_version(set)
    areset = async_version(reset)
    apause = async_version(pause)
    aresume = async_version(resume)

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"

    def _in_code(self) -> dict[str, LimitRule]:
        return {
            rule["name"]: rule for rule in rules_of(self._context.all_limits()) if is_named(rule["name"], self.name)
        }

    def _find_rules(self) -> dict[str, LimitRule]:
        return find_rules(self._context, self.name)

    def _gates(self, rules: dict[str, LimitRule], key: object) -> list[str]:
        if key is ...:
            return list(rules)
        if not (keyed := [name for name, rule in rules.items() if rule["keyed"]]):
            raise InvalidOption(f"Leave out the key: {describe_gate(next(iter(rules)))} has no per, and so no keys.")
        return [gate for name in keyed for gate in gates_for(self._context, name, key)]

    def _delete(self, scope: str, key: object, all_keys: bool) -> list[str]:
        if not check_flag(all_keys, "all_keys"):
            gates = self._gates(self._find_rules(), key)
        elif key is not ...:
            raise InvalidOption("Give a key or all_keys=True, not both.")
        elif not (gates := [gate for gate in all_records(self._context.store, scope) if is_named(gate, self.name)]):
            self._find_rules()  # the records of a limit that has gone can be deleted, but a mistyped name is refused
        self._write(Put(scope, gate, None) for gate in gates)
        return gates

    def _write(self, puts: Iterable[Put]) -> None:
        self._context.store.apply(Change(puts=list(puts)))

    def _pause(self, gates: list[str], until: Micros) -> None:
        pause_gates(self._context.store, dict.fromkeys(gates, until))


class LimitChanged(InvalidOption):
    """A limit is no longer as a person saw it."""


class Reading(NamedTuple):
    """Some of a limit's overrides, or of its pauses, at one moment."""

    size: int
    version: str


class ShownLimit(Limit):
    """A limit that a person has seen. A change raises LimitChanged unless what it replaces is at the version `seen`."""

    def __init__(self, context: AppContext, name: str, seen: str) -> None:
        super().__init__(context, name)
        self._seen = seen

    def gates(self, key: object = ...) -> list[str]:
        """The gates that a change for this key is written to."""
        return self._gates(self._find_rules(), key)

    def read(self, scope: str, key: object = ..., *, all_keys: bool = False) -> Reading:
        """Reads the records of OVERRIDES or GATE_PAUSES that a change with these arguments would replace."""
        store = self._context.store
        if all_keys:
            return _reading(
                {gate: text for gate, text in all_records(store, scope).items() if is_named(gate, self.name)}
            )
        gates = self.gates(key)
        return _reading(dict(zip(gates, store.lookup([(scope, gate) for gate in gates]), strict=True)))

    def _write(self, puts: Iterable[Put]) -> None:
        store, puts = self._context.store, list(puts)
        texts = store.lookup([(put.scope, put.name) for put in puts])
        puts = [put._replace(expect=text) for put, text in zip(puts, texts, strict=True)]
        if all(put.value == put.expect for put in puts):  # as on the second click of a double click
            return
        is_as_seen = _reading({put.name: text for put, text in zip(puts, texts, strict=True)}).version == self._seen
        if not is_as_seen or store.apply(Change(puts=puts)) is None:
            raise LimitChanged("The limit has changed since you saw it, so nothing was done. This is how it is now.")

    def _pause(self, gates: list[str], until: Micros) -> None:
        ends = numbers_in(
            dict(zip(gates, self._context.store.lookup([(GATE_PAUSES, each) for each in gates]), strict=True))
        )
        # A pause that ends at about the same time is that of a double click.
        ends = {gate: end for gate, end in ends.items() if end > until - 5 * SECOND}
        self._write(Put(GATE_PAUSES, gate, str(ends.get(gate, until))) for gate in gates)


def _reading(records: Mapping[str, str | None]) -> Reading:
    stored = sorted((gate, text) for gate, text in records.items() if text is not None)
    return Reading(len(stored), digest(repr(stored)))


def known_rules(context: AppContext, owners: Mapping[str, list[LimitRule] | None]) -> dict[str, LimitRule]:
    """The rules in the app's code and those of the stored owners, by their own names."""
    return {rule["name"]: rule for rule in rules_of(context.all_limits())} | rules_in(owners)


def find_rules(context: AppContext, name: str) -> dict[str, LimitRule]:
    """The rules that were declared with this `name=`, in the app's code or in the store. It raises if there is none."""
    rules = known_rules(context, rules_by_owner(context.store))
    if found := {each: rule for each, rule in rules.items() if is_named(each, name)}:
        return found
    advice = suggest(name, filter(None, map(given_name, rules)))
    advice = advice or " A limit needs name='…', and the store learns of it when a worker starts."
    raise InvalidOption(f"There is no limit named {name!r}.{advice}")
