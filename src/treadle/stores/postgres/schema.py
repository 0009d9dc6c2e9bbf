"""Recognising and creating a namespace's schema."""

import json
from collections.abc import Callable
from importlib.resources import files

from treadle.model.errors import IncompatibleStore

FORMAT = 1

_FIRST = ("schema", "basics", "transitions", "counts", "enqueue", "gates", "ready", "claim", "settle", "exchange")
_LAST = ("settings", "recipes", "interface")

Query = Callable[[str], str | None]

# It reads only the catalog, so it cannot fail for what is or is not there.
_SURVEY = """
SELECT json_build_object(
    'encoding', current_setting('server_encoding'),
    'version', current_setting('server_version_num')::integer,
    'ours', EXISTS (
        SELECT FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
        WHERE relnamespace = home AND relname = 'meta' AND attname = 'treadle_format'
    ),
    'taken', coalesce(
        (SELECT min(relname::text) FROM pg_class WHERE relnamespace = home),
        (SELECT min(proname::text) FROM pg_proc WHERE pronamespace = home)
    )
) FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = '{namespace}') AS home) AS found"""

_INSTALL = """\
DO $install$
DECLARE
    survey json;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('{namespace}.install', 0));
    survey := ({survey});
    IF (survey ->> 'ours')::boolean THEN
        IF (SELECT treadle_format FROM "{namespace}".meta) IS DISTINCT FROM {format} THEN
            RAISE 'The schema "{namespace}" has another format than {format}.' USING ERRCODE = 'TR002';
        END IF;
        RETURN;
    ELSIF survey ->> 'taken' IS NOT NULL THEN
        RAISE 'The schema "{namespace}" holds objects that Treadle did not make.' USING ERRCODE = 'TR002';
    END IF;
    -- IF NOT EXISTS would ask for the right to create a schema even if it is there.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{namespace}') THEN
        CREATE SCHEMA "{namespace}";
    END IF;
    EXECUTE $objects$
{objects}
INSERT INTO "{namespace}".meta VALUES ({format});
$objects$;
END $install$;
"""


def channel(namespace: str) -> str:
    return f'"{namespace}".wake'


def install_script(namespace: str) -> str:
    """One statement, so it is all or nothing however it is run. It does nothing the second time."""
    texts = {
        file.name.removesuffix(".sql"): file.read_text("utf-8")
        for file in (files(__package__) / "sql").iterdir()
        if file.name.endswith(".sql")
    }
    names = [*_FIRST, *sorted(texts.keys() - {*_FIRST, *_LAST}), *_LAST]
    objects = "\n".join(texts[name] for name in names if name in texts).replace("treadle.", f'"{namespace}".')
    survey = _SURVEY.format(namespace=namespace)
    return _INSTALL.format(namespace=namespace, format=FORMAT, survey=survey, objects=objects)


def is_installed(query: Query, namespace: str, where: str) -> bool:
    """It only reads, and refuses a server or a schema that it cannot use."""
    survey = json.loads(query(_SURVEY.format(namespace=namespace)) or "")
    if survey["version"] < 130_000:
        raise IncompatibleStore(f"Treadle needs PostgreSQL 13 or later, and {where} has {survey['version'] // 10_000}.")
    if survey["encoding"] not in ("UTF8", "SQL_ASCII"):
        raise IncompatibleStore(f"{where} has the encoding {survey['encoding']}. Use a database that has UTF8.")
    if survey["ours"]:
        if (found := query(f'SELECT treadle_format FROM "{namespace}".meta')) != str(FORMAT):
            raise IncompatibleStore(
                f"The schema {namespace!r} of {where} has format {found}, and this version of Treadle reads format "
                f"{FORMAT}. Upgrade Treadle to use a newer format."
            )
        return True
    if survey["taken"]:
        raise IncompatibleStore(
            f"The schema {namespace!r} of {where} holds {survey['taken']!r}, which Treadle did not make. "
            "Choose another namespace."
        )
    return False


def not_installed(namespace: str, where: str) -> IncompatibleStore:
    return IncompatibleStore(
        f"{where} has no Treadle tables in the schema {namespace!r}, and migrate is off. "
        "Run `treadle migrate`, or open it once with migrate=True."
    )
