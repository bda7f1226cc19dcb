"""What an env changes in its process holds for the env alone."""

import os
import sys

import pytest

from impala.envs import isolation
from impala.envs.factory import make_env
from impala.envs.isolation import isolated, start_afresh
from impala.errors import UsageError
from tests.envs.builders import Spaces, config_of, spec_of


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr(isolation, "_variables", {})
    monkeypatch.setenv("TOY_CHANGED", "ours")
    monkeypatch.setenv("TOY_DELETED", "ours")


def read_variables():
    return [os.environ.get(name) for name in ("TOY_NEW", "TOY_CHANGED", "TOY_DELETED")]


def test_environment_variables_that_an_env_changes_are_seen_by_it_alone():
    with isolated():
        os.environ["TOY_NEW"] = "theirs"
        os.environ["TOY_CHANGED"] = "theirs"
        del os.environ["TOY_DELETED"]
    assert read_variables() == [None, "ours", "ours"]

    start_afresh()
    with isolated():
        assert read_variables() == ["theirs", "theirs", None]

    os.environ["TOY_CHANGED"] = "ours again"
    with isolated():
        assert read_variables() == ["theirs", "ours again", None]


def test_an_env_that_is_built_for_a_user_keeps_its_variables():
    def factory():
        os.environ["TOY_CHANGED"] = "theirs"
        return Spaces()

    spec = spec_of(factory)
    assert os.environ["TOY_CHANGED"] == "ours"
    make_env(config_of(factory), spec)
    assert os.environ["TOY_CHANGED"] == "theirs"


def test_an_env_that_exits_is_reported():
    with pytest.raises(UsageError, match=r"the env called exit\(3\)"), isolated():
        sys.exit(3)
