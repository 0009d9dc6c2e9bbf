"""Every topic, as one class."""

import pytest

from treadle.stores.protocol import Store
from treadle.testing.conformance.claims import ClaimTests
from treadle.testing.conformance.dedupe import DedupeTests
from treadle.testing.conformance.driver import Driver
from treadle.testing.conformance.enqueue import EnqueueTests
from treadle.testing.conformance.leases import LeaseTests
from treadle.testing.conformance.outcomes import OutcomeTests
from treadle.testing.conformance.patches import PatchTests
from treadle.testing.conformance.repeats import RepeatTests


class StoreConformance(
    ClaimTests,
    DedupeTests,
    EnqueueTests,
    LeaseTests,
    OutcomeTests,
    PatchTests,
    RepeatTests,
):
    """Subclass it under a name that starts with `Test`, and supply a `store` fixture that gives an empty store."""

    @pytest.fixture
    def jobs(self, store: Store) -> Driver:
        return Driver(store)
