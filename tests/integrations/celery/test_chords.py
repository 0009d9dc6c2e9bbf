"""Chords send one body, whatever is repeated or cut short."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import VERSION, Celery, chord, group
from celery.app.task import Context
from celery.exceptions import ChordError

from treadle.app import context_of
from treadle.contrib.celery import adopt
from treadle.contrib.celery.records import CHORDS
from treadle.jobs.maintenance import run_maintenance


class Crash(BaseException):
    pass


class Header:
    """Returns the parts of a chord by hand, as workers would. No worker runs, so each body stays a job."""

    def __init__(self, app, size):
        self.app = app
        self.celery = Celery("test", fixups=[], set_as_current=False)
        adopt(self.celery, app)
        self.body = group(self.celery.signature("one"), self.celery.signature("two"), app=self.celery)
        self.body.freeze()
        self.celery.backend.apply_chord(("header", []), self.body)
        self.celery.backend.set_chord_size("header", size)

    def finish(self, index):
        request = Context(id=f"part-{index}", group="header", group_index=index, chord=self.body)
        self.celery.backend.mark_as_done(request.id, index, request)

    def bodies(self):
        return sorted((job.task, job.args["body"].partition("]")[0].lstrip("[")) for job in self.app.jobs.filter())

    def maintain(self):
        run_maintenance(context_of(self.app), lambda: True)


def test_parts_that_return_twice_and_at_once_send_one_body(app):
    header = Header(app, 5)
    header.celery.backend.add_to_chord("header", header.celery.AsyncResult("part-5"))
    header.celery.backend.add_to_chord("header", header.celery.AsyncResult("part-5"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(header.finish, [4, 4, 3, 3, 2, 2, 1, 1, 0, 0]))
        assert header.bodies() == []
        list(pool.map(header.finish, [5, 5, 5, 0]))
    assert header.bodies() == [("one", "0, 1, 2, 3, 4, 5"), ("two", "0, 1, 2, 3, 4, 5")]
    assert app.store.records("celery:chord:header") == {}


@pytest.mark.parametrize("stored", [0, 1, 2])
def test_maintenance_sends_the_rest_of_a_body_after_a_crash(app, clock, monkeypatch, stored):
    header, enqueue = Header(app, 1), app.store.enqueue

    def crash_when_stored(jobs):
        if stored:
            answer = enqueue(jobs)
            if len(header.bodies()) < stored:
                return answer
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(app.store, "enqueue", crash_when_stored)
        header.finish(0)
    assert len(header.bodies()) == stored
    clock.advance(11)
    header.maintain()
    assert header.bodies() == [("one", "0"), ("two", "0")]
    clock.advance(2 * 86400)
    header.maintain()
    assert app.store.records(CHORDS) == {}


def test_an_abandoned_chord_is_deleted(app, clock):
    header = Header(app, 2)
    header.finish(0)
    clock.advance(31 * 86400)
    header.maintain()
    header.maintain()
    assert app.store.dump_records(None, 10) == []


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_only_the_last_part_reads_the_others(app, monkeypatch):
    header, reads, read = Header(app, 20), [], app.store.records
    monkeypatch.setattr(app.store, "records", lambda *args, **kwargs: reads.append(args) or read(*args, **kwargs))
    for index in range(19):
        header.finish(index)
    assert reads == []
    header.finish(19)
    assert len(header.bodies()) == 2


def test_a_failed_part_fails_the_body_until_a_person_retries_it(celery, memory_app, sandbox):
    broken, errors = [True], []

    @celery.task(shared=False)
    def part(number):
        if number == 2 and broken:
            raise KeyError(number)
        return number

    @celery.task(shared=False)
    def collect(numbers):
        return numbers

    @celery.task(shared=False)
    def on_error(request, error, traceback):
        errors.append(error)

    result = chord([part.s(1), part.s(2), part.s(3)], collect.s().on_error(on_error.s()))()
    sandbox.drain(raises=False)
    with pytest.raises(ChordError, match=r"raised KeyError\(2\)"):
        celery.AsyncResult(result.id).get()
    broken.clear()
    assert memory_app.jobs.filter(state="failed").retry() == 1
    sandbox.drain()
    assert celery.AsyncResult(result.id).get() == [1, 2, 3]
    assert len(errors) == 1


def test_a_rerun_of_the_task_before_a_chord_sends_no_second_body(celery, memory_app, sandbox):
    totals = []

    @celery.task(shared=False)
    def first():
        return 1

    @celery.task(shared=False)
    def double(number):
        return number * 2

    @celery.task(shared=False)
    def total(numbers):
        totals.append(sum(numbers))

    (first.s() | group(double.s(), double.s()) | total.s()).delay()
    sandbox.drain()
    [job] = memory_app.jobs.filter(task=first.name)
    memory_app.job(job.id).retry()
    assert sandbox.drain() == 3
    assert totals == [4]


def test_a_failure_reaches_the_group_that_ends_its_chain(celery, sandbox):
    @celery.task(shared=False)
    def invert(number):
        return 1 / number

    result = (invert.s(0) | group(invert.s(), invert.s())).delay()
    sandbox.drain(raises=False)
    assert [each.state for each in result] == ["FAILURE" if VERSION >= (5, 7) else "PENDING"] * 2


def test_a_part_that_ends_between_its_result_and_its_count_still_counts(celery, sandbox):
    @celery.task(shared=False)
    def echo(value):
        return value

    def exit_once(*_):
        monkeypatch.undo()
        raise SystemExit

    result = chord([echo.s(1), echo.s(2)], echo.s())()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(celery.backend, "on_chord_part_return", exit_once)
        sandbox.drain(raises=False)
    assert result.get(timeout=0) == [1, 2]
