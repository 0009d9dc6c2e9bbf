"""A short run of `make chaos`, whose plan has each kind of fault."""

from pathlib import Path

import pytest

from faults.chaos.deploys import Deploys
from faults.chaos.move import Move
from faults.chaos.mutations import LIMIT_MUTATIONS, MUTATIONS
from faults.chaos.plan import WEIGHTS
from faults.chaos.trial import Trial


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
def test_the_guarantees_hold_under_chaos(store: str, tmp_path: Path) -> None:
    report = Trial(store, jobs=1000, faults=len(WEIGHTS[store]), seconds=3).run(tmp_path)
    assert report.problems == {}
    assert report.jobs.total() >= 1000
    assert {"kill child", "kill supervisor", "freeze supervisor"} <= set(report.faults)


def test_an_upgrade_and_a_move_hold_under_chaos(tmp_path: Path) -> None:
    report = Move("sqlite", "redis", jobs=600, seconds=2, workers=1, producers=1, kills=1).run(tmp_path)
    assert report.problems == {}
    assert report.jobs.total() >= 600
    assert all(report.crossed.values())


def test_limits_hold_through_deploys_and_an_operators_actions(tmp_path: Path) -> None:
    report = Deploys("sqlite", rounds=1, batch=12, with_faults=False).run(tmp_path)
    assert report.problems == {}
    assert set(report.jobs) == {"convert", "metered", "imported"}
    assert report.actions["moves"]


@pytest.mark.parametrize("name", MUTATIONS | LIMIT_MUTATIONS)
def test_a_mutation_still_fits_the_source(name: str, tmp_path: Path) -> None:
    (MUTATIONS | LIMIT_MUTATIONS)[name].apply(tmp_path)
