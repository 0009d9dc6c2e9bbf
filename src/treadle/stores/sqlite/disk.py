"""How near a database file is to filling its disk."""

import shutil
from contextlib import suppress
from pathlib import Path

from treadle.stores.gauges import NEARLY_FULL, Space

_LOW = 64 << 20  # free bytes that are too few however small the file is, unless they are a tenth of the disk
_FULL = 1 << 20


def measure(path: Path) -> Space:
    """Measures the file and its log. Their limit is their size and the disk's free space together."""
    used, (total, _, free) = 0, shutil.disk_usage(path.parent)
    for file in path, path.with_name(f"{path.name}-wal"):
        with suppress(FileNotFoundError):
            used += file.stat().st_size
    if free >= min(_LOW, total // 10) and used < NEARLY_FULL * (used + free):
        return Space(used, used + free)
    warning = (
        f"The disk of {path} has {free >> 20:,} MB free, and the store takes {used >> 20:,} MB. "
        "A full disk takes no new jobs. Free some of it, or keep finished jobs for less time."
    )
    return Space(used, used + free, free < _FULL, warning)
