"""Keeps a worker's declarations in the store for as long as it runs."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from treadle.context import AppContext
from treadle.enqueue.stored_rules import FRESH_SECONDS
from treadle.model.constants import TASKS
from treadle.stores.limit_records import read_rules
from treadle.stores.records import all_records
from treadle.stores.types import DECLARED, LIMITS
from treadle.tasks.declarations import EDITION, Declarations, Written, origin_of, write_declarations
from treadle.tasks.held_names import HeldNames, hold_names
from treadle.tasks.live_limits import live_records
from treadle.tasks.new_orders import NewOrders, order_queued_jobs
from treadle.worker.lease import Lease

_INTERVAL = 1.0  # seconds between checks
_FIRST_READS = 3  # so that one slow read at the start does not pass for distance


class Declarer:
    """Declares for one worker, and again when other workers come or go, or the store loses or damages a record.

    The claim thread calls `declare` and `confirm`. After that, only the maintenance thread calls `check`.
    `on_round_trip` gets the seconds that each read of the edition took, which show how far away the store is.
    """

    def __init__(
        self, context: AppContext, declared: Declarations, lease: Lease, on_round_trip: Callable[[float], None]
    ) -> None:
        self._on_round_trip = on_round_trip
        self._context = context
        self._declared = declared
        self._lease = lease
        self._check_at = 0.0
        self._origin = ""  # of the edition at its last whole declaration
        self._seen: object = None  # all that the last check read
        self._others: Mapping[str, str] = {}  # the DECLARED records of workers that have other limits
        self._damaged: Mapping[str, str] = {}  # the LIMITS records that it has logged
        self._new_orders: list[tuple[float, NewOrders]] = []  # each with the time by which every producer knows of it

    def declare(self) -> HeldNames:
        """Takes the task names and writes the declarations. Raises IncompatibleStore if another app holds a name."""
        held = hold_names(self._context.store, self._declared.app, self._declared.all_tasks)
        self._note(write_declarations(self._context.store, self._declared, as_worker=True), is_whole=True)
        return held

    def confirm(self) -> None:
        """Writes the limits again once the worker is listed, since until then others take them for a dead worker's."""
        if self._declared.record_name:
            store = self._context.store
            self._note(write_declarations(store, self._declared, as_worker=True, only_limits=True, force_edition=True))
        for _ in range(_FIRST_READS):
            self._read_edition()
        self._check_at = time.monotonic() + _INTERVAL

    def check(self) -> bool:
        """Mends what has changed in the store, at most once a second. Returns whether the store had lost its data."""
        if time.monotonic() < self._check_at:
            return False
        self._check_at = time.monotonic() + _INTERVAL
        store = self._context.store
        edition, *own_record = self._read_edition()
        limits, trusts = all_records(store, LIMITS), self._lease.trusts_others()
        left = self._others.keys() - live_records(store) if self._others and trusts else set()
        was_lost = False
        if left or (edition, own_record, limits) != self._seen:
            self._log_damage(limits)
            was_lost = self._mend(origin_of(edition), has_record=None not in own_record)
            self._seen = edition, own_record, limits
        while self._new_orders and self._new_orders[0][0] <= time.monotonic():
            order_queued_jobs(store, self._new_orders[0][1], self._declared.by_name)
            del self._new_orders[0]
        return was_lost

    def _read_edition(self) -> list[str | None]:
        """Returns the edition, and then this worker's own record if it has limits."""
        keys, began = [(DECLARED, name) for name in (EDITION, self._declared.record_name) if name], time.perf_counter()
        found = self._context.store.lookup(keys)
        self._on_round_trip(time.perf_counter() - began)
        return found

    def _mend(self, origin: str, *, has_record: bool) -> bool:
        store, declared = self._context.store, self._declared
        if was_lost := origin != self._origin or None in store.lookup([(TASKS, name) for name in declared.by_name]):
            self._context.logger.warning(
                "%s has lost this worker's declarations, and perhaps its jobs. Declaring again", store.description
            )
            self._lease.note_interruption()  # the other workers' leases went too
            hold_names(store, declared.app, declared.all_tasks)
        if was_lost or not has_record:
            store.heartbeat(self._lease.owner)
        presumed = {} if self._lease.trusts_others() else {**self._others, **all_records(store, DECLARED)}
        presumed.pop(EDITION, None)
        write = partial(write_declarations, store, declared, as_worker=True, presumed_live=presumed)
        self._note(write(only_limits=not was_lost), is_whole=was_lost)
        return was_lost

    def _note(self, written: Written, *, is_whole: bool = False) -> None:
        if is_whole:
            self._origin = written.origin
        self._others = written.others
        if written.new_orders:
            self._new_orders.append((time.monotonic() + FRESH_SECONDS, written.new_orders))

    def _log_damage(self, limits: Mapping[str, str]) -> None:
        damaged = {name: text for name, text in limits.items() if read_rules(text) is None}
        for name, _ in damaged.items() - self._damaged.items():
            self._context.logger.error(
                "The limit record %r is damaged. Its jobs wait until a worker that declares it writes it again",
                name,
            )
        self._damaged = damaged
