"""Has a write wait for what a user gave as `on_commit`."""

from typing import Any

from treadle.enqueue.transactions import django_commit, sqlalchemy_commit
from treadle.enqueue.transactions.drivers import library_of
from treadle.enqueue.transactions.pending import PendingWrite
from treadle.model.errors import InvalidOption


def after_commit(owner: Any, others: tuple[Any, ...], write: PendingWrite, dependencies_wait_for: set[object]) -> None:
    """Stores the write once a SQLAlchemy session has committed, or a Django connection and all the `others` have."""
    if library_of(owner) == "django" and hasattr(owner, "on_commit"):
        connections = owner, *others
        check_dependencies(dependencies_wait_for - {each.alias for each in connections})
        django_commit.defer(connections, write)
    elif library_of(owner) == "sqlalchemy" and hasattr(owner, "get_bind"):
        session = owner() if callable(owner) else owner  # a scoped session gives the real one when called
        sync_session = getattr(session, "sync_session", session)
        check_dependencies(dependencies_wait_for - {sync_session})
        sqlalchemy_commit.defer(sync_session, write, None if sync_session is session else session)
    else:
        raise InvalidOption(
            f"on_commit must be a SQLAlchemy session or a Django connection, not a {type(owner).__name__}."
        )


def check_dependencies(other_commits: set[object]) -> None:
    """Refuses a job that could be stored before its dependencies, which wait for commits that it does not wait for."""
    if other_commits:
        raise InvalidOption(
            "This call depends on a job that is not stored until its transaction commits. "
            "Give the call the same on_commit, or enqueue it after that commit."
        )
