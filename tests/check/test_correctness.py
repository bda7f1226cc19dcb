"""The first half of `impala check`, which needs no other process."""

import pytest

from tests.builders import toy
from tests.policy.checkpoints import trained


@pytest.fixture(autouse=True)
def no_speed(monkeypatch):
    monkeypatch.setattr("impala.cli.check.measure_speed", lambda *_: [])


@pytest.mark.parametrize(
    "flags",
    [
        ["--fleet.batch", 1, "--fleet.envs", 1, "--fleet.unroll", 8],
        ["--env", "CartPole-v1", "--algo", "sarsa", "--model.core", "lstm"],
        ["--env", "CartPole-v0,CartPole-v1", "--fleet.envs", 1],
    ],
)
def test_each_part_is_reported_and_nothing_is_written(cli, tmp_path, flags):
    code, out, err = cli("check", *flags)
    assert code == 0, err
    topics = [line.split()[0] for line in out.splitlines()]
    assert topics == ["env", "spaces", "input", "net", "wire", "acting", "agreement"]
    assert not list(tmp_path.iterdir())


def test_a_check_and_the_start_of_a_run_say_how_each_part_is_read(cli, caplog):
    flags = ["--env", toy("Match"), "--env-arg", "form=text", "--fleet.unroll", 4]
    line = "mission: text of up to 5 bytes, embedded and pooled"
    assert line in cli("check", *flags)[1]
    cli("train", *flags, "--serial", "--frames", 1)
    assert line in caplog.text
    assert "mission: left out" in cli("check", *flags, "--env-ignore", "mission")[1]


def test_a_torso_that_acts_and_learns_differently_is_reported(cli, monkeypatch):
    monkeypatch.setattr("tests.evaluation.test_agreement.Restless.fault", "batch")
    code, _, err = cli("check", "--env", "CartPole-v1", "--model.torso", "tests.evaluation.test_agreement:Restless")
    assert code == 1
    assert "disagree" in err and "other rows of its batch" in err


def test_an_env_of_the_old_gym_is_told_what_to_return(cli):
    code, _, err = cli("check", "--env", toy("OldGym"))
    assert code == 2
    assert "terminated, truncated" in err


def test_the_settings_of_a_run_are_checked_once_the_code_that_they_name_is_trusted(cli):
    trained("run", "Acrobot-v1", model={"torso": toy("twice_torso")})
    code, _, err = cli("check", "--run", "run")
    assert code == 2
    assert "--trust" in err
    code, out, _ = cli("check", "--run", "run", "--trust")
    assert code == 0
    assert "Acrobot-v1" in out
