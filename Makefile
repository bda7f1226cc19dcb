PYTHON ?= python3
BIN := .venv/bin
# Tests with real processes spend much of their time waiting, so three run at once.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadgroup

.PHONY: train test test-extended lint pytest

# For example: make train FLAGS="--env CartPole-v1"
train: .venv/installed
	$(BIN)/impala train $(FLAGS)

test: lint pytest

pytest: .venv/installed-dev
	$(PYTEST) -m "not extended" $(FLAGS)

# Docker, Ray, the trackers, and rehearsals of the benchmarks.
test-extended: .venv/installed-dev
	$(PYTEST) -m extended $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@
