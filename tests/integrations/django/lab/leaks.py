"""Run by Django's runner and by pytest. Each test must find no job, and leaves one."""

from django.test import SimpleTestCase, TestCase, TransactionTestCase

from treadle.contrib.django import app

from .tasks import add_user

add_user.enqueue("at import")


def leave_a_job():
    assert app.jobs.count() == 0
    assert add_user.using(id="only").enqueue("ada").created


class Twice:
    def test_once(self):
        leave_a_job()

    def test_again(self):
        leave_a_job()


class Simple(Twice, SimpleTestCase):
    pass


class RolledBack(TestCase):
    def test_once(self):
        with self.captureOnCommitCallbacks(execute=True):
            leave_a_job()

    test_again = test_once


class Flushed(Twice, TransactionTestCase):
    pass


class PartlyFlushed(Twice, TransactionTestCase):
    available_apps = ("django.contrib.contenttypes",)  # so that Django's flush sends no signal
