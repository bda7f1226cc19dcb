import pytest

import impala
from impala.config.defaults import merge
from impala.config.layers import preset_layer, read_layer
from tests.config.resolving import resolved

STALE = {"fleet": {"target_lag": 12}}


@pytest.mark.parametrize(
    ("asked", "actors", "is_centred"),
    [
        ({}, 1, False),
        ({}, 16, False),
        ({}, 17, True),
        ({}, None, True),
        ({"fleet": {"envs": 8}}, 8, True),
        ({"fleet": {"envs": 8, "batch": 32}}, 8, False),
        (STALE, 1, True),
        ({"fleet": {"target_lag": 2}}, None, False),
        (STALE | {"model": {"center_features": False}}, 8, False),
        (merge(preset_layer("paper"), STALE), 8, False),
        (STALE | {"algo": "ppo"}, 8, False),
        (STALE | {"env": "CartPole-v1"}, 8, False),
        (STALE | {"env": "ALE/Pong-v5", "env_args": {"obs_type": "ram"}}, 8, False),
        (STALE | {"env": "ALE/Pong-ram-v5"}, 8, False),
    ],
)
def test_the_atari_recipe_centres_its_features_where_unrolls_may_be_stale(asked, actors, is_centred):
    assert resolved(asked, actors=actors).model.center_features == is_centred


@pytest.mark.parametrize(("before", "after"), [(1, None), (None, 1)])
def test_a_run_keeps_its_network_when_it_resumes_with_another_fleet(before, after):
    first = resolved({}, actors=before)
    stored = first.model_dump(exclude_none=True)
    assert resolved(stored, actors=after, stored=stored).model == first.model


def test_a_serial_run_has_the_same_network_whatever_its_fleet_settings(tmp_path):
    """Population-based training copies weights between serial runs whose fleet settings differ."""
    fleet = {"target_lag": 12, "envs": 3, "batch": 1, "unroll": 64}
    impala.train(impala.Config(frames=256, fleet=fleet), run=tmp_path, serial=True, device="cpu")
    assert not read_layer(tmp_path / "config.toml")["model"]["center_features"]
