"""Runs a Celery app's tasks on Treadle, with no broker and no task edited."""

from treadle.contrib.celery.adopt import adopt

__all__ = ["adopt"]
