"""`impala export`. The matrix exports every kind of env; these are the kinds of network and action that it lacks."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import impala
from impala.checkpoints.folder import RunFolder
from impala.policy.export import model_metadata
from tests.builders import cue, toy
from tests.policy.checkpoints import saved, trained, untrained


def load_model(path):
    """Return the model's inputs by name, and a function from named inputs to named outputs."""
    session = onnxruntime.InferenceSession(Path(path).read_bytes())
    names = [output.name for output in session.get_outputs()]
    inputs = {item.name: item for item in session.get_inputs()}
    return inputs, lambda **given: dict(zip(names, session.run(None, given), strict=True))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Breakout", {"fleet": {"batch": 1, "envs": 1, "unroll": 16}}),
        ("Pendulum-v1", {"algo": "ppo", "model": {"core": "lstm"}}),
        (toy("Sights"), {"algo": "nstep-q", "env_args": {"form": "both"}, "fleet": {"batch": 2, "envs": 2}}),
    ],
)
def test_onnx_runtime_gives_the_actions_of_load_policy(cli, env, settings):
    policy = impala.load_policy(trained("run", env, **settings))
    assert cli("export", "run", "--onnx", "out/é.onnx")[0] == 0
    inputs, run_model = load_model("out/é.onnx")
    is_recurrent = "model" in settings
    assert ("state" in inputs and "reward" in inputs) == is_recurrent

    game = policy.make_env()
    game.action_space.seed(0)
    observation, _ = game.reset(seed=0)
    reward = 0.0
    state = np.zeros((1, inputs["state"].shape[1]), np.float32) if is_recurrent else None
    for _ in range(20):
        arrays = observation.values() if isinstance(observation, dict) else [observation]
        given = {name: np.asarray(array)[None] for name, array in zip(inputs, arrays, strict=False)}
        if is_recurrent:
            given |= {"reward": np.float32([reward]), "state": state}
        outputs = run_model(**given)
        state = outputs.get("next_state")
        np.testing.assert_allclose(outputs["action"][0], policy.act(observation, reward, greedy=True), atol=1e-4)
        observation, reward, *_ = game.step(game.action_space.sample())


def test_nested_actions_have_an_output_each_and_heed_the_mask(cli):
    path = saved(untrained(cue("Tree")))
    assert cli("export", path, "--onnx", "model.onnx")[0] == 0
    cues = np.arange(3)
    legal = np.ones((3, 8), np.float32)
    legal[:, :4] = np.eye(4)[[2, 0, 1]]
    legal[0, 4:6] = 0  # A choice with no legal option may take any.

    outputs = load_model("model.onnx")[1](observation=cues, action_mask=legal)
    action = impala.load_policy(path).act(cues, greedy=True, mask=legal)
    assert outputs["action.arm.1.gear"].tolist() == action["arm"][1]["gear"].tolist() == [3, 1, 2]
    assert outputs["action.keys"].tolist() == action["keys"].tolist()
    assert outputs["action.arm.0"] == pytest.approx(action["arm"][0], abs=1e-5)


def test_best_exports_the_best_checkpoint_and_the_file_holds_no_path_or_secret(cli):
    env = "tests.policy.envs:Locked"
    settings = {"env_args": {"api_key": "sesame"}, "model": {"torso": toy("twice_torso")}}
    folder = RunFolder(Path(trained("run", env, **settings)))
    saved(untrained(env, seed=5, **settings), folder.best)
    assert cli("export", "run", "--best", "--trust", "--onnx", "model.onnx")[0] == 0

    logits = load_model("model.onnx")[1](observation=np.ones((1, 1), np.float32))["logits"][0]
    odds = np.exp(logits) / np.exp(logits).sum()
    assert odds == pytest.approx(impala.load_policy(folder.best, trust=True).probabilities([1]), abs=1e-6)
    assert odds != pytest.approx(impala.load_policy("run", trust=True).probabilities([1]), abs=1e-6)
    content = Path("model.onnx").read_bytes()
    recorded = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    assert (recorded["env"], json.loads(recorded["env_args"])) == (env, {"api_key": "<secret>"})
    for private in (str(Path(impala.__file__).parent), sys.prefix, ".py", "sesame"):
        assert private.encode() not in content


def test_a_torso_that_is_not_the_users_own_needs_trust(cli):
    path = saved(untrained("CartPole-v1", model={"torso": toy("twice_torso")}))
    code, _, err = cli("export", path, "--onnx", "model.onnx")
    assert code == 2
    assert "--trust" in err


def test_an_atari_model_records_its_game_and_its_preprocessing():
    recorded = model_metadata(untrained("ALE/Pong-v5", atari={"screen_size": 64}))
    preprocessing = json.loads(recorded["preprocessing"])
    assert recorded["env"] == "ALE/Pong-v5"
    assert preprocessing["atari"].items() >= {"frame_skip": 4, "sticky": 0.25, "screen_size": 64}.items()
    assert preprocessing["screen"].items() >= {"grayscale": True, "max_pool": 2, "stack": 4}.items()
    assert json.loads(recorded["spec"])["frame_skip"] == 4
