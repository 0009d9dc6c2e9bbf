"""The tests that every store passes."""

from treadle.testing.conformance.clock import Clock

__all__ = ["Clock"]
