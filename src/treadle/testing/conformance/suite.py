"""Every topic, as one class."""

import pytest

from treadle.stores.protocol import Store
from treadle.testing.conformance.batches import BatchTests
from treadle.testing.conformance.claims import ClaimTests
from treadle.testing.conformance.connections import ConnectionTests
from treadle.testing.conformance.costs import CostTests
from treadle.testing.conformance.dedupe import DedupeTests
from treadle.testing.conformance.driver import Driver
from treadle.testing.conformance.enqueue import EnqueueTests
from treadle.testing.conformance.fairness import FairnessTests
from treadle.testing.conformance.leases import LeaseTests
from treadle.testing.conformance.limit_records import LimitRecordTests
from treadle.testing.conformance.limits import LimitTests
from treadle.testing.conformance.lines import LineTests
from treadle.testing.conformance.missing_keys import MissingKeyTests
from treadle.testing.conformance.needs import DependencyTests
from treadle.testing.conformance.ordered_gates import OrderedGateTests
from treadle.testing.conformance.outcomes import OutcomeTests
from treadle.testing.conformance.overrides import OverrideTests
from treadle.testing.conformance.paging import PagingTests
from treadle.testing.conformance.patches import PatchTests
from treadle.testing.conformance.portable import PortableTests
from treadle.testing.conformance.repeats import RepeatTests
from treadle.testing.conformance.stats import StatsTests
from treadle.testing.conformance.subscription import SubscriptionTests
from treadle.testing.conformance.sweep import SweepTests
from treadle.testing.conformance.text import TextTests
from treadle.testing.conformance.threads import ThreadTests


class StoreConformance(
    BatchTests,
    ClaimTests,
    ConnectionTests,
    CostTests,
    DedupeTests,
    EnqueueTests,
    FairnessTests,
    LeaseTests,
    LimitRecordTests,
    LimitTests,
    LineTests,
    MissingKeyTests,
    PortableTests,
    OrderedGateTests,
    SubscriptionTests,
    DependencyTests,
    OutcomeTests,
    OverrideTests,
    PagingTests,
    PatchTests,
    RepeatTests,
    StatsTests,
    SweepTests,
    TextTests,
    ThreadTests,
):
    """The tests that every store must pass.

    Subclass it under a name that starts with `Test`, and supply a `store` fixture that gives an empty store.
    """

    @pytest.fixture
    def jobs(self, store: Store) -> Driver:
        """Gives each test a driver for the store."""
        return Driver(store)
