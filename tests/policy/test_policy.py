"""Everything around a trained policy: loading, scoring, filming, exporting, checking, plotting."""

import csv
import json
import shutil
import statistics
import sys
from functools import partial

import av
import gymnasium
import gymnasium.utils.env_checker
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array

import impala
from impala.build.resolve import resolve
from impala.checkpoints.format import AGENT, find_checkpoint
from impala.envs.factory import make_env
from impala.policy.load import Policy
from impala.system import timeouts
from tests.builders import Rig, charts, lines, toy


def train(run, env, **settings):
    impala.train(impala.Config(**{"env": env, "frames": 1500} | settings), run=run, serial=True)
    return run


@pytest.fixture(scope="module")
def breakout(tmp_path_factory):
    return train(tmp_path_factory.mktemp("b"), "ALE/Breakout-v5", frames=1, fleet={"batch": 1, "unroll": 32})


def frames_of(video):
    with av.open(str(video)) as container:
        yield from container.decode(video=0)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Breakout", {"fleet": {"batch": 1, "unroll": 16}, "frames": 200, "model": {"core": "lstm"}}),
        ("Pendulum-v1", {"model": {"core": "lstm"}}),
        (toy("Target"), {"env_args": {"kind": "multi"}, "model": {"core": "lstm"}}),
        (toy("Match"), {"env_args": {"form": "image"}}),
    ],
)
def test_a_loaded_policy_thinks_as_the_actor_did(tmp_path, env, settings):
    """It is given the observations of a Gymnasium env, and must arrange and remember them as training does."""
    policy = impala.load_policy(train(tmp_path, env, **settings))
    rig = Rig(env, **settings | {"fleet": {"envs": 1, "unroll": 6}})
    rig.trainer.restore(find_checkpoint(tmp_path).tensors)
    rig.send_weights()
    unroll, network = rig.unroll().restacked(rig.spec), policy._agent
    state = torch.zeros(1, network.state_size)
    for t in range(7):
        ((key, leaf),), seen = network.leaves.items(), unroll.observation["observation"][t]
        if leaf.axes:
            seen = (seen.flip(-1) if rig.spec.inputs[key].stacked else seen).movedim(-1, leaf.axes[-1])
        _, logits, state = network([seen], unroll.reward[t], state * ~unroll.first[t], None)
        state[:, rig.agent.state_size : -1] = unroll.action[t].flatten()
        torch.testing.assert_close(logits, unroll.logits[t], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Breakout", {"fleet": {"batch": 1, "unroll": 16}, "frames": 200}),
        ("CartPole-v1", {"algo": "nstep-q", "model": {"core": "lstm"}}),
        ("Pendulum-v1", {"algo": "ppo", "model": {"core": "lstm"}}),
        (toy("Target"), {"env_args": {"kind": "multi"}}),
        (toy("Sights"), {"env_args": {"form": "both"}, "frames": 1}),
    ],
)
def test_onnx_runtime_gives_the_actions_of_load_policy(cli, tmp_path, env, settings):
    policy = impala.load_policy(train(tmp_path / "run", env, **settings))
    assert cli("export", "run", "--onnx", "out/é.onnx")[0] == 0
    session = onnxruntime.InferenceSession((tmp_path / "out/é.onnx").read_bytes())
    inputs = {item.name: item for item in session.get_inputs()}
    memory = {"state": np.zeros((1, inputs["state"].shape[1]), np.float32)} if "reward" in inputs else {}
    assert bool(memory) == ("model" in settings)

    game, reward = policy.make_env(), 0.0
    observation, _ = game.reset(seed=0)
    game.action_space.seed(0)
    for _ in range(40):
        arrays = list(observation.values()) if isinstance(observation, dict) else [observation]
        feed = {name: np.asarray(array)[None] for name, array in zip(inputs, arrays, strict=False)}
        action, _, *state = session.run(None, feed | memory | ({"reward": np.float32([reward])} if memory else {}))
        memory = dict(zip(memory, state, strict=True))
        np.testing.assert_allclose(action[0], policy.act(observation, reward, greedy=True), atol=1e-4)
        observation, reward, terminated, truncated, _ = game.step(game.action_space.sample())
        observation = game.reset()[0] if terminated or truncated else observation


def test_evaluation_does_not_favour_short_episodes(cli):
    train("run", toy("Counter"), env_args={"lengths": [1, 200]})
    code, out, _ = cli("eval", "run", "--episodes", 6, "--json")
    assert code == 0 and json.loads(out)["lengths"] == [1, 200] * 3


def test_evaluation_gives_the_standard_error_and_repeats_with_its_seed(cli):
    train("run", "CartPole-v1")
    first, again, other = (json.loads(cli("eval", "run", "--json", "--seed", seed)[1]) for seed in (1, 1, 2))
    assert first == again != other and len(first["scores"]) == 10
    assert first["mean"] == pytest.approx(statistics.mean(first["scores"]))
    assert first["stderr"] == pytest.approx(statistics.stdev(first["scores"]) / 10**0.5)


def test_a_breakout_policy_that_never_fires_ends_at_the_reported_cap_and_is_filmed_in_colour(
    cli, breakout, monkeypatch
):
    monkeypatch.setattr("impala.policy.load.Policy.act", lambda *_: 0)
    code, out, _ = cli("eval", breakout, "--max-steps", 300, "--video", "a: é.MP4")
    assert code == 0 and "1 cut short at 300 steps" in out
    frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in frames_of("./a: é.MP4")]
    assert len(frames) == 300 and np.ptp(frames[-1], axis=-1).max() > 100


def test_the_colour_twin_stays_in_lockstep():
    env = make_env(resolve({"env": "ALE/Breakout-v5"}).config, "rgb_array")
    env.reset(seed=1)
    env.action_space.seed(0)
    for _ in range(100):
        observation = env.step(env.action_space.sample())[0]
    paddle, colour_paddle = observation[-1, 76, 5:-5], env.render()[382, 20:-20, 0]
    assert np.flatnonzero(colour_paddle).mean() / 280 == pytest.approx(np.flatnonzero(paddle).mean() / 74, abs=0.05)
    with pytest.raises(ValueError, match="not in"):
        env.step(99)


def test_an_endless_game_is_capped_and_streams_to_disk_in_flat_memory(cli, monkeypatch):
    train("run", toy("Endless"))
    sizes, process = [], psutil.Process()
    monkeypatch.setattr("impala.policy.load.Policy.act", lambda *_: sizes.append(process.memory_info().rss) or 0)
    assert json.loads(cli("eval", "run", "--video", "v.mp4", "--max-steps", 6000, "--json")[1])["capped"] == 1
    assert sum(1 for _ in frames_of("v.mp4")) == 6000
    assert sizes[-1] - sizes[1000] < 30e6  # Those frames are 128 MB.


@pytest.mark.parametrize(
    ("form", "spec"),
    [
        ("rgb", "uint8 image 96×96×3"),
        ("grid", "float32 vector 100"),
        ("float", "float32 image 48×64×1"),
        ("both", "image: uint8 image 42×42×3, state: float32 vector 5"),
    ],
)
def test_each_kind_of_observation_trains_with_its_layout_printed(tmp_path, caplog, form, spec):
    train(tmp_path, toy("Sights"), env_args={"form": form}, frames=1, fleet={"batch": 2})
    assert spec in caplog.text and any(row.get("grad_norm") for row in lines(tmp_path / "metrics.jsonl"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--fleet.batch", 1, "--fleet.envs", 1],
        ["--env", "CartPole-v1", "--algo", "sarsa", "--model.core", "lstm"],
    ],
)
def test_check_reports_each_part_and_writes_nothing(cli, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(timeouts, "WARM_UP", 0)
    monkeypatch.setattr(timeouts, "REHEARSAL", 0.2)
    code, out, _ = cli("check", *flags)
    topics = [line.split()[0] for line in out.splitlines()]
    assert (code, topics) == (0, ["env", "spec", "net", "wire", "acting", "agreement", "actor", "learner", "run"])
    assert not list(tmp_path.iterdir())


def test_check_reports_a_torso_that_acts_and_learns_differently(cli):
    code, _, err = cli("check", "--env", "CartPole-v1", "--model.torso", toy("restless_torso"))
    assert code == 1 and "disagree" in err and "Dropout" in err


def test_a_torso_may_share_a_layer_but_not_change_after_a_checkpoint(cli, monkeypatch):
    train("run", "CartPole-v1", model={"torso": toy("twice_torso")})
    assert cli("eval", "run")[0] == 0
    monkeypatch.setattr("tests.toy_envs.WIDTH", 9)
    for arguments in (["eval", "run"], ["train", "--run", "run", "--frames", "9k"]):
        code, _, err = cli(*arguments)
        assert code == 2 and "has changed since the checkpoint" in err


@pytest.mark.parametrize("algo", ["sarsa", "ppo", "examples.my_algorithm:Optimist"])
def test_a_preset_serves_another_algorithm(cli, algo):
    flags = ["--preset", "paper", "--env", "CartPole-v1", "--model.torso", "mlp", "--frames", 1, "--serial"]
    assert cli("train", *flags, "--algo", algo)[0] == 0


def test_the_gpu_preset_leaves_a_q_agents_exploration_alone(cli, tmp_path):
    flags = ["--preset", "gpu", "--env", "CartPole-v1", "--fleet.batch", 16, "--frames", 1, "--serial", "--run", "run"]
    assert cli("train", *flags, "--algo", "sarsa")[0] == 0
    assert "anneal_frames = 150000\n" in (tmp_path / "run/config.toml").read_text()


def test_an_env_that_cannot_render_is_refused_for_a_video(cli):
    train("run", toy("Constant"), frames=1)
    code, _, err = cli("eval", "run", "--video", "v.mp4")
    assert code == 2 and "render_mode" in err


def test_init_from_takes_the_agent_and_nothing_else(tmp_path):
    source = find_checkpoint(train(tmp_path / "a", "CartPole-v1"))
    train(tmp_path / "b", "CartPole-v1", algo="sarsa", init_from=tmp_path / "a", frames=1, seed=9, optim={"lr": 0})
    copy = find_checkpoint(tmp_path / "b")
    assert copy.tensors[AGENT + "torsos.0.1.weight"].equal(source.tensors[AGENT + "torsos.0.1.weight"])
    assert copy.progress.updates == 1
    shutil.rmtree(tmp_path / "a")
    assert impala.train(impala.Config(frames=1000), run=tmp_path / "b", serial=True)["updates"] > 1


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["train", "--env", "Acrobot-v1", "--init-from", "run"], "as in CartPole-v1"),
        (["train", "--env", "CartPole-v1", "--init-from", "run", "--model.core", "lstm"], "add --model.core none"),
        (["train", "--env", "CartPole-v1", "--algo", "pop"], "did you mean ppo"),
        (["train", "--env", "CartPole-v1", "--algo", toy("Counter")], "impala.Algorithm"),
        (["train", "--env", "CartPole-v1", "--model.torso", toy("not_an_env")], "fails on inputs of (4,)"),
        (["train", "--env", "CartPole-v1", "--algo", "ppo", "--loss.rho-max", "2"], "unknown setting"),
        (["train", "--env", "CartPole-v1", "--eval.decides"], "--eval.every"),
        (["train", "--env", "MiniGrid-Empty-5x5-v0"], "as in minigrid:MiniGrid-Empty-5x5-v0"),
        (["train", "--log-info", "x_pos"], "lives"),
        (["train", "--run", "run", "--algo", "sarsa"], "was trained with algo impala"),
        (["check", "--env", toy("OldGym")], "terminated, truncated"),
        (["train", "--serial", "--env", toy("Seedless")], "def reset(self, *, seed=None, options=None)"),
        (["eval", "nowhere"], "neither a checkpoint"),
        (["eval", "run/config.toml"], "not a whole checkpoint"),
        (["eval", "run", "--episodes", "0"], "at least 1"),
        (["eval", "run", "--video", "v.gif"], ".mp4"),
        (["plot", "nowhere"], "config.toml"),
    ],
)
def test_what_cannot_work_exits_2_and_names_what_would(cli, arguments, hint):
    train("run", "CartPole-v1", frames=1)
    code, _, err = cli(*arguments)
    assert code == 2 and hint in err


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("av", "video", ["eval", "run", "--video", "v.mp4"]),
        ("av", "video", ["train", "--env", "CartPole-v1", "--eval.video-every", "1m"]),
        ("onnxscript", "onnx", ["export", "run", "--onnx", "m.onnx"]),
        ("matplotlib", "plot", ["plot", "run"]),
        ("wandb", "wandb", ["train", "--env", "CartPole-v1", "--track", "wandb"]),
        ("gym_super_mario_bros", "mario", ["train", "--preset", "mario"]),
    ],
)
def test_a_missing_extra_gives_the_install_line_before_any_work(cli, tmp_path, monkeypatch, module, extra, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli(*arguments)
    assert code == 2 and f"pip install 'impala-rl[{extra}]'" in err and not list(tmp_path.iterdir())


def test_info_is_logged_for_each_episode(tmp_path, caplog):
    train(tmp_path, toy("Target"), log_info=["cue", "absent"])
    assert caplog.text.count("no number under 'absent'") == 1
    assert {json.dumps(line["info"]) for line in lines(tmp_path / "episodes.jsonl")} == {'{"cue": 0.0}', '{"cue": 1.0}'}
    assert charts(tmp_path)["actors/local/info/cue"][-1][1] == pytest.approx(0.5, abs=0.1)


def test_plot_takes_seeds_together_and_keeps_text_as_text(cli, tmp_path):
    for name, (env, seed, last) in {"a": ("=$x^", 1, 10), "b": ("=$x^", 2, 30), "c": ("other", 1, 5)}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.toml").write_text(f'env = "{env}"\nalgo = "ppo"\nseed = {seed}')
        points = [{"frames": f, "seconds": f / 10, "score": s} for f, s in ((0, None), (100, 0), (200, last))]
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(point) + "\n" for point in points) + '{"fr')
    assert cli("plot", "a", "b", "c", "--x", "seconds", "--out", "p.png", "--csv", "p.csv")[0] == 0
    with (tmp_path / "p.csv").open() as file:
        last = {row["label"]: list(row.values())[1:] for row in csv.DictReader(file)}
    assert last == {"'=$x^ ppo": ["20", "20", "10", "30", "2"], "other ppo": ["20", "5", "5", "5", "1"]}
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["Waypoints", "Recall", "Rooms"])
def test_the_built_in_envs_pass_gymnasiums_checker(name):
    gymnasium.utils.env_checker.check_env(gymnasium.make(f"impala/{name}-v0", render_mode="rgb_array").unwrapped)


def test_random_play_solves_rooms_about_once_in_10000():
    env = gymnasium.make("impala/Rooms-v0").unwrapped
    transitions = np.zeros((env.observation_space.n,) * 2)
    for index, cell in enumerate(env._floor):
        for action in range(4):
            env._at = cell
            transitions[index, index if cell == env._goal else env.step(action)[0]] += 0.25
    assert 1 / np.linalg.matrix_power(transitions, 50)[0, env._index[env._goal]] == pytest.approx(10_000, rel=0.2)


def test_plot_draws_every_episode_and_any_metric_and_names_a_bad_line(cli, tmp_path):
    def curve(*flags):
        assert cli("plot", "run", "--csv", "p.csv", *flags)[0] == 0
        with (tmp_path / "p.csv").open() as file:
            return [float(row["mean"]) for row in csv.DictReader(file)]

    log = train(tmp_path / "run", "CartPole-v1", checkpoint_every=1e-6) / "episodes.jsonl"
    rows = (json.dumps({"frames": n, "seconds": n, "score": 100 * (n % 2) + 50 * (n >= 5000)}) for n in range(10_000))
    log.write_text("\n\n".join(rows) + "\n", encoding="utf-8-sig")
    assert curve()[:95] == pytest.approx([50] * 95) and curve()[105:] == pytest.approx([100] * 95)
    rates = [line["lr"] for line in lines(tmp_path / "run/metrics.jsonl") if "lr" in line]
    assert curve("--y", "lr")[::199] == pytest.approx([rates[0], rates[-1]])
    assert "did you mean entropy" in cli("plot", "run", "--y", "entrpy")[2]
    log.write_text('{"frames": 1, "score": 1}\n\n{"frames": 2, "score": 1}\noops\n')
    assert "line 4 of run/episodes.jsonl" in cli("plot", "run")[2]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"algo": "nstep-q"}),
        ("Pendulum-v1", {"model": {"core": "lstm"}}),
        (toy("Target"), {"env_args": {"kind": "multi"}}),
        (toy("Match"), {"env_args": {"form": "dict"}, "model": {"core": "lstm"}}),
        (toy("Sights"), {"env_args": {"form": "both"}, "frames": 1}),
    ],
)
def test_a_policy_loads_without_its_env_and_treats_a_batch_as_so_many_episodes(tmp_path, monkeypatch, env, settings):
    space = impala.load_policy(train(tmp_path, env, **settings)).make_env().observation_space
    monkeypatch.setattr("impala.envs.factory.FAMILIES", {})
    together, *alone = (impala.load_policy(tmp_path) for _ in range(4))
    for step in range(4):
        each, rewards = [space.sample() for _ in alone], np.float32([0, 1, -1])
        batch = concatenate(space, each, create_empty_array(space, 3))
        for ask in (Policy.value, Policy.probabilities, partial(Policy.act, greedy=True)):
            singly = [ask(*given) for given in zip(alone, each, rewards, strict=True)]
            np.testing.assert_allclose(ask(together, batch, rewards), singly, atol=1e-4)
        together.reset(where=np.arange(3) == step % 3)
        alone[step % 3].reset()


def test_a_policys_value_and_probabilities_are_those_of_the_task(tmp_path):
    policy = impala.load_policy(train(tmp_path, toy("Match"), frames=15_000, loss={"discount": 0}, env_args={"pay": 5}))
    assert policy.value(np.eye(3)) == pytest.approx([5] * 3, abs=0.3)
    assert policy.probabilities(np.eye(3)) == pytest.approx(np.eye(3), abs=0.05)


def test_eval_plays_any_env_whose_spaces_agree(cli):
    train("run", toy("Counter"), env_args={"pay": 2, "lengths": [4]}, frames=1)
    harder = json.loads(cli("eval", "run", "--json", "--episodes", 1, "--env-arg", "lengths=[9]")[1])
    other = json.loads(cli("eval", "run", "--json", "--episodes", 1, "--env", toy("Faulty"))[1])
    assert [(result["mean"], result["lengths"]) for result in (harder, other)] == [(2, [9]), (7, [10])]
    code, _, err = cli("eval", "run", "--env", "CartPole-v1")
    assert code == 2 and "vector 2" in err and "vector 4" in err
