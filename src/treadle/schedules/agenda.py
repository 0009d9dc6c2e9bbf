"""Ticking the added schedules that are due, many to a read and to a write."""

import random
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor

from treadle.context import AppContext
from treadle.model.constants import QUEUES, TASKS
from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.schedules.added import ADDED, AGENDA, AddedSchedule, move_cursor, read_added
from treadle.schedules.overlap import RecentJobs
from treadle.schedules.read_ahead import ReadAhead
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.schedules.ticks import Round, Ticked, keys_to_advance, store_ticks
from treadle.stores.protocol import Reader, Store
from treadle.stores.types import MAX_WRITE_CHARS, Change, Micros, Put

FIRST_PAGE = 100  # places in the agenda that every round reads
_BATCH = 500  # schedules in one read and one write
_JOBS_IN_A_WRITE = 2000  # a schedule that is catching up makes many
_PAGE = 10_000  # further places, for a backlog
_ROUND_SECONDS = 5.0  # after which no batch begins, since the rest of maintenance is waiting


def tick_of(place: str) -> Micros:
    """The time of the tick that a place in the agenda stands for."""
    return int(place.partition(" ")[0])


def _name_of(place: str) -> str:
    return place.partition(" ")[2]


def due_places(store: Store, first: Sequence[str], now: Micros, failed: Container[str]) -> list[str]:
    """The places that are due, given the agenda's first page. It reads one more page if all of those are due."""
    places = list(first)
    if len(places) >= FIRST_PAGE and tick_of(places[-1]) <= now:
        places += store.records(AGENDA, after=places[-1], limit=_PAGE)
    return [place for place in places if tick_of(place) <= now and place not in failed]


class AgendaTicker:
    """Ticks added schedules for one round. `on_fault` gets the place of each that cannot tick, which stops no other."""

    def __init__(self, context: AppContext, round: Round, on_fault: Callable[[str, Exception], None]) -> None:
        self._context = context
        self._round = round
        self._on_fault = on_fault

    def tick(self, places: Sequence[str], threads: int) -> None:
        """Ticks the schedules at these places, or as many as there is time for.

        With several `threads`, one batch is prepared while another waits for the store.
        """
        batches = [places[at : at + _BATCH] for at in range(0, len(places), _BATCH)]
        random.shuffle(batches)  # so that workers share a backlog, and do not all race for its front
        end = time.monotonic() + _ROUND_SECONDS
        if (threads := min(threads, len(batches))) <= 1:
            self._tick_batches(batches, end)
            return
        with ThreadPoolExecutor(threads, "treadle-tick") as pool:
            for each in [pool.submit(self._tick_batches, batches, end) for _ in range(threads)]:
                each.result()

    def _tick_batches(self, batches: list[Sequence[str]], end: float) -> None:
        while time.monotonic() < end:
            try:
                batch = batches.pop()
            except IndexError:
                return
            batches += [left for left in self._tick_batch(batch) if left]

    def _tick_batch(self, places: Sequence[str]) -> list[Sequence[str]]:
        """Makes one write. Returns the batches that are left of these places."""
        reader = ReadAhead(self._context.store)
        ticked: dict[str, Ticked] = {}
        names: set[str] = set()
        later, chars, jobs = [], 0, 0
        for place, (found, recent) in self._read(reader, places).items():
            if chars >= MAX_WRITE_CHARS or jobs >= _JOBS_IN_A_WRITE or found.schedule.name in names:
                later.append(place)
                continue
            try:
                change = self._advance(reader, place, found, recent)
            except (StoreUnavailable, IncompatibleStore):
                raise
            except Exception as error:
                self._on_fault(place, error)
                continue
            ticked[place] = Ticked(found.schedule, change)
            names.add(found.schedule.name)
            chars += len(found.schedule.args) * (len(change.jobs) + 2)
            jobs += len(change.jobs)
        done = list(ticked)
        try:
            if not ticked or store_ticks(self._context, list(ticked.values()), _recount):
                return [later]
        except (StoreUnavailable, IncompatibleStore):
            raise
        except Exception as error:
            if len(done) == 1:
                self._on_fault(done[0], error)
                return [later]
        # In halves, or one schedule that keeps changing, or that the store refuses, would hold up all the others.
        return [later, done[len(done) // 2 :], done[: len(done) // 2]]

    def _read(self, reader: ReadAhead, places: Sequence[str]) -> dict[str, tuple[AddedSchedule, RecentJobs]]:
        """Reads all that the schedules need. It leaves out those that another worker has ticked, or that are gone."""
        names = list(map(_name_of, places))
        keys = [*((AGENDA, place) for place in places), *((ADDED, name) for name in names)]
        texts = reader.lookup(keys + keys_to_advance(names, names))
        read, strays = {}, []
        for place, name, is_there, text in zip(places, names, texts, texts[len(places) :], strict=False):
            if is_there is None:
                continue
            if found := read_added(name, text):
                read[place] = found, RecentJobs(reader, [name], found.cursor.last_job)
            elif text is None:  # left by a corrupt record, which could not name its place
                strays.append(place)
            else:
                fault = TreadleError(f"The stored schedule {name!r} is corrupt. Add it again, or remove it.")
                self._on_fault(place, fault)
        for place in strays:
            self._context.store.apply(Change(puts=[Put(ADDED, _name_of(place), None, None), Put(AGENDA, place, None)]))
        schedules = [found.schedule for found, _ in read.values()]
        queues = {(QUEUES, each.spec.settings.get("queue", each.manifest.queue)) for each in schedules}
        self._round.declarations.lookup([*{(TASKS, each.manifest.task) for each in schedules}, *queues])
        reader.read_jobs(
            id for found, recent in read.values() for id in recent.ids_to_read(found.schedule.spec.overlap == "skip")
        )
        return read

    def _advance(self, reader: Reader, place: str, found: AddedSchedule, recent: RecentJobs) -> Change:
        name = found.schedule.name
        change, cursor = self._round.advance(found.schedule, found.cursor, reader, recent)
        [text] = reader.lookup([(ADDED, name)])
        change.puts += move_cursor(found, str(text), cursor)
        if all((put.scope, put.name) != (AGENDA, place) for put in change.puts):
            change.puts.append(Put(AGENDA, place, None))  # left by a corrupt record that was then replaced
        return change


def _recount(reader: Reader, schedule: ScheduledCall, jobs: int) -> list[Put]:
    [text] = reader.lookup([(ADDED, schedule.name)])
    found = read_added(schedule.name, text)
    if not found or (found.cursor.timing, found.schedule.call) != (schedule.spec.timing, schedule.call):
        return []
    return move_cursor(found, str(text), found.cursor.counted(found.schedule.spec, schedule.call, jobs))
