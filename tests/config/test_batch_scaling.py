import pytest

from impala.config.layers import preset_layer
from tests.config.resolving import resolved


@pytest.mark.parametrize(
    ("asked", "stretch"),
    [
        ({"optim": {"minibatch": 1024}}, 4),
        ({"optim": {"minibatch": "1M"}}, 4),  # A minibatch is no larger than a batch.
        ({"optim": {"minibatch": 64}}, 1),
        ({"optim": {"minibatch": 1024}, "replay": {"ratio": 1}}, 2),
        ({"optim": {"passes": 1, "decay_frames": 0}}, 0),
        ({"optim": {"passes": 1}}, 2),
        (preset_layer("gpu"), 32),
    ],
)
def test_the_decay_stretches_with_the_frames_of_a_gradient_step(caplog, asked, stretch):
    default = resolved({})
    config = resolved(asked)
    assert config.optim.decay_frames == stretch * default.optim.decay_frames
    assert resolved(config.model_dump(exclude_none=True)) == config  # A resume does not stretch it again.
    assert "no effect" not in caplog.text
