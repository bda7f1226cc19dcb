import pytest

from impala.algorithms.registry import make_agent
from impala.build.resolve import resolve
from impala.config.schema import ModelConfig
from impala.nets.torsos import TORSOS
from tests.builders import Rig, toy


@pytest.mark.parametrize(("name", "parameters"), [("shallow", 676_144), ("nature", 1_684_128), ("deep", 1_089_232)])
def test_torsos_have_the_published_sizes(name, parameters):
    torso = TORSOS[name]((4, 84, 84), ModelConfig(layer_norm=False))
    assert sum(parameter.numel() for parameter in torso.parameters()) == parameters


@pytest.mark.parametrize("torso", TORSOS)
def test_every_torso_trains_on_the_smallest_image(torso):
    model = {"torso": torso, "precision": "auto"}
    rig = Rig(toy("Match"), env_args={"form": "image"}, model=model, fleet={"unroll": 8})
    before = [parameter.clone() for parameter in rig.agent.parameters()]
    rig.update(rig.unroll())
    assert not any(old.equal(new) for old, new in zip(before, rig.agent.parameters(), strict=True))


@pytest.mark.parametrize(
    ("env", "width", "features"), [("CartPole-v1", 0, 64), ("CartPole-v1", 40, 40), ("Pong", 0, 256), ("Pong", 40, 40)]
)
def test_width_sets_the_units_of_a_torsos_linear_layers(env, width, features):
    config, spec, _ = resolve({"env": env, "model": {"width": width}})
    assert make_agent(config, spec).policy.linear.in_features == features
