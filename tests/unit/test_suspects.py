"""How the jobs that a crash lost are narrowed down to its cause, from nothing but their stored errors."""

from itertools import count

import pytest

from treadle import App
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner
from treadle.worker.suspects import crash_outcomes, suspect_group


@pytest.mark.parametrize("attempts", [2, 5])
def test_one_in_a_hundred_is_found_in_four_rounds_and_only_it_fails(attempts):
    app = App("memory://")
    task = app.task(name="nothing", attempts=attempts)(lambda: None)
    poison = app.enqueue_many([task.prepare() for _ in range(100)])[0]
    outcomes, sizes = [], []
    for number in count(1):
        owner, request = LeaseOwner(f"worker-{number}", SECOND), ClaimRequest(["nothing"], None, 100)
        if not (claims := app.store.exchange(owner, 1, outcomes, [request]).claims):
            break
        (group,) = set(map(suspect_group, claims))
        claims.sort(key=lambda claim: claim.id != poison.id)
        sizes.append(size := group.size if group else 100)
        outcomes = crash_outcomes(claims[:size], number, "exited with code 1")
    assert sizes == [100, 25, 7, 2] + [1] * (attempts - 1)
    assert (app.stats().counts["failed"], poison.info().state) == (1, "failed")
