"""What `impala train` makes of the envs, presets and earlier agents that it is given."""

import json
import shutil
from pathlib import Path

import pytest

import impala
from impala.checkpoints.format import agent_tensors, load_checkpoint
from tests.builders import charts, lines, toy
from tests.policy.checkpoints import trained


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("cartpole"), "CartPole-v1")


@pytest.mark.parametrize(
    ("form", "described"),
    [
        ("rgb", "uint8 image 96×96×3"),
        ("grid", "grid 5×5×4, embedded and convolved"),
        ("float", "float32 image 48×64×1"),
        ("both", "image: uint8 image 42×42×3, state: float32 vector 5"),
    ],
)
def test_each_kind_of_observation_trains_and_is_described(tmp_path, caplog, form, described):
    trained(tmp_path, toy("Sights"), env_args={"form": form}, fleet={"batch": 2, "envs": 2, "unroll": 8})
    assert described in caplog.text
    assert any(row.get("grad_norm") for row in lines(tmp_path / "metrics.jsonl"))


@pytest.mark.parametrize("algo", ["sarsa", "ppo", "examples.my_algorithm:Optimist"])
def test_a_preset_serves_another_algorithm(cli, algo):
    flags = ["--preset", "paper", "--env", "CartPole-v1", "--model.torso", "mlp", "--frames", 1, "--serial"]
    assert cli("train", *flags, "--algo", algo)[0] == 0


def test_the_gpu_preset_leaves_a_q_agents_exploration_alone(cli):
    flags = ["--preset", "gpu", "--env", "CartPole-v1", "--fleet.batch", 16, "--frames", 1, "--serial", "--run", "run"]
    assert cli("train", *flags, "--algo", "sarsa")[0] == 0
    assert "anneal_frames = 150000\n" in Path("run/config.toml").read_text()


def test_init_from_takes_the_agent_and_nothing_else(tmp_path):
    source = load_checkpoint(trained(tmp_path / "a", "CartPole-v1", frames=1500))
    trained(tmp_path / "b", "CartPole-v1", algo="sarsa", init_from=tmp_path / "a", seed=9, optim={"lr": 0})
    copy = load_checkpoint(tmp_path / "b")
    assert agent_tensors(copy)["torsos.0.1.weight"].equal(agent_tensors(source)["torsos.0.1.weight"])
    assert copy.progress.updates == 1
    shutil.rmtree(tmp_path / "a")
    assert impala.train(impala.Config(frames=1000), run=tmp_path / "b", serial=True)["updates"] > 1


def test_info_is_logged_for_each_episode(tmp_path, caplog):
    trained(tmp_path, toy("Target"), frames=1500, log_info=["cue", "absent"])
    assert caplog.text.count("no number under 'absent'") == 1
    assert {json.dumps(line["info"]) for line in lines(tmp_path / "episodes.jsonl")} == {'{"cue": 0.0}', '{"cue": 1.0}'}
    assert charts(tmp_path)["actors/local/info/cue"][-1][1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--env", "Acrobot-v1", "--init-from", "run"], "CartPole-v1"),
        (["--env", "CartPole-v1", "--init-from", "run", "--model.core", "lstm"], "--model.core none"),
        (["--env", "CartPole-v1", "--algo", "pop"], "did you mean ppo"),
        (["--env", "CartPole-v1", "--algo", toy("Counter")], "impala.Algorithm"),
        (["--env", "CartPole-v1", "--model.torso", toy("not_an_env")], "fails on inputs of (4,)"),
        (["--env", "CartPole-v1", "--algo", "ppo", "--loss.rho-max", "2"], "unknown setting"),
        (["--env", "CartPole-v1", "--eval.decides"], "--eval.every"),
        (["--env", "MiniGrid-Empty-5x5-v0"], "as in minigrid:MiniGrid-Empty-5x5-v0"),
        (["--log-info", "x_pos"], "lives"),
        (["--run", "run", "--algo", "sarsa"], "was trained with algo impala"),
        (["--serial", "--env", toy("Seedless")], "def reset(self, *, seed=None, options=None)"),
    ],
)
def test_what_cannot_work_exits_2_and_names_what_would(cli, cartpole_run, arguments, hint):
    shutil.copytree(cartpole_run, "run")
    code, _, err = cli("train", *arguments)
    assert code == 2
    assert hint in err
