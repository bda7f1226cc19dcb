"""The games look as they do in ale-py's own vector env, on which stored policies may have been trained."""

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

from impala import native
from impala.config.schema import AtariConfig
from impala.envs.atari import emulator
from tests.end_to_end.harness import need


@pytest.mark.parametrize(
    ("rom", "side", "skip", "is_native"),
    [
        ("pong", 84, 4, True),
        ("beam_rider", 84, 4, True),
        ("ms_pacman", 44, 1, True),
        ("air_raid", 84, 3, True),  # Its screen is taller, and has another palette.
        ("space_invaders", 84, 4, False),
        ("journey_escape", 37, 2, False),
    ],
)
def test_frames_are_within_one_grey_level_and_rewards_are_equal(monkeypatch, rom, side, skip, is_native):
    need(native.IS_BUILT or not is_native, "the C extension")
    monkeypatch.setattr(native, "IS_BUILT", is_native)
    monkeypatch.setattr(emulator, "_MAX_NOOPS", 1)  # So that both start on the same frame.
    ours = emulator.Emulator(rom, AtariConfig(screen_size=side, frame_skip=skip), seed=0)
    sizes = {"img_height": side, "img_width": side, "stack_num": 1, "frameskip": skip, "maxpool": skip > 1}
    theirs = AtariVectorEnv(rom, 1, num_threads=1, noop_max=1, reward_clipping=False, **sizes)
    ours.start()
    frame = theirs.reset(seed=0)[0]

    seen = set()
    for action in np.random.default_rng(0).integers(len(ours.action_names), size=200):
        assert np.abs(ours.frame().astype(int) - frame[0, 0]).max() <= 1
        seen.add(frame.tobytes())
        frame, reward, *_ = theirs.step(np.array([action]))
        assert ours.step(action) == reward[0]
    assert len(seen) > 20
