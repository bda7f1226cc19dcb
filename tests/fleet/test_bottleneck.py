import pytest

from impala.config.schema import FleetConfig
from impala.fleet.bottleneck import Waits, diagnose


@pytest.mark.parametrize(
    ("waits", "bottleneck", "setting"),
    [
        (None, "actors", "impala actor"),
        (Waits(learner=0.02, actors=0.7, ungranted=0.7, load=0.3), "learner", "--device"),
        (Waits(learner=0.6, actors=0.02, ungranted=0.0, load=0.3), "actors", "--procs"),
        (Waits(learner=0.6, actors=0.5, ungranted=0.1, load=0.3), "network", "--fleet.target-lag"),
        (Waits(learner=0.6, actors=0.5, ungranted=0.5, load=0.3), "lag window", "--fleet.target-lag"),
        (Waits(learner=0.3, actors=0.4, ungranted=0.4, load=1.0), "actors", "another machine"),
    ],
)
def test_the_bottleneck_comes_with_what_helps(waits, bottleneck, setting):
    name, advice = diagnose(waits, FleetConfig(target_lag=2))
    assert name == bottleneck
    assert setting in advice

    name, advice = diagnose(waits, FleetConfig())
    assert name == bottleneck
    assert "target-lag" not in advice
