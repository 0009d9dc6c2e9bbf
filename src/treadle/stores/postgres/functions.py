"""Calling a namespace's stored functions: installing them first, trying again, and naming what went wrong."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar

import psycopg
from pydantic_core import from_json, to_json

from treadle.model.errors import IncompatibleStore, InvalidOption, PayloadTooLarge, StoreSealed, StoreUnavailable
from treadle.stores import formats
from treadle.stores.postgres import migration, schema
from treadle.stores.postgres.address import CannotConnect
from treadle.stores.postgres.requests import release_numbers
from treadle.stores.postgres.server import Server
from treadle.stores.postgres.wire import Column
from treadle.stores.protocol import DEADLINE, UserTransaction
from treadle.stores.types import Micros, Seal

T = TypeVar("T")

# By SQLSTATE, or its class.
_CONTENTION = ("40001", "40P01", "55P03", "23505")  # the call was rolled back, and may simply be made again
_OUTAGE = ("08", "25006", "53", "57", "58", "XX")
_MISSING = ("3F000", "42883", "42P01")
_TOO_LARGE = "54"
_REFUSED, _OLD_WORKERS = "TR002", "TR003"  # from migrate.sql
_CLOSED = "TR004"  # its detail is a reply of `write_refusal`
_ONE_SESSION = "It has one session, so a call inside an open transaction must have that as its tx=, not on_commit=."

# The entry points that write, and those of them that a seal does not stop.
_PAST_THE_SEAL = {"seal", "restore"}
_WRITES = {"change", "change_in", "enqueue_in", "exchange", "heartbeat", "settle_in", "sweep", *_PAST_THE_SEAL}

_PAUSES = (0.0, 0.1, 0.4)  # before each new try at a server that failed; in an outage, the last repeats
_LAST_CONNECT = 1.5  # seconds before the deadline; a try at connecting may take two
_MIGRATION_PATIENCE = 5  # seconds that one try of a migration waits for its locks

# No two servers start in the same microsecond, so this tells a database from its replicas and copies too.
_IDENTITY = "SELECT extract(epoch FROM pg_postmaster_start_time())::text || ' ' || current_database()"


class StoredFunctions:
    """The stored functions of one namespace.

    The entry point `entry_NAME` takes a JSON request and a time, `now`, which is None for the server's own clock.
    """

    def __init__(
        self, server: Server, namespace: str, clock_time: Callable[[], Micros | None], *, migrate: bool
    ) -> None:
        self._server = server
        self._namespace = namespace
        self._migrate = migrate
        self._clock_time = clock_time
        self._add_plain = f"""SELECT "{namespace}".add_plain_job('{formats.OLDEST_RELEASE}'{", %s" * 12})"""
        self._identity: str | None = None  # known once the schema is found usable

    def call(
        self,
        name: str,
        request: Any,
        now: Micros | None,
        on_unknown_outcome: Callable[[], None] | None = None,
        caller: str = "",
        *,
        urgent: bool = False,
    ) -> Any:
        """Calls `entry_NAME`, and returns its parsed JSON reply.

        `on_unknown_outcome` is called after each try that may or may not have committed. It may change the request
        before that is sent again.
        """
        [reply] = self.call_for_column(name, request, now, on_unknown_outcome, caller, urgent=urgent)
        self._check_written(reply)
        return from_json(reply or "", cache_strings=False)  # ids and arguments do not repeat

    def call_for_column(
        self,
        name: str,
        request: Any,
        now: Micros | None,
        on_unknown_outcome: Callable[[], None] | None = None,
        caller: str = "",
        *,
        urgent: bool = False,
    ) -> Column:
        """Calls `entry_NAME` as `call` does, and returns its rows as text.

        The call may share a connection with one that the same `caller` has under way. An `urgent` call does not wait
        for a connection that others are using.
        """
        sql, params = self._statement(name), _params(request, now)
        request_text, _ = params
        extra_seconds = len(request_text) / self._server.bytes_per_second
        deadline = self._start(extra_seconds)

        def rebuild_request() -> None:
            nonlocal params
            if on_unknown_outcome:
                on_unknown_outcome()
                params = _params(request, now)

        return self._with_retries(
            lambda: self._attempt(sql, params, deadline, extra_seconds, caller, urgent=urgent),
            deadline,
            rebuild_request,
        )

    def add_plain(
        self, values: Sequence[str | None], now: Micros | None, on_unknown_outcome: Callable[[], None]
    ) -> bool:
        """Stores one job, given as `requests.add_plain_args` makes it. Returns False if it needs the general path."""
        params = (*values, None if now is None else str(now))
        deadline = self._start()
        return self._with_retries(
            lambda: self._attempt(self._add_plain, params, deadline), deadline, on_unknown_outcome
        ) == ["t"]

    def call_in(self, tx: UserTransaction, name: str, request: Any, now: Micros | None) -> Any:
        """Calls `entry_NAME` once in a user's transaction, which must be on the store's own database."""
        if tx.dialect != "postgresql":
            raise InvalidOption(f"The transaction is on SQLite, and the store is {self._server.description}.")
        [[theirs]] = tx.execute(_IDENTITY, ())
        if theirs != self._identity:  # the store's identity is not yet known, or the server has restarted
            self.prepare(install=self._migrate)
        if theirs != self._identity:
            raise InvalidOption(f"The transaction is not on the store's own database, {self._server.description}.")
        [[reply]] = tx.execute(self._statement(name), _params(request, now))
        self._check_written(reply)
        return from_json(reply)

    def prepare(self, *, install: bool, force: bool = False) -> None:
        """Checks that the schema is usable. One that is missing or behind is migrated if `install`, or else refused."""
        deadline = time.monotonic() + DEADLINE
        self._with_retries(lambda: self._prepare(deadline, install=install, force=force), deadline, lambda: None)

    def _attempt(
        self,
        sql: str,
        params: Sequence[str | None],
        deadline: float,
        extra_seconds: float = 0,
        caller: str = "",
        *,
        urgent: bool = False,
    ) -> Column:
        if self._identity is None:
            self._prepare(deadline, install=self._migrate)
        # One try gets half of the time, so that there is some left to try a new connection.
        deadline = min(deadline, time.monotonic() + DEADLINE / 2 + extra_seconds)
        return (
            self._server.query_pipelined(caller, sql, params, deadline)
            if caller
            else self._server.query(sql, params, deadline, urgent=urgent)
        )

    def _statement(self, name: str) -> str:
        """Returns the statement for an entry point. That of a write returns the store's refusal, if it has one."""
        call = f""""{self._namespace}".entry_{name}(%s::text::jsonb, nullif(%s::text, '')::bigint)::text"""
        if name not in _WRITES:
            return f"SELECT {call}"
        if name == "exchange":  # it makes the check itself, and needs only the lock
            try_lock = f"""pg_try_advisory_xact_lock_shared("{self._namespace}".lock_key('write'))"""
            return f'SELECT {call} WHERE {try_lock} OR "{self._namespace}".share_write_lock()'
        check = f"write_refusal('{release_numbers()}', {name.endswith('_in')}, {name not in _PAST_THE_SEAL})"
        return f'SELECT coalesce("{self._namespace}".{check}, {call})'

    def _check_written(self, reply: str | None) -> None:
        """Raises the error for a reply that came from `write_refusal`."""
        if not (reply and reply.startswith('{"closed"')):
            return
        where = schema.describe(self._namespace, self._server.description)
        if (meta := from_json(reply)["closed"]) is None:  # the transaction's snapshot cannot show what has changed
            self.prepare(install=False)
            seal = self.call("sealed", None, None)
        else:
            formats.needs_migration(meta["treadle_format"], meta["oldest_release"], where)
            seal = meta["seal"]
        if seal and (found := Seal._make(seal)).stops == "writes":
            raise StoreSealed.of(where, found.reason)
        raise StoreUnavailable(
            f"{where} was sealed, unsealed or migrated after this transaction began. Roll it back, and try again."
        )

    def _start(self, extra_seconds: float = 0) -> float:
        """Prepares the schema at first use, and returns a call's deadline, which a migration thus does not use up."""
        if self._identity is None:
            self.prepare(install=self._migrate)
        return time.monotonic() + DEADLINE + extra_seconds

    def _prepare(self, deadline: float, *, install: bool, force: bool = False) -> None:
        def query(sql: str) -> str | None:
            return next(iter(self._server.query(sql, (), deadline)), None)

        if error := schema.why_behind(query, self._namespace, self._server.description):
            if not install:
                raise error
            self._run_migration(force=force)
            deadline = time.monotonic() + DEADLINE
        self._identity = query(_IDENTITY)

    def _run_migration(self, *, force: bool) -> None:
        script = migration.script(self._namespace, force=force, patience=_MIGRATION_PATIENCE, now=self._clock_time())
        try:
            self._server.run_script(script)
        except psycopg.Error as error:
            if error.sqlstate == _OLD_WORKERS:
                where = schema.describe(self._namespace, self._server.description)
                raise formats.old_workers_are_live(1, int(error.diag.message_detail or 0), where) from None
            if error.sqlstate == _REFUSED:
                raise IncompatibleStore(error.diag.message_primary) from None
            raise

    def _with_retries(self, attempt: Callable[[], T], deadline: float, on_unknown_outcome: Callable[[], None]) -> T:
        """Runs `attempt` until it succeeds or the deadline nears, and turns psycopg's errors into Treadle's."""
        pauses, outage_pauses = iter(_PAUSES), chain(_PAUSES, repeat(_PAUSES[-1]))
        where = self._server.description
        while True:
            try:
                return attempt()
            except CannotConnect as error:
                if time.monotonic() < deadline - _LAST_CONNECT:
                    time.sleep(next(outage_pauses))
                    continue
                raise StoreUnavailable(str(error)) from None
            except psycopg.Error as error:
                if error.sqlstate == _CLOSED:
                    self._check_written(error.diag.message_detail)
                code, message = error.sqlstate or "08", error.diag.message_primary or " ".join(str(error).split())
            pause: float | None
            if code in _CONTENTION:
                pause = random.uniform(0, 0.01)
            elif code.startswith(_OUTAGE):
                on_unknown_outcome()
                self._server.reset()
                pause = next(outage_pauses)
            elif code in _MISSING and self._identity is not None:  # dropped, or migrated by a newer version
                self._identity = None
                if (pause := next(pauses, None)) is None:
                    raise IncompatibleStore(f"The schema {self._namespace!r} of {where} is damaged: {message}.")
            elif code.startswith(_TOO_LARGE):
                raise PayloadTooLarge(f"PostgreSQL cannot take so much in one call: {message}. Send smaller batches.")
            else:
                raise IncompatibleStore(f"Treadle cannot use the schema {self._namespace!r} of {where}: {message}.")
            if time.monotonic() + pause >= deadline:
                advice = "" if self._server.shared else f" {_ONE_SESSION}"
                raise StoreUnavailable(f"{where} is not available: {message}.{advice}")
            time.sleep(pause)


def _params(request: Any, now: Micros | None) -> tuple[str, str]:
    return to_json(request).decode(), "" if now is None else str(now)
