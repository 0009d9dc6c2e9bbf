"""`manage.py treadle`"""

import argparse
import os
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError

from treadle.cli import main
from treadle.cli.target import load_app
from treadle.contrib.django.detect_tests import is_test_run
from treadle.contrib.django.options import app_option

_APP = "treadle.contrib.django.entry:app"


class Command(BaseCommand):
    """`manage.py treadle`, which runs the `treadle` command on the project's app."""

    help = "Runs a treadle command on this project's jobs."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Takes the rest of the command line as it is."""
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's parser would take --help and --version, and refuse Treadle's other options."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")  # manage.py has applied these two
        parser.add_argument("--pythonpath")
        parser.add_argument("--skip-checks", action="store_true")
        own, rest = parser.parse_known_args(argv[2:])
        super().run_from_argv([*argv[:2], *(["--skip-checks"] if own.skip_checks else []), "--", *rest])

    def handle(self, *args: str, **options: Any) -> None:
        """Runs the `treadle` command with those arguments."""
        given = list(args[1:] if args[:1] == ("--",) else args) or ["--help"]
        if given[0] == "worker" and "--help" not in given and is_test_run() and not app_option("TEST_URL"):
            raise CommandError("A worker's processes would use the real store. In a test, use treadle.testing.isolate.")
        if "--reload" in given:  # it starts a new interpreter, which lacks what manage.py put on the path
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        where = [] if given[0] == "copy" else ["--app", _APP]  # copy takes two URLs
        if where:
            _refuse_another_app()
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                main([*where, *given], prog_name="manage.py treadle")
        except SystemExit as end:
            if end.code:  # click exits after success too, which would end a caller of call_command
                raise


def _refuse_another_app() -> None:
    if named := os.environ.get("TREADLE_APP"):
        with suppress(click.ClickException):
            if load_app(named) is load_app(_APP):
                return
        raise CommandError("manage.py treadle uses this project's app, so TREADLE_APP would be ignored. Unset it.")
