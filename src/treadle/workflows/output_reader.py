"""Following a job's output from any process."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from treadle.context import AppContext
from treadle.jobs.waiting import Wait
from treadle.model.asynchronous import Stream
from treadle.model.call_threads import in_thread
from treadle.model.errors import JobNotFound
from treadle.stores.types import FINISHED, StoredJob
from treadle.workflows.output_records import Emitted, batch_key, head_key, read_batch, read_head, read_page

_POLL_SECONDS = 0.02
_MOST_TO_LOOK_UP = 32  # values by which an async reader is behind; for more, it reads a page


class OutputStream(Stream[Emitted]):
    """A job's values past a cursor. Each loop over it starts at that cursor, and ends when the job has finished."""

    def __init__(
        self, context: AppContext, id: str, after: int, checked: Callable[[StoredJob | None], StoredJob]
    ) -> None:
        self._context = context
        self._id = id
        self._after = after
        self._checked = checked

    def __iter__(self) -> Iterator[Emitted]:
        place = _Place(self._after)
        while not place.is_at_end:
            with Wait(self._context) as wait:
                while not (page := self._poll(place)) and not place.is_at_end:
                    wait.pause(place.job, place.pause())
            yield from page

    async def __aiter__(self) -> AsyncIterator[Emitted]:
        place = _Place(self._after)
        while not place.is_at_end:
            async with Wait(self._context) as wait:
                while not (page := await self._apoll(place)) and not place.is_at_end:
                    await wait.apause(place.job, place.pause())
            for each in page:
                yield each

    def _chunks(self) -> Iterator[Sequence[Emitted] | float]:
        return ([each] for each in self)

    def _poll(self, place: "_Place") -> list[Emitted]:
        store = self._context.store
        [head] = store.lookup([head_key(self._id)])
        job = self._checked(store.get([self._id], payloads=False).get(self._id))
        return self._read(place) if place.is_behind(job, head) else []

    async def _apoll(self, place: "_Place") -> list[Emitted]:
        """Shares its reads with the app's other readers, and takes a thread only to catch up."""
        head = await self._context.record_reads.submit(head_key(self._id))
        job = self._checked(await self._context.status_reads.submit(self._id))
        if not place.is_behind(job, head):
            return []
        if (last := read_head(head).cursor) - place.cursor <= _MOST_TO_LOOK_UP:
            # A batch is named for its last cursor, so one of these names ends each batch that is missing.
            ends, reads = range(place.cursor + 1, last + 1), self._context.record_reads
            texts = await asyncio.gather(*[reads.submit(batch_key(self._id, end)) for end in ends])
            batches = [read_batch(text, end, place.cursor) for end, text in zip(ends, texts, strict=True) if text]
            page = [each for batch in batches for each in batch]
            if len(page) == len(ends):  # or else the job was deleted between two of the reads
                place.cursor = last
                return page
        return await in_thread(self._read, place)

    def _read(self, place: "_Place") -> list[Emitted]:
        if page := read_page(self._context.store, self._id, place.cursor):
            place.cursor = page[-1].cursor
        return page


class _Place:
    """How far one reader has come, and what it last saw of the job."""

    job: StoredJob

    def __init__(self, cursor: int) -> None:
        self.cursor = cursor
        self.is_at_end = False
        self._has_polled = False

    def is_behind(self, job: StoredJob, head: str | None) -> bool:
        """Takes the job and its head, which was read first, and returns whether there are values to read."""
        before = self.job if self._has_polled else None
        if before and before.seq != job.seq:  # it was removed, and another job has its id
            raise JobNotFound.of(job.id)
        is_unchanged = before is not None and before.version == job.version
        self.job, self._has_polled = job, True
        is_behind = read_head(head).cursor > self.cursor
        # The head is final only if the job had finished before it was read, and had not been pruned after.
        self.is_at_end = job.state in FINISHED and is_unchanged and not is_behind
        return is_behind

    def pause(self) -> float:
        """The seconds until the next poll."""
        if self.job.state in FINISHED:
            return 0
        seconds = _POLL_SECONDS if self.job.state == "running" else 2 * _POLL_SECONDS
        return seconds - time.monotonic() % seconds  # readers that wake together share their reads
