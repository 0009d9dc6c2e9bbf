"""The fixtures that run a test on each store, and the choice and order of the tests."""

import gc
import os
import signal
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pytest
from support.backends import (
    BACKENDS,
    Backend,
    discard_spare_schemas,
    fresh_backend,
    raise_floors_always,
    turn_off_fast_paths,
)
from support.servers.programs import forbid_servers, put_on_path
from support.servers.shared import shared as servers

import treadle
from treadle.stores.protocol import Store
from treadle.testing.conformance import Clock

TESTS = Path(__file__).parent
# Each has code of its own. The other backends share theirs, so a test runs on them only if it has `also_on`.
ENGINES = ("sqlite", "postgres", "redis")
# These parts of the conformance suite test only code that memory and broadcast have from SQLite, and PGlite from
# PostgreSQL.
ENGINE_TOPICS = {
    f"treadle.testing.conformance.{topic}"
    for topic in [
        "costs",
        "dedupe",
        "fairness",
        "limit_records",
        "limits",
        "lines",
        "missing_keys",
        "ordered_gates",
        "overrides",
        "patches",
    ]
}
ENGINE_TESTS = {"test_a_large_backlog_is_parked_and_set_free", "test_a_large_batch_is_deduplicated"}
# These tests never touch the schema itself, and leave no process behind that could still write to it.
TIDY = tuple(
    TESTS / name
    for name in (
        "api",
        "integrations/test_cli_exactness.py",
        "integrations/transactions/test_apply_in.py",
        "integrations/transactions/test_graphs_in_tx.py",
        "integrations/transactions/test_in_the_kit.py",
        "integrations/transactions/test_on_commit.py",
        "integrations/transactions/test_rows_and_jobs.py",
        "integrations/transactions/test_send.py",
        "integrations/transactions/test_tx.py",
        "integrations/web",
        "stores/postgres/test_floors.py",
        "stores/postgres/test_lines.py",
        "stores/postgres/test_locks.py",
        "stores/postgres/test_sql_interface.py",
        "stores/postgres/test_sql_keys.py",
        "stores/postgres/test_sql_twins.py",
        "stores/test_conformance.py",
        "stores/test_fast_paths.py",
        "stores/test_store_model.py",
    )
)


def is_tidy(request: pytest.FixtureRequest) -> bool:
    return any(map(request.path.is_relative_to, TIDY))


def backend_of(item: pytest.Item) -> str | None:
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--every-backend",
        action="store_true",
        help="Runs the `one_backend` tests on each backend, and all conformance tests on memory, broadcast and PGlite.",
    )
    parser.addoption(
        "--no-servers",
        action="store_true",
        help="Leaves out the backends that need a server, and fails any other test that asks for one.",
    )


def pytest_sessionfinish() -> None:
    discard_spare_schemas()


def pytest_configure(config: pytest.Config) -> None:
    # A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        path = [str(TESTS / "support/startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    servers.owner = getattr(config, "workerinput", {}).get("servers")
    config.add_cleanup(servers.close)
    if config.getoption("no_servers"):
        forbid_servers()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node) -> None:
    node.workerinput["servers"] = servers.serve()


# Parts of the ids of long tests, longest first. Most of them only wait.
LONG = (
    "every_figure",
    "test_store_model.py",
    "without_the_write_lock",
    "under_chaos",
    "until_the_store_can_be_reached[silence",
    "booked_exactly_once",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("no_servers"):
        on_servers = {name for name, kind in BACKENDS.items() if kind.needs_server}
        deselect(config, items, {item for item in items if backend_of(item) in on_servers})
    if not config.getoption("every_backend"):
        deselect(config, items, repeats(items, spare=config.args))
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        items[:] = deal(items, workers)


def deselect(config: pytest.Config, items: list[pytest.Item], unwanted: set[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
    items[:] = [item for item in items if item not in unwanted]


def repeats(items: list[pytest.Item], spare: list[str]) -> set[pytest.Item]:
    """The runs of `one_backend` tests on all backends but one. It spares those whose ids are given.

    A test's name picks the backend of its first case, and its other cases take the next backends in turn. A backend
    that the test names in `also_on` always runs.
    """
    tests: dict[str, dict[str, list[pytest.Item]]] = {}  # by test, then by backend
    for item in items:
        added = [name for mark in item.iter_markers("also_on") for name in mark.args]
        if item.get_closest_marker("one_backend") and (backend := backend_of(item)) and backend not in added:
            tests.setdefault(item.nodeid.partition("[")[0], {}).setdefault(backend, []).append(item)
    unwanted = set()
    for name, on_backends in tests.items():
        if len(set(map(len, on_backends.values()))) > 1:  # -k has picked among its cases
            continue
        for turn, runs in enumerate(zip(*on_backends.values(), strict=True), zlib.crc32(name.encode())):
            unwanted |= set(runs) - {runs[turn % len(runs)]}
    return {item for item in unwanted if item.nodeid not in spare}


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Keeps the garbage collector from walking every module and every test, while they are made and afterwards."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.collect()  # which ends the wait that support/startup sets
        gc.set_threshold(20_000)  # the usual 700 has it walk each test's live objects again and again
        gc.enable()


def deal(items: list[pytest.Item], workers: int) -> list[pytest.Item]:
    """Orders the tests for xdist, which gives each worker one stretch of the list.

    Long tests open the stretches, so that none runs alone at the end. PGlite's tests come together at the start of the
    first stretch, because each worker that meets one spends seconds on starting a PGlite of its own. The browser's
    tests follow them, and so share one Chromium.
    """
    long = dict.fromkeys(item for part in LONG for item in items if part in item.nodeid)
    rest = sorted(
        (item for item in items if item not in long),
        key=lambda item: (backend_of(item) != "pglite", "page" not in item.fixturenames),
    )
    dealt: list[pytest.Item] = []
    for worker in range(workers):
        first = list(long)[worker::workers]
        room = max(0, (len(items) - len(dealt)) // (workers - worker) - len(first))
        dealt += first + rest[:room]
        del rest[:room]
    return dealt + rest


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Chooses the backends of a test that names none itself."""
    chosen = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize") if mark.args)
    if "backend" in metafunc.fixturenames and not chosen and not hasattr(metafunc.module, "backend"):
        names = [*ENGINES, *(name for mark in metafunc.definition.iter_markers("also_on") for name in mark.args)]
        if metafunc.definition.path.is_relative_to(TESTS / "api"):
            names.append("memory_general")
        of_engine = metafunc.function.__module__ in ENGINE_TOPICS or metafunc.function.__name__ in ENGINE_TESTS
        if of_engine and not metafunc.config.getoption("every_backend"):
            names = [name for name in names if name not in ("memory", "broadcast", "pglite")]
        if "shared_backend" in metafunc.fixturenames:  # so that its `store` and `app` hold the same jobs
            names = [name for name in names if BACKENDS[name].shared]
        metafunc.parametrize("backend", list(dict.fromkeys(names)), indirect=True)


@pytest.fixture(scope="session")
def postgres_server_url() -> str:
    """The run's one PostgreSQL. A test that disturbs a server starts its own, from `servers`."""
    return servers.url("postgres")


@pytest.fixture(scope="session")
def redis_server_url() -> str:
    return servers.url("redis")


@pytest.fixture(scope="session")
def node() -> None:
    put_on_path("node")


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> Iterator[Backend]:
    """Each backend in turn. To choose: `@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)`."""
    with pytest.MonkeyPatch.context() as patch, fresh_backend(request.param, reuse=is_tidy(request)) as backend:
        if not BACKENDS[backend.name].fast_paths:
            turn_off_fast_paths(patch)
        if backend.name == "postgres_general":
            raise_floors_always(patch)
        yield backend


@pytest.fixture
def shared_backend(backend: Backend) -> Backend:
    """Each backend that a second process can open."""
    return backend


@pytest.fixture
def store(backend: Backend) -> Iterator[Store]:
    with backend.open() as store:
        yield store


@pytest.fixture
def fresh_store(backend: Backend, request: pytest.FixtureRequest) -> Callable[[], AbstractContextManager[Store]]:
    """Opens empty stores of the backend's kind, for a test that needs many."""

    @contextmanager
    def open_fresh() -> Iterator[Store]:
        with fresh_backend(backend.name, reuse=is_tidy(request)) as fresh, fresh.open() as store:
            yield store

    return open_fresh


@pytest.fixture
def clock(store: Store) -> Clock:
    store.clock = clock = Clock()
    return clock


@pytest.fixture
def app(store: Store) -> "treadle.App":
    return treadle.App(store)  # the `store` fixture closes all that it opens
