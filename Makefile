# Needs only Python 3.11 or newer. All else is installed under .tools/ and .venv/, except that root
# installs the tests' missing servers with apt-get.
PYTHON ?= python3
UV_VERSION := 0.14.0
# Many tests wait on other processes, so more workers than cores still pays.
WORKERS ?= 6
QUICK_WORKERS ?= 3
QUICK_TESTS := tests/unit tests/api tests/stores/test_conformance.py

TOOLS := .tools/uv-$(UV_VERSION)
UV := $(TOOLS)/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --python $(BIN)/python

LOCK := requirements.lock
# The lock file's header holds this digest of the requirements that it was made from.
REQUIREMENTS_DIGEST = $(shell $(TOOLS)/bin/python -c 'import hashlib, tomllib; \
	file = tomllib.load(open("pyproject.toml", "rb")); \
	asked = [file["project"][key] for key in ("requires-python", "dependencies", "optional-dependencies")]; \
	print(hashlib.sha256(repr([asked, file["dependency-groups"]]).encode()).hexdigest()[:16])')
CHECK_LOCK = grep -q 'make lock  \# $(REQUIREMENTS_DIGEST)$$' $(LOCK) \
	|| { echo "$(LOCK) is out of date with pyproject.toml. Run: make lock" >&2; exit 1; }

export UV_CACHE_DIR ?= $(CURDIR)/.tools/cache
export TREADLE_CACHE_DIR ?= $(CURDIR)/.tools/treadle
export UV_PYTHON_DOWNLOADS := never
# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: celery-suite collect compat demo django quick test lint docs format bench bench-self chaos lock runtime setup servers soak

demo: runtime
	@$(BIN)/python examples/find_duplicates.py $(ARGS)

quick: lint
	$(BIN)/pytest -n $(QUICK_WORKERS) --dist worksteal --no-servers $(QUICK_TESTS) $(ARGS)

# One of the tests builds the manual.
test: setup
	@$(MAKE) --no-print-directory --jobs 2 lint collect
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

# Compiles the tests and their imports once. Otherwise each of pytest's workers would, all at the same time.
collect: servers django
	@$(BIN)/pytest --collect-only --quiet >/dev/null || true  # the run itself reports any error

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Against other queues, each in an environment of its own on $(PYTHON). One of them needs 3.12 or newer.
bench: setup
	@PYTHONPATH=tests $(BIN)/python benchmarks/suite.py --uv $(UV) --python $(PYTHON) $(ARGS)

bench-self: setup
	@PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

chaos: servers
	@PYTHONPATH=tests $(BIN)/python -m faults.chaos $(ARGS)

# On other versions of the servers, of Python and of the libraries, which it installs under .tools/compat/.
compat: servers
	@PYTHONPATH=tests $(BIN)/python -m compat $(ARGS)

# Celery's own integration tests against `adopt`, which it downloads into .tools/celery-suite/.
celery-suite: servers
	@PYTHONPATH=tests $(BIN)/python -m celery_suite --pip-python $(TOOLS)/bin/python $(ARGS)

# Fails if memory, the store's size or claim time grows under steady load.
soak: servers
	@PYTHONPATH=tests $(BIN)/python benchmarks/soak.py $(ARGS)

# Finds PostgreSQL, Redis, PgBouncer and Node, or installs them.
servers: setup
	@PYTHONPATH=tests $(BIN)/python -m support.servers

# django.tasks needs Python 3.12 or newer, so its tests have a second environment.
django: setup
	@$(BIN)/python tests/integrations/django/environment.py

# Keeps each pinned version that still fits. To move one: ARGS="--upgrade-package redis".
lock: $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--python $(TOOLS)/bin/python --generate-hashes --output-file $(LOCK) \
		--custom-compile-command "make lock  # $(REQUIREMENTS_DIGEST)" $(ARGS)

runtime: .venv/runtime-installed

setup: .venv/all-installed

.venv/runtime-installed: pyproject.toml $(LOCK) | $(UV) .venv
	@$(CHECK_LOCK)
	@$(INSTALL) --quiet --require-hashes --requirements pyproject.toml --constraints $(LOCK)
	@$(INSTALL) --quiet --no-deps --editable .
	@touch $@

.venv/all-installed: pyproject.toml $(LOCK) | $(UV) .venv
	@$(CHECK_LOCK)
	$(INSTALL) --require-hashes --requirements $(LOCK)
	$(INSTALL) --no-deps --editable .
	@touch $@

.venv: | $(UV)
	@$(UV) venv --quiet --python $(TOOLS)/bin/python .venv

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit("Treadle needs Python 3.11 or newer. Name one: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	@echo "Setting up .tools/ and .venv/ ..."
	@$(PYTHON) -m venv $(TOOLS)
	@$(TOOLS)/bin/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)
