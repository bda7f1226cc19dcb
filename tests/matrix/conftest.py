"""Runs each kind of env through each way of training once, and shares what came of it among the tests."""

from functools import cache

import pytest

from tests.matrix import runs, scripted
from tests.matrix.kinds import KINDS
from tests.matrix.scripted import JOURNAL_VARIABLE


@pytest.fixture(scope="session")
def starts(tmp_path_factory):
    """A function from the names of a kind and a path to a `Start`, which trains only at its first call."""

    @cache
    def attempt(name, path):
        earlier = start(name, "serial") if path == "resume" else None
        folder = tmp_path_factory.mktemp(f"{name}-{path}")
        code, log = runs.train(KINDS[name], path, folder, earlier)
        return None if code else runs.read_start(KINDS[name], folder, earlier), log

    def start(name, path):
        result, log = attempt(name, path)
        assert result is not None, log
        return result

    return start


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """The folder that envs in this process write to."""
    monkeypatch.setenv(JOURNAL_VARIABLE, str(tmp_path))
    monkeypatch.setattr(scripted, "_opponents_steps", set())  # A new journal's serial numbers start again.
    return tmp_path
