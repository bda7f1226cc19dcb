"""The token that `impala learner` listens with, and the consent that `impala.train` takes."""

import shlex

import pytest

import impala
from impala.cli import learner as learner_command
from impala.errors import RunError, UsageError
from impala.wire.address import Address

GIVEN_TOKEN = "a-token-for-the-tests"


@pytest.fixture
def start_learner(cli, monkeypatch, tmp_path, caplog):
    """Run `impala learner` as far as it would listen. Return its token, and the command that it gives for actors."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    tokens = []

    def serve(request, address, token, announce, **options):
        tokens.append(token)
        announce(Address(address.host, 47123))
        raise RunError("far enough")

    def start(*flags):
        caplog.clear()
        code, _, _ = cli("learner", *flags)
        assert code == 1
        (line,) = [line for line in caplog.messages if "impala actor --connect" in line]
        assert tokens[-1] is None or tokens[-1] not in caplog.text
        return tokens[-1], shlex.split(line[line.index("impala actor") :])

    monkeypatch.setattr(learner_command, "serve", serve)
    return start


def test_on_loopback_the_token_is_in_the_users_own_file_and_actors_need_no_flag(start_learner, tmp_path):
    token, command = start_learner()
    file = tmp_path / "config/impala/token"
    assert token == file.read_text().strip()
    assert file.stat().st_mode & 0o077 == 0
    assert command == ["impala", "actor", "--connect", "127.0.0.1:47123", "--procs", "auto"]
    assert start_learner()[0] == token


def test_a_token_that_the_user_gives_comes_first(start_learner, tmp_path, monkeypatch):
    monkeypatch.setenv("IMPALA_TOKEN", GIVEN_TOKEN)
    assert start_learner()[0] == GIVEN_TOKEN

    file = tmp_path / "my token"
    token, command = start_learner("--token-file", file)
    assert token == file.read_text().strip()
    assert command[command.index("--token-file") + 1] == str(file)
    assert not (tmp_path / "config").exists()


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_only_insecure_does_without_a_token(start_learner, host):
    assert start_learner("--listen", host)[0]
    token, command = start_learner("--listen", host, "--insecure")
    assert token is None
    assert "--insecure" in command


def test_trust_must_be_a_real_yes_or_no():
    with pytest.raises(UsageError, match="trust should be True or False"):
        impala.train(trust="false")
