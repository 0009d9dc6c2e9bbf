"""The tests that every store passes. To run them on your own, give pytest a subclass with an empty store:

from treadle.testing.conformance import StoreConformance

class TestMyStore(StoreConformance):
    @pytest.fixture
    def store(self, tmp_path):
        with closing(MyStore(tmp_path)) as store:
            yield store
"""

import pkgutil

import pytest

# pytest explains a failed assert only in modules that it hears of before they are imported.
pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from treadle.testing.conformance.clock import Clock  # noqa: E402
from treadle.testing.conformance.suite import StoreConformance  # noqa: E402

__all__ = ["Clock", "StoreConformance"]
