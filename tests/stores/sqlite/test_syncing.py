"""What a SQLite file needs to survive a power cut."""

from contextlib import closing

from treadle.stores.sqlite import SqliteStore
from treadle.stores.sqlite.database import FileDatabase


def test_each_connection_asks_the_drive_to_flush_its_cache(tmp_path):
    def settings(sql):
        return [sql(f"PRAGMA {name}")[0][0] for name in ("synchronous", "fullfsync", "checkpoint_fullfsync")]

    database = FileDatabase(tmp_path / "jobs.db", "treadle", "the file", migrate=True)
    with closing(SqliteStore(database)):
        assert database.write(lambda _, sql: settings(lambda text: sql.execute(text, ()))) == [2, 1, 1]
        assert database.read(lambda sql: settings(lambda text: sql.execute(text, ()))) == [2, 1, 1]  # it checkpoints
        with closing(database.client()) as client:
            assert settings(lambda text: client.execute(text).fetchall()) == [2, 1, 1]
