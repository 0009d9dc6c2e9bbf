"""A stretch of a job's steps, for a reader that must stay quick however many there are."""

from typing import NamedTuple

from treadle.jobs.spec import read_spec
from treadle.stores.protocol import Reader
from treadle.stores.types import StoredJob
from treadle.workflows.step_info import StepInfo, step_infos
from treadle.workflows.step_records import decode_step, list_steps

_MOST_STEPS, _MOST_CHARS = 15_000, 16 << 20  # that are read
_MOST_OPEN = 10


class Timeline(NamedTuple):
    """Some of a job's steps, by their place in the order that they began, from 1."""

    steps: dict[int, StepInfo]
    first: int  # the stretch's first place and its last
    last: int
    total: int
    is_whole: bool  # False if the job has more steps than were read, so `total` is too low


def read_timeline(store: Reader, job: StoredJob, count: int, last: int | None = None) -> Timeline:
    """The `count` steps that end at a place, or the latest. A few others come too, if they have not completed."""
    steps, is_whole = list_steps(store, job.id, read_spec(job.spec).workflow.run, _MOST_STEPS, _MOST_CHARS)
    last = min(max(last or len(steps), count), len(steps))
    stretch = range(max(last - count, 0) + 1, last + 1)
    others = [at for at, step in enumerate(steps, 1) if not step.is_completed][-_MOST_OPEN:]
    chosen = {at: steps[at - 1] for at in sorted({*stretch, *others})}
    infos = step_infos(store, job, {step.name: decode_step(step.value) for step in chosen.values()})
    return Timeline(dict(zip(chosen, infos, strict=True)), stretch.start, last, len(steps), is_whole)
