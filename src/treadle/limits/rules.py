"""When a job may start. Limits hold across all workers and drop nothing."""

from collections.abc import Iterable, Sequence
from typing import NotRequired, TypedDict

from treadle.limits.keys import Per, check_path, check_per
from treadle.model.errors import InvalidOption
from treadle.model.names import check_count, check_flag, check_name
from treadle.model.rule_names import GATE, rule_name
from treadle.model.times import Duration, to_micros
from treadle.stores.types import DAMAGED_PREFIX, LimitRule, Micros


class LimitSetting(TypedDict):
    """A Concurrency, Rate, Ordered or Fair as plain data, which a manifest can store."""

    kind: str
    name: str | None  # as the user gave it, until `name_limits` replaces it with the name of the rule
    per: list[str]
    max: int
    period: Micros | None
    burst: int | None
    skip_failed: bool
    cost: NotRequired[str]


class _Limit:
    """The base of Concurrency, Rate, Ordered and Fair."""

    def __init__(self, max: int, per: Per, name: str | None) -> None:
        kind = type(self).__name__
        self.setting = LimitSetting(
            kind=kind,
            name=None if name is None else check_name(name, f"{kind}'s name"),
            per=check_per(per, kind),
            max=check_count(max, f"{kind}'s max"),
            period=None,
            burst=None,
            skip_failed=False,
        )


class Concurrency(_Limit):
    """At most `max` jobs run at once. With no `per`, one limit covers the task. Tasks share one by its `name`."""

    def __init__(self, max: int, *, per: Per = (), name: str | None = None) -> None:
        super().__init__(max, per, name)


class Rate(_Limit):
    """Never more than `max` starts in any `period`. With `burst`, a token bucket of that size instead.

    `cost` names the integer parameter, dotted for a field, that says how much of `max` a start uses. It may be 0.
    A cost that could never fit is refused at enqueue. But the `max` of a limit with a `name` can be changed at run
    time, so there the job is stored, and fails if it still cannot fit when its turn comes.

    Under a queue's limit, a task that lacks the parameter costs 0. Where tasks share a `name`, one that gives no `cost`
    uses 1 for each start.
    """

    def __init__(
        self,
        max: int,
        period: Duration = 1,
        *,
        per: Per = (),
        name: str | None = None,
        burst: int | None = None,
        cost: str | None = None,
    ) -> None:
        super().__init__(max, per, name)
        self.setting["period"] = to_micros(period, "Rate's period", positive=True)
        self.setting["burst"] = None if burst is None else check_count(burst, "Rate's burst")
        if cost is not None:
            self.setting["cost"] = check_path(cost, "Rate's cost")


class Ordered(_Limit):
    """Runs jobs one at a time, in the order enqueued.

    A retrying job keeps its place. So does a failed job, until it is retried, cancelled or removed, unless
    `skip_failed`.
    """

    def __init__(self, *, per: Per = (), name: str | None = None, skip_failed: bool = False) -> None:
        super().__init__(1, per, name)
        self.setting["skip_failed"] = check_flag(skip_failed, "Ordered's skip_failed")


class Fair(_Limit):
    """Shares a queue's starts among keys. It goes in a queue's `limits`, at most once.

    Within one priority, the keys that have work take turns, in proportion to their weights. A weight is 1 until
    `app.limit(name).set` changes it. No job is held back while a slot is free, and each key keeps its own order.
    Jobs whose task lacks the parameter, or whose meta lacks the entry, share the key of None.
    """

    def __init__(self, *, per: Per, name: str | None = None) -> None:
        super().__init__(1, per, name)
        if not self.setting["per"]:
            raise InvalidOption("Fair needs a key to share by, such as per='tenant' or per=Meta('tenant').")


def check_limits(value: object, what: str, *, of_queue: bool = False) -> list[LimitSetting]:
    """Checks the `limits` option of a task or a queue, and returns it as plain data."""
    limits = [value] if isinstance(value, _Limit) else value
    if not isinstance(limits, list | tuple) or not all(isinstance(each, _Limit) for each in limits):
        kinds = "Concurrency(…), Rate(…)" + (", Ordered(…) and Fair(…)" if of_queue else " and Ordered(…)")
        raise InvalidOption(f"{what} must be a list of {kinds}, not {value!r:.80}.")
    fair = sum(isinstance(each, Fair) for each in limits)
    if fair and not of_queue:
        raise InvalidOption("Fair orders a whole queue, so a task cannot have it. Use app.queue(…, limits=[Fair(…)]).")
    if fair > 1:
        raise InvalidOption(f"{what} can have only one Fair. For a key of several parts, give its per a tuple.")
    return [each.setting for each in limits]


def name_limits(limits: Sequence[LimitSetting], scope: str, owner: str) -> list[LimitSetting]:
    """Gives each limit of a task or a queue the name of its rule. Of two with one name, the stricter values stand."""
    named: dict[str, LimitSetting] = {}
    for limit in limits:
        where, whose = (scope, owner) if limit["name"] is None else ("name", limit["name"])
        name = rule_name(limit["kind"], where, whose, limit["per"], limit["period"], limit["burst"], limit.get("cost"))
        other = named.get(name, limit)
        for option in "per", "cost":
            if other.get(option) != limit.get(option):
                raise InvalidOption(
                    f"{describe_gate(name)} is given twice, each with another {option}. Give each its own name."
                )
        named[name] = limit | {
            "name": name,
            "max": min(limit["max"], other["max"]),
            "burst": min(filter(None, (limit["burst"], other["burst"])), default=None),
            "skip_failed": limit["skip_failed"] and other["skip_failed"],
        }
    return list(named.values())


def check_shared(limits: Iterable[LimitSetting]) -> None:
    """Raises InvalidOption if limits that share a gate disagree on its size."""
    sizes: dict[str | None, object] = {}
    for limit in limits:
        size = limit["max"], limit["period"], limit["burst"]
        if sizes.setdefault(limit["name"], size) != size:
            raise InvalidOption(f"{describe_gate(str(limit['name']))} is declared twice, with different values.")


def rules_of(limits: Sequence[LimitSetting]) -> list[LimitRule]:
    """The rules that a store applies at each claim."""
    return [rule_of(each) for each in limits]


def rule_of(limit: LimitSetting) -> LimitRule:
    """The rule for a limit that `name_limits` has named."""
    rule = LimitRule(
        name=str(limit["name"]),
        keyed=bool(limit["per"]),
        per=limit["per"],
        max=limit["max"],
        period=limit["period"],
        burst=limit["burst"],
    )
    if "cost" in limit:
        rule["cost"] = limit["cost"]
    if limit["kind"] == "Fair":
        rule["kind"] = "fair"
    elif limit["kind"] == "Ordered":
        rule |= {"kind": "ordered", "skip_failed": limit["skip_failed"]}
    return rule


def describe_gate(gate: str) -> str:
    """A gate's name in words, for people."""
    if gate.startswith(DAMAGED_PREFIX):
        scope, _, owner = gate.removeprefix(DAMAGED_PREFIX).partition(":")
        return f"the limits of {scope} {owner!r}"
    if not (parts := GATE.fullmatch(gate)):
        return gate
    whose = "named" if parts["scope"] == "name" else f"of {parts['scope']}"
    return f"the {parts['kind']} limit {whose} {parts['owner']!r}" + (
        f" for key {parts['key']}" if parts["key"] else ""
    )
