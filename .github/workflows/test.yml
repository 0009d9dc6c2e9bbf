name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test ARGS=--every-backend

  # The tests that need no server. Windows has no make, so this installs the lock file itself.
  sqlite:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --require-hashes --no-deps --requirement requirements.lock
      - run: python -m pip install --no-deps --editable .
      - run: >-
          python -m pytest -n 3 --dist worksteal --no-servers --every-backend
          tests/unit tests/api tests/stores/test_conformance.py tests/stores/sqlite
          tests/faults/test_command.py tests/faults/test_crashes.py tests/faults/test_clock_steps.py
