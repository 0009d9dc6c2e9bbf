"""Real manage.py processes, in a project that is built from the guide's own blocks."""

import atexit
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from support.servers import PgBouncer, PostgresServer
from support.servers.namespaces import discard

from .environment import ROOT, python_with_django_6

GUIDE = (ROOT / "docs/django.md").read_text(encoding="utf-8")
FILE = re.compile(r"^```py\n# ([\w/.]+)(, at the end)?\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MIGRATE = "from django.core.management import call_command; call_command('migrate', verbosity=0)"
CHECK_EACH = """
import os, runpy, sys
import django.contrib.admin, django.contrib.auth.hashers, django.core.management.commands.check
import treadle.contrib.django
for os.environ["SETTING"] in sys.argv[1:]:
    if not os.fork():
        sys.argv = ["manage.py", "check"]
        try:
            runpy.run_path("manage.py", run_name="__main__")
        except SystemExit as end:
            os._exit(end.code)
        os._exit(0)
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), file=sys.stderr)
"""
LAB = """
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "treadle.contrib.django", "shop", "lab"]
MIDDLEWARE, ROOT_URLCONF = [], None  # the admin is a good part of each process's start
TASKS["default"] |= {"QUEUES": [], "OPTIONS": (options := {})}
TASKS["patient"] = {**TASKS["default"], "OPTIONS": {"ATTEMPTS": 2}}
DATABASES["default"]["TEST"] = {"NAME": BASE_DIR / "test_db.sqlite3", "MIGRATE": False}
DATABASES["other"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
"""


@cache
def stock_project(python: str) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    atexit.register(folder.cleanup)
    subprocess.run([python, "-m", "django", "startproject", "mysite", folder.name], check=True)
    return folder


@dataclass
class Project:
    python: str
    folder: Path

    def start(self) -> "Project":
        shutil.copytree(stock_project(self.python).name, self.folder, dirs_exist_ok=True)
        shutil.copytree(Path(__file__).with_name("lab"), self.folder / "lab")
        return self

    def configure(self, lines: str) -> None:
        with (self.folder / "mysite/settings.py").open("a") as settings:
            print(lines, file=settings)

    def manage(self, *args: str, status: int = 0) -> str:
        command = [self.python, "manage.py", *args]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=100)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def shell(self, code: str) -> str:
        return self.manage("shell", "-v0", "-c", code).strip()


@pytest.fixture(autouse=True)
def no_outer_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)


@pytest.fixture(scope="module")
def python() -> str:
    return python_with_django_6()


@pytest.fixture
def project(python: str, tmp_path: Path) -> Project:
    project = Project(python, tmp_path).start()
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    for path, appends, text in FILE.findall(GUIDE):
        with (tmp_path / path).open("a" if appends else "w") as file:
            file.write(text)
    return project


@pytest.fixture(params=["sqlite", "postgres"])
def lab(project: Project, request: pytest.FixtureRequest) -> Iterator[Project]:
    project.configure(LAB)
    if request.param == "sqlite":
        yield project
        return
    url, name = request.getfixturevalue("postgres_server_url"), f"django_{uuid.uuid4().hex[:12]}"
    given = {key.upper(): value for key, value in conninfo_to_dict(url).items()}
    database = {key: given.get(key, "") for key in ("USER", "PASSWORD", "HOST", "PORT")}
    database["OPTIONS"] = {"options": "-c search_path=public"}  # since the role is named like the default namespace
    project.configure(f"DATABASES['default'] = {database | {'ENGINE': 'django.db.backends.postgresql', 'NAME': name}}")
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield project
        # WITH (FORCE) would fail on meeting an autovacuum worker, which this role may not end.
        ours = "FROM pg_stat_activity WHERE datname = %s AND usename = current_user"
        admin.execute(f"SELECT pg_terminate_backend(pid) {ours}", [name])
        admin.execute(f"DROP DATABASE {name}")


def test_the_guides_test_passes_and_leaves_the_real_database_alone(project: Project) -> None:
    assert "Ran 1 test" in project.manage("test", "shop")
    assert not (project.folder / "db.sqlite3").exists()


def test_the_scenarios(lab: Project) -> None:
    assert "Ran 22 tests" in lab.manage("test", "lab.scenarios", "lab.writes")


def test_another_store_waits_for_the_commit(project: Project, redis_server_url: str) -> None:
    place = {"URL": redis_server_url, "NAMESPACE": f"test_{uuid.uuid4().hex[:12]}"}
    tests = {"TEST_URL": redis_server_url}
    project.configure(f"{LAB}\noptions |= {place | tests}\ndel TASKS['patient']")
    try:
        assert "Ran 10 tests" in project.manage("test", "lab.scenarios.Committing", "lab.writes.Joining")
    finally:
        discard(*place.values())


def test_a_worker_runs_both_kinds_and_survives_a_crash(lab: Project) -> None:
    lab.configure("options['NAME'] = 'mysite'")
    ids = lab.shell(
        f"{MIGRATE}\n"
        "from lab import chores, tasks; from shop.signup import sign_up\n"
        "made = sign_up('ada'), chores.acount.enqueue(), chores.crash.enqueue(), tasks.acount.enqueue()\n"
        "print([each.id for each in made])"
    )

    lab.manage("treadle", "worker", "--until-empty", "-c", "1", "--settings=mysite.settings")

    seen = lab.shell(
        "from django.tasks import default_task_backend as backend; from treadle.contrib.django import app\n"
        "assert app.name == 'mysite' and app.release(*app.tasks) == list(app.tasks)\n"
        f"*ids, native = {ids}; welcome, count, crash = map(backend.get_result, ids)\n"
        "print(welcome.return_value, count.return_value, app.job(native).result(0), crash.status, crash.attempts,"
        " crash.errors[0].exception_class.__name__, welcome.worker_ids == count.worker_ids != ['unknown'])"
    )
    assert seen == "Welcome, ada 1 1 FAILED 1 TreadleError True"


def test_copy_moves_the_projects_jobs(tmp_path: Path) -> None:
    project = Project(sys.executable, tmp_path).start()
    project.configure("INSTALLED_APPS += ['treadle.contrib.django', 'lab']")
    project.shell("from lab.tasks import add_user; add_user.enqueue('ada')")
    assert "Copied 1 jobs" in project.manage("treadle", "copy", "sqlite:///db.sqlite3", "sqlite:///new.db")
    assert "has moved its jobs" in project.manage("treadle", "health", status=1)


def test_checks_name_the_remedy(project: Project) -> None:
    """One process forks for each setting, after the imports that they share and before it reads the settings."""
    remedies = {
        "TASKS['default']['OPTIONS'] = {'ATEMPTS': 2}": "Did you mean 'ATTEMPTS'?",
        "TASKS['other'] = {**TASKS['default'], 'OPTIONS': {'URL': 'memory://'}}": "share one store",
        "DATABASES['default']['ENGINE'] = 'django.db.backends.dummy'": "Name a store in the backend's OPTIONS",
        "TASKS['default']['OPTIONS'] = {'DEFAULTS': {'timout': 2}}": "Did you mean 'timeout'?",
        "TASKS['default']['OPTIONS'] = {'LIFESPAN': 'shop.gone'}": "LIFESPAN names 'shop.gone'",
        "TASKS['default']['OPTIONS'] = {'MIGRATE': 'no'}": "MIGRATE must be True or False",
    }
    project.configure("import os; exec(os.environ['SETTING'])")
    done = subprocess.run([project.python, "-c", CHECK_EACH, *remedies], cwd=project.folder, capture_output=True)
    *reports, rest = done.stderr.decode().split("status 1\n")
    assert rest == ""
    for report, remedy in zip(reports, remedies.values(), strict=True):
        assert remedy in report
        assert "Traceback" not in report


def test_native_tasks_reload_on_this_pythons_django(tmp_path: Path) -> None:
    """Which is 5.2 on Python 3.11."""
    project = Project(sys.executable, tmp_path).start()
    project.configure("INSTALLED_APPS += ['treadle.contrib.django', 'lab']")
    project.shell(f"{MIGRATE}\nfrom lab.tasks import add_user; add_user.enqueue('ada')")
    command = [sys.executable, tmp_path / "manage.py", "treadle", "worker", "--reload", "--log-level=debug"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    # From another folder, so that only manage.py can say where the project is.
    with subprocess.Popen(command, cwd=tmp_path / "lab", text=True, **pipes) as worker:
        try:
            assert any("add_user, attempt 1, completed" in line for line in worker.stdout)
            (tmp_path / "lab/new.py").write_text("x = 1")
            assert any("Restarting" in line for line in worker.stdout)
        finally:
            worker.terminate()
            worker.communicate()


def test_assume_role_works_behind_pgbouncer(project: Project) -> None:
    role = "the\\ owner"
    with PostgresServer() as server, PgBouncer(server.url, "default_pool_size=1") as pooler:
        server.administer(f'CREATE ROLE "{role}" ROLE treadle', f'ALTER DATABASE treadle OWNER TO "{role}"')
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "pooled", "OPTIONS": {"assume_role": role}}
        database |= {"USER": "treadle", "PASSWORD": server.password, "HOST": "127.0.0.1", "PORT": pooler.port}
        project.configure(f"DATABASES['default'] = {database}")
        project.shell("from treadle.contrib.django import app; app.migrate()")
        with psycopg.connect(pooler.url) as other:
            owner = "SELECT current_user, pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'treadle'"
            assert other.execute(owner).fetchall() == [("treadle", role)]
