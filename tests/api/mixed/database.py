"""The user's database, where each call in a transaction also writes a row. The rows say which calls count."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Engine, StaticPool, create_engine, event, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from treadle import InvalidOption

from .steps import Enqueue, Publish, Savepoint, Transaction
from .user import User


@contextmanager
def open_database(url: str) -> Iterator[Engine]:
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg://"), poolclass=StaticPool)
    if engine.name == "sqlite":  # sqlite3 would begin no transaction for a savepoint
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with engine.begin() as connection:
        connection.execute(text("CREATE TEMPORARY TABLE calls (number integer NOT NULL)"))
    try:
        yield engine
    finally:
        engine.dispose()


def transact(engine: Engine, user: User, step: Transaction) -> list[Enqueue | Publish]:
    """Runs the transaction. Returns the calls that Treadle accepted and whose rows were committed."""
    accepted: list[Enqueue | Publish] = []

    def run(session: Session, body: list[Enqueue | Publish | Savepoint]) -> None:
        for each in body:
            if isinstance(each, Savepoint):
                savepoint = (session.connection() if each.on_connection else session).begin_nested()
                run(session, each.body)
                savepoint.commit() if each.commits else savepoint.rollback()
                continue
            session.execute(text("INSERT INTO calls VALUES (:number)"), {"number": each.message.number})
            with suppress(*[InvalidOption] if step.joined_end and step.option == "on_commit" else []):
                user.take(each, **{step.option: session})
                accepted.append(each)

    with engine.connect() as connection:
        outer = connection.begin() if step.joined_end else None
        with Session(connection if outer else engine) as session:
            run(session, step.body)
            if step.catches_error:
                with suppress(IntegrityError):
                    session.execute(text("INSERT INTO calls VALUES (NULL)"))
            getattr(session, step.joined_end or ("commit" if step.commits else "rollback"))()
        if outer:
            outer.commit() if step.commits else outer.rollback()
    with engine.begin() as connection:
        stored = set(connection.scalars(text("SELECT number FROM calls")))
    return [call for call in accepted if call.message.number in stored]
