"""Tests on other servers, another Python and the oldest libraries. Exits with 1 if anything fails or is missing."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table

from .commands import ROOT, TOOLS, Missing, run
from .targets import SUITES, TARGETS, Target

PLATFORM = "Python", "SQLite", "PostgreSQL", "Redis", "Valkey"


@dataclass
class Row:
    """What one target showed."""

    versions: list[str] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    passed: bool = True


def environment_for(target: Target) -> dict[str, str]:
    """Puts the target's server first on PATH, and hides any server that the caller named for `make test`."""
    hidden = "TREADLE_TEST_POSTGRES_URL", "TREADLE_TEST_REDIS_URL"
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    if target.server:
        environment["PATH"] = os.pathsep.join([str(target.server.install()), *os.get_exec_path()])
    return environment


def versions_of(target: Target, python: Path, environment: dict[str, str]) -> list[str]:
    """Asks what the tests would use, and raises Missing if that is not what the target stands for."""
    found = json.loads(run(python, "-m", "compat.versions", environment=environment))
    if not target.subject:
        return [f"{name} {version}" for name, version in found.items() if name not in PLATFORM]
    if target.subject not in found or not found[target.subject].startswith(target.series):
        raise Missing(f"The tests would not use {target.subject} {target.series}x. They found {found}.")
    return [f"{name} {found[name]}" for name in ([target.subject] if target.engine else [target.subject, "SQLite"])]


def run_suite(python: Path, environment: dict[str, str], arguments: list[str], log: Path) -> tuple[bool, str]:
    """Returns whether pytest passed, and a summary. A skipped test counts as a failure, and so does no test at all."""
    (report := log.with_suffix(".xml")).unlink(missing_ok=True)
    with log.open("w") as output:
        command = [python, "-m", "pytest", "-ra", f"--junit-xml={report}", *arguments]
        status = subprocess.call(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    bad = sum(any(part.tag in ("failure", "error", "skipped") for part in case) for case in cases)
    if status == 0 and not bad:
        return True, f"{len(cases)} passed"
    return False, f"FAILED {bad} of {len(cases)}" if bad else f"FAILED, status {status}"


def check(name: str, suites: list[str], keywords: str | None) -> Row:
    target, row = TARGETS[name], Row()
    print(f"{name}: setting up", flush=True)
    try:
        python, environment = target.python(), environment_for(target)
        row.versions = versions_of(target, python, environment)
    except Missing as error:
        print(f"{name}: {error}", flush=True)
        return Row(["MISSING"], passed=False)
    for suite in suites:
        log = TOOLS / "logs" / f"{name}-{suite}.log"
        selection = f"({target.selection(suite)}) and ({keywords})" if keywords else target.selection(suite)
        arguments = ["--every-backend", "-k", selection, *(f"tests/{path}" for path in SUITES[suite])]
        passed, row.results[suite] = run_suite(python, environment, arguments, log)
        row.passed &= passed
        print(f"{name}: {suite}: {row.results[suite]}{'' if passed else f'. See {log.relative_to(ROOT)}'}", flush=True)
    return row


def show(rows: dict[str, Row], suites: list[str]) -> None:
    table = Table("Target", "Versions", *map(str.capitalize, suites), box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        table.add_row(name, "\n".join(row.versions), *(row.results.get(suite, "-") for suite in suites))
    Console(width=160).print(table)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make compat", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("-k", dest="keywords", help="narrows each suite, as pytest's -k does")
    options = parser.parse_args()
    chosen = {name: [suite for suite in options.suites if suite in TARGETS[name].suites] for name in options.targets}
    if not any(chosen.values()):
        parser.error("none of those targets runs those suites")
    (TOOLS / "logs").mkdir(parents=True, exist_ok=True)
    rows = {name: check(name, suites, options.keywords) for name, suites in chosen.items() if suites}
    show(rows, options.suites)
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
