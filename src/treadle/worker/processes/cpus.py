"""How many CPUs this process may use."""

import os
import sys
from contextlib import suppress
from math import ceil
from pathlib import Path, PurePosixPath


def usable_cpus() -> int:
    """The CPUs that it may be scheduled on, or its control group's quota if that is less."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cpu_quotas(membership: Path, mount: Path) -> list[int]:
    """The quotas of its control group and of those above, in CPUs, rounded up. It reads cgroup v2 and v1."""
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        for each in group, *group.parents:  # a container may see its own group as the mount's root
            folder = mount / ("cpu" if controllers else "") / each
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(ceil(int(quota) / int(period)))
    return quotas
