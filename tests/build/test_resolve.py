import pytest
from gymnasium.spaces import Box

from impala.config.defaults import flatten
from tests.builders import toy
from tests.config.resolving import resolved
from tests.envs.builders import Spaces, named


def test_all_mistakes_come_at_once_and_nothing_is_created(cli, tmp_path):
    (tmp_path / "c.toml").write_text("frams = 5\n[loss]\ndiscount = 2\n[fleet]\nbatch = true")
    flags = ["--env", "CartPol-v1", "--optim.lr", "x", "--model.torso", "depp"]
    code, out, err = cli("train", "--config", "c.toml", *flags)
    assert code == 2
    assert out == ""
    assert len(err.splitlines()) == 6
    for hint in ("did you mean frames", "loss.discount = 2", "fleet.batch", "CartPole-v1", "optim.lr = 'x'", "deep"):
        assert hint in err
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


@pytest.mark.parametrize("env", ["Pong", "Pendulum-v1", "impala/Waypoints-v0"])
def test_one_setting_changes_one_thing(env):
    """The exception is a core in the family vector, which brings the recipe for memory."""
    before = flatten(resolved({"env": env}).model_dump())
    after = flatten(resolved({"env": env, "model": {"core": "lstm"}, "fleet": {"batch": 32}}).model_dump())
    changed = {key for key in before if before[key] != after[key]}
    assert changed == {"model.core", "fleet.batch"}


@pytest.mark.parametrize("env", [toy("toys/Registered-v0"), "cartpole", "FrozenLake-v1", "Blackjack-v1"])
def test_envs_without_images_get_an_mlp(env):
    assert resolved({"env": env}).model.torso == "mlp"


@pytest.mark.parametrize(("joints", "lr"), [(1, 2e-3), (3, 2e-3), (6, 1e-3), (12, 5e-4), (100, 5e-4)])
def test_a_body_with_more_joints_has_a_lower_rate_unless_one_is_asked_for(joints, lr):
    env = named(lambda: Spaces(actions=Box(-1, 1, (joints,))))
    assert resolved({"env": env}).optim.lr == pytest.approx(lr)
    assert resolved({"env": env, "optim": {"lr": 0.01}}).optim.lr == 0.01


def test_an_actor_keeps_two_cheap_envs_to_share_its_forward_pass():
    assert resolved({"env": "CartPole-v1"}, actors=1000).fleet.envs == 2


@pytest.mark.parametrize(
    ("asked", "actors", "envs"),
    [
        ({}, 1, 8),
        ({}, 2, 8),
        ({}, 4, 4),
        ({}, 8, 2),
        ({}, 16, 1),
        ({}, 1000, 1),
        ({"fleet": {"envs": 8}}, 1000, 8),
        ({"fleet": {"target_lag": 6}}, 8, 6),
        ({"model": {"core": "lstm"}}, 2, 8),
        ({"model": {"core": "lstm"}}, 1000, 1),
    ],
)
def test_more_actors_get_fewer_envs_and_the_same_unrolls(asked, actors, envs):
    fleet = resolved(asked, actors=actors).fleet
    assert fleet.envs == envs
    assert fleet.unroll == 128
    assert fleet.batch == 8
