"""Downloads Celery's tests, runs them in shards that each have their own servers, and adds up the outcomes."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import redis
from support.servers import PostgresServer, RedisServer

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".tools/celery-suite"
FILES = ["t/integration/test_canvas.py", "t/integration/test_tasks.py"]
TOTAL, REQUIRED = 303, 290


def download(python):
    """Unpacks the tests of the Celery that the lock file names, checked against its hashes."""
    pinned = re.search(r"^celery==(\S+)(.*\\\n)+.*", (ROOT / "requirements.lock").read_text(), re.MULTILINE)
    source = HOME / f"celery-{pinned[1]}"
    if not (source / "pyproject.toml").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        (HOME / "requirements.txt").write_text(pinned[0])
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-binary", "celery"]
        subprocess.run([python, "-m", "pip", "download", *options, "-r", "requirements.txt"], cwd=HOME, check=True)
        # Not the package itself, which must be the installed one.
        wanted = [f"{source.name}/t", f"{source.name}/pyproject.toml"]
        subprocess.run(["tar", "-xzf", f"{source.name}.tar.gz", *wanted], cwd=HOME, check=True)
    return source


def run_shard(source, store, shard, pytest_arguments):
    """Returns each test's outcome and its cause."""
    folder = HOME / "logs" / store / shard.partition("/")[0]
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        # The tests' tasks leave messages in this Redis. Celery's settings name it too, or many tests would skip.
        scratch = stack.enter_context(RedisServer())
        server = {"postgres": PostgresServer, "redis": RedisServer}.get(store)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")} | {
            "TEST_BROKER": scratch.url,
            "TEST_BACKEND": scratch.url,
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(scratch.port),
            "SUITE_STORE": stack.enter_context(server()).url if server else f"sqlite:///{folder / 'jobs.db'}",
            "SUITE_SHARD": shard,
            "SUITE_FOLDER": str(folder),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(source)]),
        }
        plugins = ["-pcelery.contrib.pytest", "-pcelery_suite.plugin", "-pno:celery", "-pno:django"]
        # With --runxfail, a test that Celery expects to fail has to pass like any other.
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "--tb=short",
            "--runxfail",
            *plugins,
            *FILES,
            *pytest_arguments,
        ]
        with (folder / "pytest.log").open("w") as log:
            subprocess.run(command, cwd=source, env=environment, stdout=log, stderr=log, check=False)
        with redis.Redis.from_url(scratch.url) as client:
            if stray := client.keys("celery*") + client.keys("_kombu*"):
                sys.exit(f"Celery used Redis in place of Treadle's store: {stray[:5]}")
    if not (folder / "outcomes.json").exists():
        sys.exit(f"pytest did not finish. See {folder / 'pytest.log'}.")
    return json.loads((folder / "outcomes.json").read_text())


def main():
    parser = argparse.ArgumentParser(prog="make celery-suite", epilog="Other arguments go to pytest.")
    parser.add_argument("--store", choices=["sqlite", "postgres", "redis"], default="sqlite")
    parser.add_argument("--shards", type=int, default=3, help="how many `treadle worker` commands share the tests")
    parser.add_argument("--pip-python", required=True, help="a Python that has pip")
    options, pytest_arguments = parser.parse_known_args()
    source = download(Path(options.pip_python).absolute())
    shutil.rmtree(HOME / "logs" / options.store, ignore_errors=True)
    shards = ["embedded", *(f"{index}/{options.shards}" for index in range(options.shards))]
    with ThreadPoolExecutor(len(shards)) as pool:
        results = list(pool.map(lambda shard: run_shard(source, options.store, shard, pytest_arguments), shards))

    outcomes = {test: outcome for result in results for test, outcome in result.items()}
    for test, (outcome, cause) in sorted(outcomes.items(), key=lambda each: (each[1][0], each[0])):
        if outcome != "passed":
            print(f"{outcome:8}{test.removeprefix('t/integration/')}: {cause[:200]}")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    embedded = sum(outcome == "passed" for outcome, _ in results[0].values())
    summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    print(f"\n{options.store}: {summary}, of {len(outcomes)}. {embedded} of the passes had an embedded worker.")
    print(f"The logs are in {HOME / 'logs' / options.store}.")
    if len(outcomes) != TOTAL or counts["passed"] < REQUIRED:
        sys.exit(f"All {TOTAL} tests must run, and at least {REQUIRED} must pass.")


main()
