import re

import pytest
from torch import nn

from impala.system import machine


def enormous_torso(shape):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Linear(8, 8 * 10**12))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fleet.batch 65536", r"batches would take 12\d.\d GB or more, and this machine has 2.0 GB; lower --fleet.b"),
        ("--fleet.batch 256 --optim.minibatch 1M --atari.screen-size 160", "minibatch.*--optim.minibatch"),
        ("--replay.ratio 1 --replay.frames 1B --replay.megabytes 260k", "replay would take 260.0 GB"),
        ("--env CartPole-v1 --model.core lstm --model.core-size 4096", r"model would take \d.\d GB.*--model.core-size"),
        (f"--env CartPole-v1 --model.torso {__name__}:enormous_torso", "^error: one layer .* 256,000.0 GB"),
    ],
)
def test_what_would_not_fit_is_refused_with_its_size_and_its_setting(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr(machine, "memory", lambda: 2 * 10**9)
    code, _, err = cli("train", "--serial", *flags.split())
    assert code == 2
    assert re.search(words, err)
    assert list(tmp_path.iterdir()) == []
