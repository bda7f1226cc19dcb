"""What becomes of each form of env, with no learning."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import impala
from impala.build.resolve import resolve
from impala.checkpoints.format import agent_tensors, find_checkpoint
from impala.envs.actions import ActionMap
from impala.envs.factory import make_env, make_envs, probe
from impala.errors import UsageError
from impala.spec import MASK, Reading
from impala.wire.welcome import beyond_protocol_1
from tests.builders import Rig, cue

TINY = "--serial", "--frames", 1, "--fleet.unroll", 8, "--fleet.envs", 2, "--fleet.batch", 2


@pytest.mark.parametrize(
    ("lie", "what", "why"),
    [
        ("shape", "eye", "shape (3,)"),
        ("turned", "eye", "shape (40, 36)"),
        ("dim", "eye", "from 0.5 to 0.5"),
        ("bright", "eye", "to 300"),
        ("none", "cue", "it is None"),
        ("missing", "cue", "missing"),
        ("range", "cue", "holds -1"),
        ("fraction", "cue", "1.5"),
        ("rewards", "reward", "array([1., 1.])"),
        ("no reward", "reward", "it is None"),
    ],
)
def test_what_does_not_fit_its_space_is_refused_in_two_lines(lie, what, why):
    envs = make_envs(impala.Config(env=cue("Lying"), env_args={"lie": lie}), 1, seed=0)
    envs.reset()
    with pytest.raises(UsageError) as refusal:
        [envs.step(np.zeros(1, int)) for _ in range(4)]
    first, second = str(refusal.value).splitlines()
    assert f"the {what} of {cue('Lying')} does not fit its space" in first and why in second


def test_what_can_mean_only_one_thing_is_converted():
    envs = make_envs(impala.Config(env=cue("Lying"), env_args={"lie": "harmless"}), 1, seed=0)
    envs.reset()
    *_, step = [envs.step(np.zeros(1, int)) for _ in range(4)]
    assert (step.observation["cue"].item(), step.observation["eye"].mean(), step.reward.item()) == (1, 7, 1)


@pytest.mark.parametrize(
    ("low", "high", "offset", "scale"),
    [(10, np.inf, 11, 1), (-np.inf, -10, -11, 1), (10, 3e38, 11, 1), (-5, np.inf, 0, 1), (2e9, 4e9, 3e9, 1e9)],
)
def test_an_action_of_zero_is_inside_any_box(low, high, offset, scale):
    actions = ActionMap(box := spaces.Box(low, high, (1,)))
    assert (actions.offset.item(), actions.scale.item()) == (offset, scale)
    assert ActionMap(box, edition=1).offset.item() == 0  # As stored runs have it.


def test_masks_are_read_in_each_form():
    actions, legal = ActionMap(spaces.MultiDiscrete([2, 3])), [[True, False, False, True, True]]
    for mask in ([1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), torch.tensor(legal)):
        assert actions.read_mask(mask).tolist() == legal
    assert actions.read_mask([0, 0, 0, 1, 0]).tolist() == [[True, True, False, True, False]]
    for mask, why in (([1, 0], "should have 5 numbers"), ([0, -np.inf, 0, 0, 0], "1 for what is legal")):
        with pytest.raises(ValueError, match=why):
            actions.read_mask(mask)


def test_the_learner_masks_as_the_actor_did_and_a_run_that_had_no_mask_goes_on_without():
    rig = Rig("Taxi")
    rig.shake()
    unroll = rig.unroll()
    assert unroll.observation[MASK].gather(-1, unroll.action[..., None]).all() and not unroll.observation[MASK].all()
    assert torch.allclose(rig.agent(unroll).logits, unroll.logits, atol=1e-5)
    assert "upgrade" in beyond_protocol_1(rig.config, rig.spec)
    older = probe(rig.config, Reading(edition=1))
    assert not older.masked and beyond_protocol_1(rig.config, older) is None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_gives_the_transitions_that_plain_ones_would(mode):
    rig = Rig(cue("vector"), env_args={"mode": mode}, fleet={"envs": 6, "unroll": 24})
    unroll = rig.unroll()
    transitions, shown = unroll.transitions(0.5), unroll.observation["observation"][:-1, :, 0]
    assert (transitions.reward == (shown == transitions.action))[
        transitions.valid
    ].all() and transitions.reward.sum() > 10
    assert not transitions.reward[~transitions.valid].any()
    # Sub-env 1 has episodes of two steps and a time limit, and sub-env 2 of three and an end.
    ended = unroll.length[1:] > 0
    assert transitions.discount[:, 1][ended[:, 1]].unique().tolist() == [0.5]
    assert transitions.discount[:, 2][ended[:, 2]].unique().tolist() == [0]


@pytest.mark.parametrize(("mode", "by"), [("SameStep", "info"), ("Disabled", "info"), ("NextStep", "method")])
def test_a_vector_env_has_masks(mode, by):
    assert not Rig(cue("vector"), env_args={"mode": mode, "by": by}).unroll().observation[MASK].all()


def test_an_actor_holds_whole_groups():
    assert [resolve({"env": cue(name)}).config.fleet.envs for name in ("three", "Party")] == [15, 15]
    assert Rig(cue("three"), fleet={"envs": 6}).unroll().valid.any(0).all()


def test_an_mpe_task_plays_and_those_that_cannot_share_a_policy_are_refused():
    rig = Rig("mpe2.simple_spread_v4:parallel_env", fleet={"unroll": 26})
    assert [[length for _, length in env] for env in rig.episodes(rig.unroll())] == [[25]] * 3
    with pytest.raises(UsageError, match=r"adversary_0 has .* vector 8.* agent_0 has .* vector 10"):
        resolve({"env": "mpe2.simple_adversary_v3:parallel_env"})
    with pytest.raises(UsageError, match="name its parallel_env"):
        resolve({"env": "mpe2.simple_spread_v4:env"})


def test_a_wrapped_atari_game_keeps_the_recipe_and_can_start_from_the_plain_one(cli):
    plain, _, _ = resolve({"env": "Breakout"})
    for asked in ({"env": cue("wrapped_breakout")}, {"env": "Breakout", "env_wrapper": "gymnasium:Wrapper"}):
        config, spec, _ = resolve(asked)
        assert config.model_copy(update={"env": plain.env, "env_wrapper": []}) == plain and spec.frame_skip == 4

    assert cli("train", *TINY, "--env", "Breakout", "--run", "plain")[0] == 0
    assert (
        cli("train", *TINY, "--env", cue("wrapped_breakout"), "--init-from", "plain", "--optim.lr", 0, "--run", "b")[0]
        == 0
    )
    envs = make_envs(config, 1, seed=0)
    assert envs.reset().observation["observation"].any((0, 1, 2)).tolist() == [True, False, False, False]
    life = next(step for step in (envs.step(np.ones(1, int)) for _ in range(100)) if step.terminal)
    assert not life.last


def test_a_refusal_shows_what_differs():
    plain, wrapped = (resolve({"env": env}).spec for env in ("Breakout", cue("wrapped_breakout")))
    assert "stacked True" in plain.beside(wrapped) and "stacked False" in wrapped.beside(plain)


def test_init_from_other_actions_takes_the_torso_and_says_so(cli, tmp_path, caplog):
    assert cli("train", *TINY, "--env", cue("Cue"), "--run", "a")[0] == 0
    code, *_ = cli(
        "train", *TINY, "--env", cue("Masked"), "--init-from", "a", "--optim.lr", 0, "--seed", 1, "--run", "b"
    )
    before, after = (agent_tensors(find_checkpoint(tmp_path / run)) for run in "ab")
    assert code == 0 and "torso is taken and the heads are new" in caplog.text
    assert (
        torch.equal(before["torsos.0.1.weight"], after["torsos.0.1.weight"]) and len(after["policy.linear.bias"]) == 4
    )


def test_modes_difficulties_and_the_ram_are_played_with_the_usual_preprocessing():
    def screen(**atari):
        env = make_env(impala.Config(env="Freeway", atari=atari))
        env.reset(seed=0)
        return np.mean([env.step(0)[0][-1] for _ in range(60)], 0)

    usual, plain, other = screen(), screen(mode=0, difficulty=0), screen(mode=7)
    assert abs(usual - plain).mean() < 1 and abs(usual - other).mean() > 1.5 * abs(usual - plain).mean()
    with pytest.raises(UsageError, match="freeway has no mode 9; choose from 0, 1, 2"):
        screen(mode=9)
    for asked in ({"env": "ALE/Pong-ram-v5"}, {"env": "Pong", "env_args": {"obs_type": "ram", "difficulty": 1}}):
        rig = Rig(**asked, fleet={"envs": 1, "unroll": 8})
        assert rig.unroll().observation["observation"].diff(dim=0).any() and rig.spec.frame_skip == 4
        assert str(rig.spec) == "observation: float32 vector 128, 6 actions"


@pytest.mark.parametrize("mode", [None, 0])
@pytest.mark.parametrize("fire", [True, False])
def test_the_ball_is_served_only_with_fire_on_reset(fire, mode):
    env = make_env(impala.Config(env="Breakout", atari={"fire_on_reset": fire, "mode": mode}))
    env.reset(seed=0)
    assert [env.step(0)[-1]["lives"] for _ in range(60)][-1] == 5 - fire


def test_a_wrapper_must_return_an_env():
    with pytest.raises(UsageError, match="'builtins:id' returned int"):
        resolve({"env": "CartPole-v1", "env_wrapper": ["builtins:id"]})
    assert impala.Config(env_wrapper=gymnasium.Wrapper).env_wrapper == ["gymnasium.core:Wrapper"]


@pytest.mark.parametrize("form", ["party", "wrapper", "lists", "info list"])
def test_a_mask_is_found_wherever_a_group_keeps_it(form):
    assert not Rig(cue("oddly_masked"), env_args={"form": form}).unroll().observation[MASK].all()


@pytest.mark.parametrize("shape", ["[2,1]", "[1,2]"])
def test_eval_converts_what_training_does(cli, shape):
    assert cli("train", *TINY, "--env", cue("Loose"), "--env-arg", f"shape={shape}", "--run", "a")[0] == 0
    assert cli("eval", "a")[0] == 0


def test_eval_elsewhere_needs_the_same_bounds_and_heeds_a_mask(cli, monkeypatch):
    assert cli("train", *TINY, "--env", cue("Open"), "--run", "a")[0] == 0
    code, _, err = cli("eval", "a", "--env-arg", "low=20")
    assert code == 2 and "Box(10.0, inf" in err and "Box(20.0, inf" in err
    monkeypatch.setattr("tests.cue_envs.Cue.action_space", spaces.Discrete(4))
    assert cli("train", *TINY, "--env", cue("Cue"), "--run", "b")[0] == cli("eval", "b", "--env", cue("Masked"))[0] == 0


def test_the_default_horizon_ends_at_the_time_limit():
    asked = [{"env": "mpe2.simple_spread_v4:parallel_env"}, {"env": "Taxi"}, {"env": "CartPole-v1"}]
    asked.append({"env": "Taxi", "loss": {"discount": 1}})
    assert [resolve(layer).config.loss["discount"] for layer in asked] == [0.96, 0.995, 0.997, 1]
