from collections.abc import Iterator
from contextlib import closing

import pytest

from treadle import App


@pytest.fixture
def local() -> Iterator[App]:
    """An app in memory, for what does not depend on the store."""
    with closing(App("memory://")) as app:
        yield app
