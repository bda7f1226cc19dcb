"""From what an env renders to a video file."""

import av
import numpy as np
import psutil
import pytest
import torch

from impala.errors import UsageError
from impala.evaluation.play import EvalRequest, evaluate, play
from impala.evaluation.video import FrameConverter
from tests.builders import toy
from tests.policy.checkpoints import untrained

COLOUR = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., :1].repeat(3, axis=2)


def frames_of(path):
    with path.open("rb") as file, av.open(file) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24").astype(int)


def filming(path, max_steps, episodes=1):
    return EvalRequest(episodes=episodes, greedy=True, max_steps=max_steps, seed=0, video=path)


@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        pytest.param(COLOUR, COLOUR, id="bytes"),
        pytest.param(COLOUR / 255, COLOUR, id="0 to 1"),
        pytest.param(COLOUR / 127.5 - 1, COLOUR, id="-1 to 1"),
        pytest.param(COLOUR.astype(np.float32), COLOUR, id="floats to 255"),
        pytest.param(COLOUR.tolist(), COLOUR, id="lists"),
        pytest.param(COLOUR.astype(np.uint16) * 257, COLOUR, id="16 bits"),
        pytest.param(np.dstack([COLOUR, GREY[..., 0]]), COLOUR, id="alpha"),
        pytest.param(COLOUR.transpose(2, 0, 1), COLOUR, id="channels first"),
        pytest.param(torch.from_numpy(COLOUR.transpose(2, 0, 1) / 255)[None], COLOUR, id="a batch of one tensor"),
        pytest.param(GREY[..., 0], GREY, id="grey"),
        pytest.param(GREY[..., :1] / 255, GREY, id="one channel"),
        pytest.param(GREY[None, ..., 0], GREY, id="one channel first"),
        pytest.param(GREY[..., 0] > 99, (GREY > 99) * 255, id="booleans"),
    ],
)
def test_each_form_of_picture_becomes_the_same_colours(picture, expected):
    frame = FrameConverter()(picture)
    assert frame.dtype == np.uint8
    assert frame.tolist() == expected.tolist()


def test_a_dark_picture_among_bright_ones_stays_dark():
    convert = FrameConverter()
    convert(np.full((6, 8), 200.0))
    assert convert(np.ones((6, 8))).max() == 1


@pytest.mark.parametrize("picture", [None, "#..#", [], np.zeros((6, 8, 7)), np.zeros((0, 8, 3)), [["a", "b"]]])
def test_what_is_no_picture_is_refused(picture):
    with pytest.raises(UsageError, match="render_mode"):
        FrameConverter()(picture)


def test_a_video_has_a_frame_for_each_step_in_the_envs_colours(tmp_path):
    evaluate(untrained("tests.policy.envs:Painted"), filming(tmp_path / "v.mp4", max_steps=99, episodes=2))
    frames = list(frames_of(tmp_path / "v.mp4"))
    assert len(frames) == 6
    assert frames[-1][16, 8] == pytest.approx([255, 128, 0], abs=6)
    assert frames[-1][16, 40] == pytest.approx([0, 0, 0], abs=6)


def test_a_breakout_policy_that_never_fires_ends_at_the_cap_and_is_filmed_in_colour(tmp_path, monkeypatch):
    monkeypatch.setattr("impala.evaluation.play.choose_action", lambda *_: torch.zeros(1, 1, dtype=torch.int64))
    path = tmp_path / "a: é.MP4"
    assert evaluate(untrained("ALE/Breakout-v5"), filming(path, max_steps=60)).capped == 1
    frames = list(frames_of(path))
    assert len(frames) == 60
    assert np.ptp(frames[-1], axis=-1).max() > 100


def test_an_endless_game_streams_to_disk_in_flat_memory(tmp_path):
    process = psutil.Process()
    playing = play(untrained(toy("Endless")), filming(tmp_path / "v.mp4", max_steps=2500))
    sizes = [process.memory_info().rss for _ in playing]
    assert sum(1 for _ in frames_of(tmp_path / "v.mp4")) == 2500
    assert sizes[-1] - sizes[len(sizes) // 5] < 20e6  # The frames between those two are 50 MB.
