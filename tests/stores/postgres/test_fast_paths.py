"""The fast paths name their columns, and must write the same rows as the general path."""

import psycopg
import pytest
from psycopg.rows import dict_row

from treadle.stores.postgres import requests
from treadle.stores.types import SECOND, Dedupe, JobTemplate, Outcome, Retention
from treadle.testing.conformance.driver import Driver, new

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.mark.parametrize("delay", [0, SECOND])
def test_a_plain_job_has_the_same_rows_with_the_fast_paths_off(backend, store, monkeypatch, delay):
    jobs = Driver(store)
    options = {"priority": 3, "delay": delay, "keep": Retention(100 * SECOND, 200 * SECOND, 300 * SECOND)}

    def assert_same_rows():
        with psycopg.connect(backend.url, row_factory=dict_row) as connection:
            fast, general = connection.execute(f"SELECT * FROM {backend.namespace}.stored ORDER BY id")
        assert {name for name in fast if fast[name] != general[name]} == {"id", "seq"}

    with monkeypatch.context() as patch:
        assert requests.add_plain_args(new("fast", **options))
        jobs.add("fast", **options)
        patch.setattr(JobTemplate, "is_plain", False)
        assert not requests.add_plain_args(new("general", **options))
        jobs.add("general", **options)
    assert_same_rows()

    jobs.clock.advance(1)
    assert jobs.claim() == ["fast", "general"]
    jobs.exchange([jobs.outcome("fast")._replace(result="1")])
    monkeypatch.setattr(Outcome, "is_plain", False)
    jobs.exchange([jobs.outcome("general")._replace(result="1")])
    assert jobs.counts() == {"completed": 2}
    assert_same_rows()


@pytest.mark.parametrize("frees", ["started", "finished", 500 * SECOND])
def test_a_job_with_a_key_and_a_followup_completes_to_the_same_row(backend, store, monkeypatch, frees):
    jobs = Driver(store)
    for id in ("fast", "general"):
        jobs.add(id, dedupe=Dedupe(id, frees), has_followup=True, keep=Retention(100 * SECOND))
    jobs.claim()
    jobs.exchange([jobs.outcome("fast")])
    monkeypatch.setattr(Outcome, "is_plain", False)
    jobs.exchange([jobs.outcome("general")])
    with psycopg.connect(backend.url, row_factory=dict_row) as connection:
        fast, general = connection.execute(f"SELECT * FROM {backend.namespace}.history ORDER BY id")
    kept_key = set() if isinstance(frees, str) else {"dedupe"}
    assert {name for name in fast if fast[name] != general[name]} == {"id", "seq"} | kept_key
