import pytest

from impala.config.schema import Config
from impala.optim.schedules import learning_rate, warm_up_from


@pytest.mark.parametrize(
    ("optim", "rates"),
    [
        ({"schedule": "constant"}, [8, 8, 8, 8, 8]),
        ({"schedule": "linear"}, [8, 16 / 3, 4, 0, 0]),
        ({"schedule": "cosine"}, [8, 6, 4, 0, 0]),
        ({"schedule": "linear", "decay_frames": 100}, [8, 16 / 3 / 3**0.5, 2, 0, 0]),
    ],
)
def test_the_rate_follows_its_schedule(optim, rates):
    config = Config(frames=600, optim={"lr": 8, **optim})
    assert [learning_rate(config, frames) for frames in (0, 200, 300, 600, 900)] == pytest.approx(rates)


def test_a_warm_up_rises_to_the_schedule_in_a_tenth_of_the_frames_so_far():
    config = Config(frames=10_000, optim={"lr": 8, "schedule": "constant"})
    warm_up = warm_up_from(config, frames=1000, lr=2)
    assert [learning_rate(config, frames, warm_up) for frames in (1000, 1050, 1100, 5000)] == [2, 5, 8, 8]
