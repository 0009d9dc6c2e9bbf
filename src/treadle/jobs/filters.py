"""The conditions of a query: those that a store's indexes answer, and those tested here on each job."""

import heapq
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import chain, islice
from typing import Any, Self, TypedDict

from treadle.context import AppContext
from treadle.jobs.arguments import readable_arguments
from treadle.jobs.backlog import read_pages
from treadle.jobs.controls import is_archived, is_dismissed
from treadle.jobs.error_groups import error_group
from treadle.jobs.outcomes import read_errors
from treadle.jobs.spec import read_spec
from treadle.jobs.terms import Terms
from treadle.jobs.time_range import back_to, position_at
from treadle.model.errors import InvalidOption, TreadleError
from treadle.model.names import check_choice, check_flag, check_name
from treadle.model.times import to_datetime, to_moment
from treadle.stores.protocol import Store
from treadle.stores.types import STATES, Micros, Selection, State, StoredJob
from treadle.tasks.options import Check, check_arguments, check_meta, check_options

PAGE = 200


class Filters(TypedDict, total=False):
    """The conditions that `filter` takes."""

    task: str
    queue: str
    state: State | Sequence[State]
    args: Mapping[str, Any] | Terms  # the arguments contain these values
    meta: Mapping[str, str] | Terms
    error: str  # the type of the last error
    error_group: str  # the last error's group, as `treadle status --json` and the dashboard name it
    parent: str
    correlation_id: str
    archived: bool | date
    dismissed: bool  # archived, and not failed since
    since: datetime  # enqueued at this time or later
    until: datetime  # enqueued before this time


@dataclass(frozen=True)
class Conditions:
    """What a query asks for: a selection that the store answers, and tests to run on each job that it returns."""

    selection: Selection = Selection()  # noqa: RUF009
    tests: tuple[Callable[[StoredJob], bool], ...] = ()
    tests_of_state: tuple[Callable[[StoredJob], bool], ...] = ()  # those of `tests` whose answer can change
    reads_args: bool = False
    aliases: Sequence[str] = ()  # other names of the selection's task, whose jobs match too
    since: Micros | None = None  # these two bound what is read; `tests` has the exact conditions
    until: Micros | None = None

    def narrowed(self, context: AppContext, filters: Mapping[str, Any]) -> Self:
        """These conditions and the filters together."""
        given = check_options(filters, _CHECKS, "filter()")
        old = self.selection
        names: list[Any] = [old.task, *self.aliases]
        queue = given.get("queue", old.queue)
        if "task" in given:
            names = [name for name in context.aliases.all_names([given["task"]]) if old.task is None or name in names]
        states = given.get("state", old.states)
        if not names or old.queue not in (None, queue):
            states = []
        elif old.states is not None:
            states = [state for state in states or () if state in old.states]
        tests = {name: _test(context, name, wanted) for name, wanted in given.items() if name not in _INDEXED}
        return replace(
            self,
            selection=Selection(names[0] if names else old.task, queue, states),
            aliases=names[1:],
            tests=(*self.tests, *tests.values()),
            tests_of_state=(
                *self.tests_of_state,
                *(tests[name] for name in ("error", "error_group", "archived", "dismissed") if name in tests),
            ),
            reads_args=self.reads_args or "args" in given,
            since=given.get("since", self.since),
            until=given.get("until", self.until),
        )

    def pages(self, store: Store, before: int | None, *, payloads: bool, size: int) -> Iterator[list[StoredJob]]:
        """Reads the jobs that the selection covers, newest first. It runs no test on them."""
        if self.until is not None:
            before = position_at(store, self.until, before)
        pages = self._selected(store, before, payloads=payloads, size=size)
        return pages if self.since is None else back_to(self.since, pages)

    def _selected(self, store: Store, before: int | None, *, payloads: bool, size: int) -> Iterator[list[StoredJob]]:
        selections = [self.selection, *(self.selection._replace(task=alias) for alias in self.aliases)]
        pages = [read_pages(store, each, before, payloads=payloads, size=size) for each in selections]
        if not self.aliases:
            return pages[0]
        jobs = heapq.merge(*map(chain.from_iterable, pages), key=lambda job: -job.seq)
        return iter(lambda: list(islice(jobs, size)), [])

    def matching(
        self, store: Store, before: int | None = None, *, payloads: bool = False, size: int = PAGE
    ) -> Iterator[list[StoredJob]]:
        """Reads the jobs that meet every condition, newest first, in pages that are not empty."""
        if self.selection.states == []:
            return
        for page in self.pages(store, before, payloads=payloads or self.reads_args, size=size):
            if matching := [job for job in page if self.passes(job)]:
                yield matching

    def still_matches(self, job: StoredJob) -> bool:
        """Whether a job that matched earlier does now. It needs no payloads."""
        return self.selects(job.task, job.queue, job.state) and all(test(job) for test in self.tests_of_state)

    def selects(self, task: str, queue: str, state: State) -> bool:
        """Whether the selection covers jobs with these values."""
        wanted = self.selection
        return (
            (wanted.task in (None, task) or task in self.aliases)
            and wanted.queue in (None, queue)
            and (wanted.states is None or state in wanted.states)
        )

    def passes(self, job: StoredJob) -> bool:
        """Whether the job passes every test."""
        return all(test(job) for test in self.tests)


def _states(value: Any, what: str) -> list[State]:
    words = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return list({check_choice(word, "A state", STATES): None for word in words})


def _archived(value: object, what: str) -> bool | date:
    if isinstance(value, datetime) or not isinstance(value, bool | date):
        raise InvalidOption(f"{what} must be True, False or a date, not {value!r:.80}.")
    return value


def _or_terms(check: Check) -> Check:
    return lambda value, what: value if isinstance(value, Terms) else check(value, what)


_INDEXED = "task", "queue", "state"
_CHECKS: dict[str, Check] = {
    "task": check_name,
    "queue": check_name,
    "state": _states,
    "args": _or_terms(check_arguments),
    "meta": _or_terms(check_meta),
    "error": check_name,
    "error_group": check_name,
    "parent": check_name,
    "correlation_id": check_name,
    "archived": _archived,
    "dismissed": check_flag,
    "since": to_moment,
    "until": to_moment,
}


def _test(context: AppContext, name: str, wanted: Any) -> Callable[[StoredJob], bool]:
    match name:
        case "args" if isinstance(wanted, Terms):
            return _terms_test(context, wanted)
        case "meta" if isinstance(wanted, Terms):
            return lambda job: wanted.match(read_spec(job.spec).meta)
        case "args":
            return _arguments_test(context, wanted)
        case "meta":
            return lambda job: wanted.items() <= read_spec(job.spec).meta.items()
        case "archived" if isinstance(wanted, bool):
            return lambda job: is_archived(job) is wanted
        case "archived":
            return lambda job: is_archived(job) and to_datetime(job.finished_at or 0).date() == wanted
        case "dismissed":
            return lambda job: is_dismissed(job) is wanted
        case "error":
            return lambda job: any(last.type.casefold() == wanted.casefold() for last in read_errors(job.errors)[-1:])
        case "error_group":
            return lambda job: error_group(read_errors(job.errors)) == wanted
        case "since":
            return lambda job: job.enqueued_at >= wanted
        case "until":
            return lambda job: job.enqueued_at < wanted
    return lambda job: getattr(read_spec(job.spec), name) == wanted


def _terms_test(context: AppContext, terms: Terms) -> Callable[[StoredJob], bool]:
    """A test that the terms match the arguments as they are shown, or as the handler would get them."""

    def test(job: StoredJob) -> bool:
        with suppress(TreadleError, ValueError, RecursionError):  # arguments that cannot be read match nothing
            if terms.match(readable_arguments(job)):
                return True
            if definition := context.find_definition(job.task):
                return terms.match(definition.signature.decode(job.args))
        return False

    return test


def _arguments_test(context: AppContext, wanted: Mapping[str, Any]) -> Callable[[StoredJob], bool]:
    """A test that a value matches in its JSON form, or where this app has the task, as the handler would get it."""
    from treadle.tasks.values.plain import contains, plain_codec

    try:
        plain = plain_codec("The filter").to_plain(wanted)
    except ValueError:
        plain = wanted

    def test(job: StoredJob) -> bool:
        with suppress(ValueError, RecursionError):  # arguments that cannot be read match nothing
            if contains(json.loads(job.args), plain):
                return True
            if definition := context.find_definition(job.task):
                return contains(definition.signature.decode(job.args), wanted)
        return False

    return test
