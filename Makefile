PYTHON ?= python3
BIN := .venv/bin
# Installing compiles the C extension, so a change to any of these installs again.
INSTALLED_FROM := pyproject.toml constraints.txt hatch_build.py $(wildcard impala/native/*.[ch])
# Tests with real processes spend much of their time waiting, so four run at once.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadgroup
# Each worker would spend seconds importing the other files.
EXTENDED_FILES = $(shell grep -rlw --include='test_*.py' extended tests | sort)

.PHONY: train test test-extended lint pytest

# For example: make train FLAGS="--env CartPole-v1"
train: .venv/installed
	$(BIN)/impala train $(FLAGS)

test: lint pytest

pytest: .venv/installed-dev
	$(PYTEST) -m "not extended" $(FLAGS)

# Docker, Ray, the trackers, rehearsals of the benchmarks, and the slowest learning and fault tests.
test-extended: .venv/installed-dev
	$(PYTEST) -m extended -o testpaths="$(EXTENDED_FILES)" $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@
