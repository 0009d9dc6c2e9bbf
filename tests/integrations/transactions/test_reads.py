"""What an enqueue reads while the user's transaction has the store's only session."""

import asyncio
from contextlib import closing, contextmanager

import pytest

from treadle import App, NoSubscribers, UnknownTask


def echo(n: int) -> int:
    return n


@contextmanager
def transaction(app, *, commit):
    client = app.store.client
    if hasattr(client, "connection"):
        with client.connection() as connection, connection.transaction(force_rollback=not commit):
            yield connection
    else:
        client.execute("BEGIN IMMEDIATE")
        yield client
        client.execute("COMMIT" if commit else "ROLLBACK")
        if app.store.shared:
            client.close()


@pytest.mark.parametrize("backend", ["memory", "sqlite", "postgres", "pglite"], indirect=True)
def test_every_way_to_enqueue_works_in_a_transaction(app):
    task = app.task(echo, aliases=["old"])
    app.topic("news", int).subscribe(task)
    app.worker().run_once()
    bare, first = App(app.store), task.enqueue(0)
    for commit, count in (False, 1), (True, 9):
        with transaction(app, commit=commit) as tx:
            bare.topic("news", int).publish(1, tx=tx, id="a")
            [repeat] = app.topic("news", int).publish(1, tx=tx, id="a")
            assert not repeat.created
            asyncio.run(bare.topic("news", int).apublish(2, tx=tx))
            bare.enqueue("echo", {"n": 3}, tx=tx, after=[bare.job(first.id)])
            asyncio.run(bare.aenqueue("echo", {"n": 4}, tx=tx))
            bare.enqueue_many([bare.prepare("echo", {"n": 5}, tx=tx)])
            task.using(tx=tx, id="b").enqueue(6)
            asyncio.run(task.using(tx=tx, id="c").aenqueue(7))
            task.using(tx=tx, after=[first]).enqueue(first.future_result)
            with pytest.raises(UnknownTask, match="Did you mean 'echo'"):
                bare.enqueue("ecko", tx=tx)
            with pytest.raises(NoSubscribers, match="Did you mean 'news'"):
                bare.topic("new", int).publish(1, tx=tx)
        assert app.jobs.count() == count


@pytest.mark.parametrize("backend", ["postgres", "pglite"], indirect=True)
def test_publishing_is_an_apps_first_use_in_an_async_transaction(backend):
    import psycopg

    async def publish(info):
        connect = psycopg.AsyncConnection.connect(info, prepare_threshold=None)
        async with await connect as tx, tx.transaction():
            await tx.execute("SELECT 1")
            await topic.apublish(1, tx=tx, id="a")

    with closing(App(backend.url, namespace=backend.namespace)) as app:
        topic = app.topic("news", int)
        topic.subscribe(echo, aliases=["old"])
        with app.store.client.connection() as connection:
            info = psycopg.conninfo.make_conninfo(connection.info.dsn, password=connection.info.password or None)
        asyncio.run(publish(info))
        assert [job.args for job in app.jobs] == [{"n": 1}]
