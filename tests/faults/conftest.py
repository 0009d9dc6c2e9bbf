from collections.abc import Iterator
from contextlib import closing

import pytest

from .harness import Fleet


@pytest.fixture
def fleet(shared_backend, tmp_path) -> Iterator[Fleet]:
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace)) as fleet:
        yield fleet


@pytest.fixture
def sqlite_fleet(tmp_path) -> Iterator[Fleet]:
    """For what is particular to SQLite, or does not depend on the store."""
    with closing(Fleet(tmp_path, f"sqlite:///{tmp_path}/jobs.db", "treadle")) as fleet:
        yield fleet
