"""A mask is used wherever an env keeps it, or else the run is refused."""

import gymnasium
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from pettingzoo.utils import BaseParallelWrapper

from impala.envs.base import UnsupportedEnv
from impala.envs.factory import check_env, describe, make_envs, spec_for
from impala.errors import UsageError
from impala.spec import MASK
from tests.builders import Rig, cue
from tests.cue_envs import Cue, Masked, Party
from tests.envs.builders import config_of, envs_of, spec_of, take_steps


def test_the_learner_masks_as_the_actor_did():
    rig = Rig("Taxi")
    rig.shake()
    unroll = rig.unroll()
    assert unroll.observation[MASK].gather(-1, unroll.action[..., None]).all()
    assert not unroll.observation[MASK].all()
    assert torch.allclose(rig.agent(unroll).logits, unroll.logits, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("Masked", {"by": "observation"}),
        ("Masked", {"by": "method"}),
        ("vector", {"mode": "SameStep", "by": "info"}),
        ("vector", {"mode": "Disabled", "by": "info"}),
        ("vector", {"mode": "NextStep", "by": "method"}),
        ("oddly_masked", {"form": "party"}),
        ("oddly_masked", {"form": "wrapper"}),
        ("oddly_masked", {"form": "lists"}),
        ("oddly_masked", {"form": "info list"}),
    ],
)
def test_a_mask_is_found_wherever_an_env_keeps_it(env, arguments):
    """These envs raise at an illegal move."""
    rig = Rig(cue(env), env_args=arguments, fleet={"unroll": 16})
    assert not rig.unroll().observation[MASK].all()


class MaskingWrapper(BaseParallelWrapper):
    def action_masks(self, agent):
        return self.unwrapped.games[agent].legal


@pytest.mark.parametrize("outermost", [True, False])
def test_a_pettingzoo_wrapper_may_give_the_masks(outermost):
    party = Party()
    party.games = {agent: Masked("nothing") for agent in party.games}
    env = MaskingWrapper(party) if outermost else BaseParallelWrapper(MaskingWrapper(party))
    masks = envs_of(lambda: env).reset().observation[MASK]
    assert masks[0].tolist() == party.games["stays"].legal.tolist()
    assert masks[1].tolist() == party.games["leaves"].legal.tolist()


class Flaky(gymnasium.Wrapper):
    def __init__(self, env, failures):
        super().__init__(env)
        self.failures = failures

    def reset(self, *, seed=None, options=None):
        self.failures -= 1
        if self.failures >= 0:
            raise ConnectionError("the simulator is still starting")
        return super().reset(seed=seed)


def test_a_reset_that_fails_never_costs_a_run_its_mask():
    assert spec_of(lambda: Flaky(Masked(), failures=1)).masked
    assert not spec_of(lambda: Flaky(Cue(), failures=1)).masked
    assert spec_of(lambda: Flaky(Masked(), failures=100)).masked


class LateInfo(Cue):
    def show(self):
        observation, info = super().show()
        return observation, {"action_mask": [1, 1, 0]} if self.t >= 2 else info


class LateAttribute(Cue):
    def step(self, action):
        self.action_masks = [1, 1, 0]
        return super().step(action)


@pytest.mark.parametrize("env", [LateInfo, LateAttribute, lambda: SyncVectorEnv([LateInfo] * 2)])
def test_a_mask_that_the_first_reset_did_not_give_ends_the_run(env):
    envs = envs_of(env)
    envs.reset()
    with pytest.raises(UnsupportedEnv, match=r"give a mask in every reset\(\)"):
        take_steps(envs, 5)


def test_a_method_that_has_no_mask_at_first_is_still_asked():
    class LateMethod(Cue):
        def action_masks(self):
            return [1, 1, 0] if self.t else None

    envs = envs_of(LateMethod)
    assert envs.reset().observation[MASK].all()
    assert take_steps(envs, 1).observation[MASK].tolist() == [[True, True, False]]


def test_a_run_from_before_masks_goes_on_without_them(caplog):
    config = config_of("Taxi")
    stored = describe(config).model_copy(update={"masked": False, "strict": False})
    envs = make_envs(config, check_env(config, stored), 1, seed=0)
    assert MASK not in envs.reset().observation
    assert "gives a mask, which is ignored" in caplog.text


def test_a_mask_that_comes_or_goes_is_refused_on_resume_and_heeded_in_evaluation():
    masked = config_of(lambda: Masked("info"))
    unmasked = config_of(lambda: Masked("nothing"))
    with pytest.raises(UsageError, match="action mask: one versus none"):
        check_env(unmasked, describe(masked))
    with pytest.raises(UsageError, match="action mask: none versus one"):
        check_env(masked, describe(unmasked))
    assert spec_for(masked, describe(unmasked)).masked
