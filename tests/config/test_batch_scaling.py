import pytest

from impala.config.layers import preset_layer
from tests.config.resolving import resolved


@pytest.mark.parametrize(
    ("asked", "decay_stretch", "boost_stretch"),
    [
        ({"optim": {"minibatch": 1024}}, 4, 4),
        ({"optim": {"minibatch": "1M"}}, 4, 4),  # A minibatch is no larger than a batch.
        ({"optim": {"minibatch": 64}}, 1, 1),
        ({"optim": {"minibatch": 1024}, "replay": {"ratio": 1}}, 2, 2),
        ({"optim": {"passes": 1, "decay_frames": 0}}, 0, 2),
        ({"optim": {"passes": 1}, "loss": {"entropy_boost": 1}}, 2, 1),
        (preset_layer("gpu"), 32, 32),
    ],
)
def test_schedules_stretch_with_the_frames_of_a_gradient_step(caplog, asked, decay_stretch, boost_stretch):
    default = resolved({})
    config = resolved(asked)
    assert config.optim.decay_frames == decay_stretch * default.optim.decay_frames
    assert config.loss["boost_frames"] == boost_stretch * default.loss["boost_frames"]
    assert resolved(config.model_dump(exclude_none=True)) == config  # A resume does not stretch them again.
    assert "no effect" not in caplog.text
