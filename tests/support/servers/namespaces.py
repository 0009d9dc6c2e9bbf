"""Clearing up a test's namespace on a server that others go on using."""

import atexit
from functools import cache
from pathlib import Path

import psycopg
import redis

from .shared import shared

# DELETE is much quicker than TRUNCATE on tables so small.
_EMPTY = """
DO $$
DECLARE
    each record;
BEGIN
    FOR each IN
        SELECT oid::regclass AS name, relkind FROM pg_class
        WHERE relnamespace = to_regnamespace('{namespace}') AND relkind IN ('r', 'S')
            AND relname NOT IN ('meta', 'definitions')
    LOOP
        IF each.relkind = 'r' THEN
            EXECUTE format('DELETE FROM %s', each.name);
        ELSE
            PERFORM setval(each.name, 1, false);
        END IF;
    END LOOP;
    IF FOUND THEN
        UPDATE {namespace}.meta SET seal = NULL WHERE seal IS NOT NULL;
    END IF;
END $$"""


def discard(url: str, namespace: str) -> None:
    if url.startswith(("postgres", "pglite")):
        drop = f"DROP SCHEMA IF EXISTS {namespace} CASCADE"
        try:
            _execute(url, drop)
        except psycopg.errors.DeadlockDetected:  # with a killed worker's last statement, which the server still runs
            _execute(url, drop)
    elif keys := list(_lasting_client(url).scan_iter(f"*{namespace}*", count=10_000)):
        _lasting_client(url).unlink(*keys)


def empty(url: str, namespace: str) -> None:
    """Leaves a schema as if it had just been installed."""
    _execute(url, _EMPTY.format(namespace=namespace))


def _execute(url: str, statement: str) -> None:
    if url.startswith("pglite"):
        from treadle.stores.pglite.engine import PORT, Engine  # here, since Windows cannot import it

        folder = Engine.of(Path(url.removeprefix("pglite:///"))).acquire(shared)
        with psycopg.connect(f"host={folder} port={PORT} user=postgres", autocommit=True) as connection:
            connection.execute(statement.encode())
    else:
        _lasting_connection(url).execute(statement.encode())


@cache
def _lasting_connection(url: str) -> psycopg.Connection:
    """A new connection would cost the server more than the clearing up does."""
    connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
    atexit.register(connection.close)
    return connection


@cache
def _lasting_client(url: str) -> redis.Redis:
    client = redis.Redis.from_url(url)
    atexit.register(client.close)
    return client
