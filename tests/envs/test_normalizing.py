"""An env that keeps running statistics of its own is refused, because no checkpoint would hold them."""

import gymnasium
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit, vector

from impala.envs.factory import check_env, describe
from impala.errors import UsageError
from tests.envs.builders import Spaces, config_of, spec_of


def cart_pole():
    return gymnasium.make("CartPole-v1")


def normalized():
    return NormalizeObservation(cart_pole())


def delegating():
    env = Spaces()
    env.levels = {"first": normalized()}
    return env


@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        (normalized, "NormalizeObservation"),
        (lambda: TimeLimit(normalized(), 5), "NormalizeObservation"),
        (delegating, "NormalizeObservation"),
        (lambda: SyncVectorEnv([normalized] * 2), "NormalizeObservation"),
        (lambda: AsyncVectorEnv([normalized]), "NormalizeObservation"),
        (lambda: vector.NormalizeObservation(SyncVectorEnv([cart_pole])), "NormalizeObservation"),
        (lambda: NormalizeReward(cart_pole()), "NormalizeReward"),
        (lambda: vector.NormalizeReward(SyncVectorEnv([cart_pole])), "NormalizeReward"),
    ],
)
def test_running_statistics_are_refused_wherever_they_are(env, wrapper):
    with pytest.raises(UsageError, match=f"as {wrapper} does.*remove that wrapper"):
        spec_of(env)


def test_they_are_refused_as_a_flag_too():
    with pytest.raises(UsageError, match="normalises its inputs by itself"):
        spec_of("CartPole-v1", env_wrapper=["gymnasium.wrappers:NormalizeObservation"])


def test_frozen_statistics_are_allowed_and_a_stored_run_goes_on_with_running_ones():
    def frozen():
        env = normalized()
        env.update_running_mean = False
        return env

    spec = describe(config_of(frozen))
    assert check_env(config_of(normalized), spec) == spec
