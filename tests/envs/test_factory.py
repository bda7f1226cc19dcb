"""Building an env from its name."""

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv

import impala
from impala.build.resolve import resolve
from impala.errors import UsageError
from tests.builders import toy
from tests.envs.builders import Spaces, envs_of, spec_of


def test_a_wrapper_must_return_an_env():
    with pytest.raises(UsageError, match="'builtins:id' returned int"):
        spec_of("CartPole-v1", env_wrapper=["builtins:id"])
    assert impala.Config(env_wrapper=gymnasium.Wrapper).env_wrapper == ["gymnasium.core:Wrapper"]


def test_a_reset_that_takes_no_seed_is_explained():
    with pytest.raises(UsageError, match="takes no seed; declare it as"):
        spec_of(toy("Seedless"), env_wrapper=["gymnasium:Wrapper"])


def test_a_reset_is_not_blamed_for_the_wording_of_its_error():
    class Delegating(Spaces):
        def reset(self, *, seed=None, options=None):
            raise TypeError("connect() got an unexpected keyword argument 'seed'")

    assert spec_of(Delegating).actions.sizes == (2,)


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")])])
def test_only_the_first_reset_seeds(env):
    def starts():
        envs = envs_of(env)
        return [envs.reset().observation["observation"].tolist() for _ in range(2)]

    first, second = starts()
    assert first != second
    assert starts() == [first, second]


@pytest.mark.parametrize(
    ("asked", "discount"),
    [
        ({"env": "mpe2.simple_spread_v4:parallel_env"}, 0.96),
        ({"env": "Taxi"}, 0.995),
        ({"env": "CartPole-v1"}, 0.997),
        ({"env": "Taxi", "loss": {"discount": 1}}, 1),
    ],
)
def test_the_default_horizon_ends_at_the_time_limit(asked, discount):
    assert resolve(asked).config.loss["discount"] == discount
