"""How near the store is to running out of memory or disk."""

from treadle.stores.gauges import MeasuringStore, Space
from treadle.stores.protocol import Store


def read_space(store: Store) -> Space:
    """Measures the store. One that cannot be measured, such as PostgreSQL, has no figures and no warning."""
    return store.space() if isinstance(store, MeasuringStore) else Space()
