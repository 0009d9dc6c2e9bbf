"""Sparing the processes that tests start an import that they have no use for."""

from pathlib import Path


def hide_opentelemetry(folder: Path) -> None:
    """Hides it from processes with the folder on their path. redis-py imports it, which is a sixth of their start."""
    (folder / "opentelemetry.py").write_text("raise ImportError('hidden from the fault tests')\n")
