"""An agent on several games keeps statistics for each, and every way of playing it takes the right ones."""

import json

import numpy as np
import onnx
import pytest
import torch

import impala
from impala.build.resume import plan_start
from impala.nets.all_reduce import AllReduce
from impala.nets.center import Center
from impala.nets.normalizers import Normalizer, TaskNormalizer
from impala.spec import Input
from tests.builders import Rig, cue
from tests.config.resolving import resolved
from tests.learner.test_transfer import started_from
from tests.policy.checkpoints import trained
from tests.policy.test_export import load_model

GAMES = "ALE/Boxing-v5,ALE/Breakout-v5"
SMALL = {"fleet": {"batch": 2, "envs": 2, "unroll": 16}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("games") / "run", GAMES, **SMALL)


def updated(env, **settings):
    rig = Rig(env, **SMALL, **settings)
    rig.update(rig.unroll())
    return rig


def test_only_several_atari_games_have_them_by_default():
    envs = [GAMES, "ALE/Boxing-v5", f"{cue('Large')},{cue('Small')}"]
    assert [resolved({"env": env}).model.per_task for env in envs] == [True, False, False]


def test_each_task_is_standardised_as_it_would_be_alone():
    spec = Input(kind="image", shape=(3, 3, 2), dtype="uint8", span=255)
    together = TaskNormalizer(spec, AllReduce(), tasks=3)
    alone = [Normalizer(spec, True, AllReduce()) for _ in range(3)]
    generator = torch.Generator().manual_seed(0)
    for present in (2, 3, 1):  # A batch need not hold every task.
        task = torch.arange(30) % present
        real = torch.arange(30) % 7 > 0
        x = (torch.randint(50, (30, *spec.shape), generator=generator) + 100 * task.view(-1, 1, 1, 1)).byte()
        together.update_tasks(x, real, task)
        for index, normalizer in enumerate(alone):
            normalizer.update(x, real & (task == index))

    for index, normalizer in enumerate(alone):
        images = x + 100 * index
        standardized = together.standardize(images[None], torch.full((30,), index))[0]
        torch.testing.assert_close(together(standardized, torch.float32), normalizer(images, torch.float32))


def test_each_task_loses_its_own_mean_and_one_that_is_absent_keeps_it():
    center = Center(1, AllReduce(), tasks=3)
    center.mean[2] = 9
    features = torch.tensor([[1.0], [3.0], [10.0], [99.0]], requires_grad=True)
    for _ in range(500):
        centred = center(features, torch.tensor([True, True, True, False]), torch.tensor([0, 0, 1, 1]))
    assert centred[:3, 0].tolist() == pytest.approx([-1, 1, 0], abs=1e-3)
    assert center.mean[2] == 9


def test_a_new_game_starts_with_no_statistics_and_the_same_games_keep_theirs():
    source = updated(GAMES)
    same = started_from(source, GAMES).agent
    assert same.inputs[0].scale.equal(source.agent.inputs[0].scale)
    assert same.center.mean.equal(source.agent.center.mean)
    for env in ("ALE/Qbert-v5", "ALE/Breakout-v5,ALE/Boxing-v5"):
        other = started_from(source, env, model={"width": 512, "center_features": True}).agent
        assert not other.inputs[0].count.any()
        assert (other.center.mean == source.agent.center.mean.mean(0)).all()


def test_statistics_that_were_shared_go_to_every_task():
    source = updated(GAMES, model={"per_task": False})
    agent = started_from(source, GAMES).agent
    assert all(scale.equal(source.agent.inputs[0].scale) for scale in agent.inputs[0].scale)


def test_a_policy_is_not_played_without_its_task(cli, run):
    with pytest.raises(ValueError, match="must be told its task"):
        impala.load_policy(run)
    for command, hint in [
        (["export", run, "--onnx", "model.onnx"], "give --env one of"),
        (["eval", run, "--env", "ALE/Qbert-v5"], "--init-from"),
    ]:
        code, _, err = cli(*command)
        assert code == 2
        assert hint in err


def test_the_exported_model_is_that_of_its_task(cli, run):
    assert cli("export", run, "--env", "ALE/Breakout-v5", "--onnx", "model.onnx")[0] == 0
    metadata = {item.key: item.value for item in onnx.load("model.onnx").metadata_props}
    assert metadata["env"] == "ALE/Breakout-v5"
    assert json.loads(metadata["spec"])["tasks"] == 2

    policy = impala.load_policy(run, env="ALE/Breakout-v5")
    with policy.make_env() as env:
        observation, _ = env.reset(seed=0)
    _, run_model = load_model("model.onnx")
    exported = torch.tensor(run_model(observation=observation[None])["logits"][0]).softmax(0)
    np.testing.assert_allclose(exported, policy.probabilities(observation), atol=1e-5)
    other = impala.load_policy(run, env="ALE/Boxing-v5").probabilities(observation)
    assert abs(other - exported.numpy()).max() > 1e-3


def test_a_run_on_another_game_takes_the_network_of_several_with_no_flag(run):
    plan, _ = plan_start({"env": "ALE/Qbert-v5", "init_from": str(run)}, None, "cpu", actors=1)
    assert plan.config.model.width == 512
    assert plan.config.model.center_features
    assert not plan.config.model.per_task
