import math

import gymnasium
import pytest

from impala.build.resolve import resolve
from impala.cli.run_options import print_result
from impala.config.layers import read_layer, to_toml
from tests.builders import toy


def test_later_wins_and_the_saved_config_is_valid_input(cli, tmp_path):
    (tmp_path / "c.toml").write_text('[model]\ntorso = "MLP"\n[optim]\nlr = 0.25\neps = 0.5\n[env_args]\npay = 1')
    flags = ["--env", toy("Counter"), "--optim.lr", "0.125", "--env-arg", "pay=2", "--env-arg", "lengths=[5]"]
    code, out, _ = cli("train", "--serial", "--preset", "paper", "--config", "c.toml", "--frames", "1", *flags)
    assert code == 0
    assert out.startswith("finished")

    [saved] = tmp_path.glob("runs/*/config.toml")
    config = resolve(read_layer(saved)).config
    assert config.fleet.envs == 16  # From the defaults.
    assert config.optim.name == "rmsprop"  # From the preset.
    assert config.optim.eps == 0.5  # From the file.
    assert config.optim.lr == 0.125  # From a flag.
    assert config.env_args == {"pay": 2, "lengths": [5]}
    assert to_toml(config) == saved.read_text()


def test_the_atari_rules_are_printed_and_saved(cli, tmp_path, caplog):
    sizes = ["--frames", 1, "--fleet.batch", 1, "--fleet.unroll", 8]
    cli("train", "--serial", "--env", "ale/pong-v5", "--run", "é t", *sizes)
    assert "frame skip 4, sticky actions 0.25, a lost life ends the return" in caplog.text
    saved = read_layer(tmp_path / "é t/config.toml")["atari"]
    assert saved.items() >= {"frame_skip": 4, "sticky": 0.25, "life_loss_terminal": True}.items()


@pytest.mark.parametrize("text", ["", " \r\n\n", '# env = "CartPole-v1"\n', "\ufeff", "[optim]\n# lr = 1\n[model]\n"])
def test_a_config_file_that_sets_nothing_is_refused(cli, tmp_path, text):
    (tmp_path / "c.toml").write_text(text)
    code, _, err = cli("train", "--serial", "--frames", 1, "--config", "c.toml")
    assert code == 2
    assert "c.toml has no settings" in err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flag", ["--preset", "--config"])
def test_an_unset_shell_variable_does_not_start_a_run_of_the_defaults(cli, flag):
    assert cli("train", "--serial", "--frames", 1, flag, "")[0] == 2


def takes_anything(**_):
    return gymnasium.make("CartPole-v1")


def test_nan_as_an_env_argument_is_never_taken_for_a_change(cli, tmp_path, caplog):
    train = ["train", "--serial", "--run", "run", "--env", f"{__name__}:takes_anything", "--fleet.unroll", 4]
    train += ["--env-arg", "x=nan", "--env-arg", "y={z=[nan]}"]
    assert cli(*train, "--frames", 1)[0] == 0
    assert "other settings" not in caplog.text
    assert cli(*train, "--frames", 100)[0] == 0
    assert "env_args" not in caplog.text
    assert math.isnan(read_layer(tmp_path / "run/config.toml")["env_args"]["x"])


def test_the_last_line_and_the_status_say_that_time_ran_out(cli):
    train = ["train", "--serial", "--env", "CartPole-v1", "--run", "run"]
    assert cli(*train, "--frames", 1)[0] == 0  # A run whose time ends before its first update fails.
    code, out, _ = cli(*train, "--frames", "1B", "--max-time", 1e-3)
    assert code == 0
    for text in (out, cli("status", "run")[1]):
        assert text.startswith("stopped: ")
        assert "--max-time" in text


def test_a_solved_run_reports_the_score_that_passed_and_not_the_latest_training_score(capsys):
    print_result({"status": "solved", "score": 16.75, "own_score": 18.2, "frames": 5, "seconds": 9, "run": "pong"})
    assert capsys.readouterr().out.startswith("solved: score 18.2 ")
