"""What a published config leaves out."""

import pytest

from impala.config.schema import Config
from impala.policy.public import public_config, withheld_arguments


@pytest.mark.parametrize("value", ["10.1.2.3", "10.1.2.3:80", "sim.corp.example:443", "gpu-box:5555", "[fd00::1]:5555"])
def test_an_address_without_a_slash_is_withheld(value):
    assert withheld_arguments(public_config(Config(env_args={"server": value}))) == ["server"]


@pytest.mark.parametrize("value", ["16:9", "12:30", "cuda:0", "level:12", "1.2.3", "maze.txt", "my_maps:large"])
def test_text_that_only_looks_like_an_address_is_published(value):
    assert public_config(Config(env_args={"mode": value})).env_args == {"mode": value}
