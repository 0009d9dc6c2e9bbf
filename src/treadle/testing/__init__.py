"""The test kit. It needs no server and no worker."""

from treadle.testing.sandbox import Sandbox, isolate
from treadle.testing.stand_in import running_job

__all__ = ["Sandbox", "isolate", "running_job"]
