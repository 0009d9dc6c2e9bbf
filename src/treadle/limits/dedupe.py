"""Whether an enqueue makes a job. One that makes none returns the job that absorbed it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from treadle.limits.keys import Per, canonical, check_per, pick, with_meta
from treadle.model.errors import InvalidOption
from treadle.model.names import check_choice, check_name
from treadle.model.rule_names import digest
from treadle.model.times import Duration, to_micros
from treadle.stores.types import Dedupe, Micros

_UNTIL: tuple[Literal["started", "finished"], ...] = ("started", "finished")


class DedupeSetting(TypedDict):
    """A Unique, Throttle or Debounce as plain data, which a manifest can store."""

    kind: str
    per: list[str] | None
    key: str | None
    frees: Literal["started", "finished"] | Micros
    pause: Micros | None  # of a debounce
    max_wait: Micros | None
    topic: NotRequired[str]  # if the key is for one topic's messages only


class _Policy:
    """The base of Unique, Throttle and Debounce."""

    def __init__(self, per: Per | None, key: str | None, frees: Literal["started", "finished"] | Micros) -> None:
        kind = type(self).__name__
        if per is not None and key is not None:
            raise InvalidOption(f"{kind} takes per or key, not both.")
        if per is None and key is None and not isinstance(self, Unique):
            raise InvalidOption(f"{kind} needs per='a parameter', or key='any name' for one key for the whole task.")
        self.setting = DedupeSetting(
            kind=kind,
            per=None if per is None else check_per(per, kind),
            key=None if key is None else _check_key(key, kind),
            frees=frees,
            pause=None,
            max_wait=None,
        )


def _check_key(key: object, kind: str) -> str:
    """Checks a dedupe key. The key is hashed as given, so it may be longer than a name."""
    return key if isinstance(key, str) and key.strip() and "\0" not in key else check_name(key, f"{kind}'s key")


class Unique(_Policy):
    """One job for a key, until it has started or finished. With neither `per` nor `key`, all arguments are the key."""

    def __init__(
        self, *, per: Per | None = None, key: str | None = None, until: Literal["started", "finished"] = "started"
    ) -> None:
        super().__init__(per, key, check_choice(until, "Unique's until", _UNTIL))


class Throttle(_Policy):
    """The first call runs at once, and the calls of the next `period` make no job."""

    def __init__(self, period: Duration, *, per: Per | None = None, key: str | None = None) -> None:
        super().__init__(per, key, to_micros(period, "Throttle's period", positive=True))


class Debounce(_Policy):
    """Runs with the last call's arguments once calls pause for `period`. A call after the start makes a new job."""

    def __init__(
        self, period: Duration, *, per: Per | None = None, key: str | None = None, max_wait: Duration | None = None
    ) -> None:
        super().__init__(per, key, "started")
        self.setting["pause"] = to_micros(period, "Debounce's period", positive=True)
        if max_wait is not None:
            self.setting["max_wait"] = to_micros(max_wait, "Debounce's max_wait", positive=True)


def check_dedupe(value: object, what: str) -> DedupeSetting:
    """Checks a `dedupe` option, and returns it as plain data."""
    if not isinstance(value, _Policy):
        raise InvalidOption(f"{what} must be Unique(…), Throttle(…) or Debounce(…), not {value!r:.80}.")
    return value.setting


def dedupe_of(task: str, setting: DedupeSetting, values: Mapping[str, Any], meta: Mapping[str, str]) -> Dedupe:
    """The store's Dedupe for a job with these argument values and this meta."""
    subject: Any = values
    if setting["key"] is not None:
        subject = setting["key"]
    elif setting["per"] is not None:
        subject = {path: pick(with_meta(values, meta), path) for path in setting["per"]}
    topic = [setting["topic"]] if "topic" in setting else []
    key = digest(canonical([task, setting["kind"], subject, *topic]))
    return Dedupe(key, setting["frees"], setting["pause"] is not None, setting["max_wait"])


def apart_by_meta(dedupe: Dedupe, paths: Iterable[str], meta: Mapping[str, str]) -> Dedupe:
    """Keeps debounced calls apart if they differ in a meta entry that one of these limits' paths names.

    A debounced job takes the latest call's limit keys but keeps its own meta, so the two must agree.
    """
    if not dedupe.replace:
        return dedupe
    entries = with_meta({}, meta)
    key, *parts = dedupe.key.split()
    parts += [digest(canonical([path, entries[path]])) for path in paths if path in entries]
    return dedupe._replace(key=" ".join([key, *sorted(set(parts))]))


def first_wait(setting: DedupeSetting, delay: Micros) -> Micros:
    """How long a new job waits: the caller's delay, or a debounce's pause if that is longer."""
    if setting["pause"] is None:
        return delay
    wait = max(delay, setting["pause"])
    return min(wait, setting["max_wait"] or wait)
