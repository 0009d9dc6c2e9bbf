"""What `make compat` tests on, and which tests each target runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import pythons
from .debian import DebianServer

ENGINES = ("sqlite", "postgres", "redis")

# Each suite's paths, under tests/.
SUITES = {
    "conformance": ["stores/test_conformance.py"],
    "worker": [
        "faults/test_crashes.py::test_a_killed_workers_job_runs_again_whatever_its_timeout",
        "faults/test_command.py::test_progress_large_values_and_new_jobs_cross_the_processes",
        "faults/test_shutdown.py::test_a_stopping_worker_keeps_a_job_that_outlasts_its_lease",
        "faults/test_outages.py::test_restart_after_restart_disturbs_no_handler_and_loses_no_outcome",
    ],
    "migration": ["migrations/test_samples.py"],
    # A server's planner, and so what a call costs, changes between versions.
    "cost": ["stores/postgres/test_cost.py", "stores/redis/test_costs.py", "stores/sqlite/test_cost.py"],
    # These lean on the details of a server, or of its driver.
    "connections": [
        *(f"stores/postgres/test_{name}.py" for name in ("networks", "pipelining", "poolers", "setup", "urls")),
        *(
            f"stores/redis/test_{name}.py"
            for name in ("connecting", "eviction", "failovers", "memory", "slow_network", "topologies")
        ),
    ],
    # Together these use every other dependency and extra.
    "libraries": [
        "api/test_schedules.py",
        "api/test_values.py",
        "faults/test_command.py::test_max_memory_replaces_a_process_after_its_job",
        "integrations/celery",
        "integrations/django/test_project.py::test_native_tasks_reload_on_this_pythons_django",
        "integrations/test_cli.py",
        "integrations/test_metrics.py",
        "integrations/test_otel.py",
        "integrations/test_sentry.py",
        "integrations/transactions/test_tx.py",
        "integrations/web",
        "unit/test_private_apis.py",
    ],
}


@dataclass(frozen=True)
class Target:
    """One thing that differs from `make test`: a server, the Python or the libraries."""

    subject: str | None  # as versions.py names it; None for the libraries
    series: str = ""  # how the subject's version must begin
    engine: str | None = None  # None for all of them
    server: DebianServer | None = None
    python: Callable[[], Path] = pythons.locked

    @property
    def suites(self) -> list[str]:
        return [name for name in SUITES if not (self.engine and name == "libraries")]

    def selection(self, suite: str) -> str:
        """Returns the `-k` expression that keeps a suite to this target's engines."""
        return self.engine or (" or ".join(ENGINES) if suite == "conformance" else "not pglite")


def postgres(major: str, suite: str) -> Target:
    programs = "postgres", "initdb", "psql", "pg_dump"
    server = DebianServer(suite, f"postgresql-{major}", f"usr/lib/postgresql/{major}/bin", programs)
    return Target("PostgreSQL", f"{major}.", "postgres", server)


TARGETS = {
    "postgres13": postgres("13", "bullseye"),
    "postgres18": postgres("18", "forky"),
    "redis8": Target("Redis", "8.", "redis", DebianServer("trixie", "redis-server", "usr/bin", ("redis-server",))),
    "valkey": Target("Valkey", "", "redis", DebianServer("forky", "valkey-server", "usr/bin", ("valkey-server",))),
    "python3.14": Target("Python", "3.14.", python=partial(pythons.from_conda_forge, "3.14")),
    "lowest": Target(None, python=pythons.lowest_bounds),
}
