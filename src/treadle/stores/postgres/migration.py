"""The script that installs or upgrades a namespace's schema. `migrations/migrate.sql` is its outline."""

import json
import re
from dataclasses import astuple
from functools import cache
from importlib.resources import files

from treadle.model import constants
from treadle.model.backoff import DEFAULT_BACKOFF, MAX_DOUBLINGS
from treadle.model.names import LONGEST_NAME
from treadle.model.rule_names import digest
from treadle.model.times import LATEST_TIME, LONGEST_SECONDS
from treadle.stores import formats
from treadle.stores.encoding import fill_constants
from treadle.stores.postgres.requests import LARGE_ARGS_BYTES, SET_INSERT_KEYS, release_numbers
from treadle.stores.rule_renames import OLD_ORDERED_GATES
from treadle.stores.types import EXEMPT, FINISHED, JOB_SCOPE_PREFIX, NEEDS_KEYS, Micros

# The files under sql/, in the order that they run. A type or view must exist before a function names it. No view but
# `jobs` may call a function, since an upgrade drops the functions first.
_FILES = (
    *("basics", "seal", "transitions", "counts", "enqueue", "gate_locks", "gates", "waking", "start_or_park", "ready"),
    *("rules", "starting", "claim_slow", "claim", "settle", "exchange", "changes", "reads", "sweep", "portable"),
    *("entry_points", "equal_values", "manifests", "missing_keys", "interface", "signals", "overrides", "costs"),
    *("lines", "ranks", "passes", "parking", "awaited", "floors"),
)

# The functions that clients and users' objects refer to, as a pattern. They are replaced in place, so their arguments
# and results are of built-in types, and change only with the oldest release.
_REPLACED_IN_PLACE = (
    "entry_[a-z_]+|add_plain_job|write_refusal|share_write_lock|enqueue|claim|complete|fail|cancel|send"
)

# What `${NAME}` stands for in the SQL, besides the constants that all stores share.
_CONSTANTS: dict[str, object] = {
    **{name: value for name, value in vars(constants).items() if name.isupper()},
    "AFTER_FETCHERS": constants.FETCHER_PREFIX + "~",  # sorts after every fetcher's id, which goes on in hex
    "AFTER_JOB_SCOPES": JOB_SCOPE_PREFIX[:-1] + chr(ord(JOB_SCOPE_PREFIX[-1]) + 1),
    "AFTER_LINES": " line!",  # sorts after every line, and before every real gate
    "DEFAULT_BACKOFF": json.dumps(astuple(DEFAULT_BACKOFF)),
    "EXEMPT": EXEMPT,
    "FINISHED": tuple(sorted(FINISHED)),
    "FLOOR_EXCHANGES": 31,  # one exchange in so many raises floors; a prime, to be out of step with any cycle
    "FLOOR_PAGES": 10,  # of dead rows at the front of a queue, for it to get a floor
    "LARGE_ARGS_BYTES": LARGE_ARGS_BYTES,
    "LATEST_YEAR": LATEST_TIME.year,
    "LINE_PREFIX": " line ",
    "LOCK_TIMEOUT_MS": 2000,  # well within the time that one try of a call gets
    "LONGEST_NAME": LONGEST_NAME,
    "LONGEST_SECONDS": LONGEST_SECONDS,
    "MAX_DOUBLINGS": MAX_DOUBLINGS,
    "NEEDS_KEYS": NEEDS_KEYS,
    "SET_INSERT_KEYS": ", ".join(SET_INSERT_KEYS),
    "STALE_RANKS_PREFIX": " stale ranks of ",
    "OLD_ORDERED_GATES": OLD_ORDERED_GATES,
    "TOO_DEEP": constants.MAX_DEPTH + 1,
}


def survey(namespace: str) -> str:
    """Returns the query that describes the server and the schema."""
    return fill_constants(_read("migrations/survey.sql"), NAMESPACE=namespace)


def definitions_digest(namespace: str) -> str:
    """Returns the digest that a schema records once it has this code's functions, views, types and triggers."""
    return digest(namespace + _definitions())


def script(namespace: str, *, force: bool, patience: int, now: Micros | None = None) -> str:
    """Returns the script. It waits `patience` seconds for its locks, and judges workers' leases by `now`, if given."""
    outline = fill_constants(
        _read("migrations/migrate.sql"),
        DEFINITIONS=_definitions(),
        DEFINITIONS_1=_read("migrations/definitions_1.json"),
        DIGEST=definitions_digest(namespace),
        FORCE=force,
        FORMAT=formats.FORMAT,
        MIGRATIONS=_migrations(),
        NAMESPACE=namespace,
        NOW="NULL" if now is None else now,
        OLDEST_RELEASE=formats.OLDEST_RELEASE,
        PATIENCE=patience,
        RELEASE=".".join(map(str, formats.release_key(formats.RELEASE))),
        RELEASE_NUMBERS=release_numbers(),
        REPLACED_IN_PLACE=_REPLACED_IN_PLACE,
        SURVEY=survey(namespace),
    )
    # The key of the install lock is the one that every release takes, with no quotes.
    return re.sub(r"\btreadle\.(?!install')", f'"{namespace}".', outline)


@cache
def _definitions() -> str:
    source = "\n".join(_read(f"sql/{name}.sql") for name in _FILES)
    entry_points = "|".join(re.findall(r"CREATE FUNCTION treadle\.(entry_\w+)", source))
    in_place = rf"CREATE (?=FUNCTION treadle\.({_REPLACED_IN_PLACE})\(|VIEW treadle\.jobs\b)"
    return fill_constants(re.sub(in_place, "CREATE OR REPLACE ", source), **_CONSTANTS, ENTRY_POINTS=entry_points)


def _migrations() -> str:
    """Returns the numbered files in order, each to run only on a format below its number."""
    names = sorted(each.name for each in (files(__package__) / "migrations").iterdir() if each.name[0].isdigit())
    return "\n".join(
        f"    IF stored_format < {int(name.partition('_')[0])} THEN\n        EXECUTE $migration$\n"
        f"{fill_constants(_read(f'migrations/{name}'), **_CONSTANTS)}$migration$;\n    END IF;"
        for name in names
    )


def _read(path: str) -> str:
    return (files(__package__) / path).read_text("utf-8")
