"""Mario, on a stand-in for the console and, where the extra is installed, on the real one."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import impala
from impala.config.layers import preset_layer
from impala.envs.mario import Mario
from tests.builders import lines


class Console:
    """Its screen is one buffer, as bright as the frames played. Each frame pays 1, and the fifteenth ends the life."""

    def __init__(self):
        self.screen = np.zeros((240, 256, 3), np.uint8)
        self.pressed = []

    def reset(self, seed):
        self.screen[:] = 100
        return self.screen, {}

    def step(self, action):
        self.pressed.append(action)
        self.screen += 1
        return self.screen, 1, len(self.pressed) == 15, False, {"x_pos": len(self.pressed)}


def test_an_action_is_held_for_six_frames_and_the_newest_frame_comes_first(monkeypatch):
    console = Console()
    monkeypatch.setitem(sys.modules, "gym_super_mario_bros", SimpleNamespace(__spec__=ModuleSpec("mario", None)))
    monkeypatch.setitem(sys.modules, "nes_py.wrappers", SimpleNamespace(JoypadSpace=lambda game, _: game))
    monkeypatch.setattr(gymnasium, "make", lambda *_, **__: console)
    mario = Mario()
    assert mario.reset()[0][0, 0].tolist() == [100, 0, 0, 0]
    steps = [mario.step(action) for action in (3, 13, 7)]
    assert console.pressed == [3] * 6 + [13] * 6 + [7] * 3
    assert [step[1:3] for step in steps] == [(6, False), (6, False), (3, True)]
    assert steps[-1][4] == {"x_pos": 15}
    assert mario.observation_space.contains(steps[-1][0])
    assert steps[-1][0][41, 41].tolist() == [115, 112, 106, 100]


def test_the_preset_trains_on_the_real_game_and_running_right_covers_ground(tmp_path):
    pytest.importorskip("gym_super_mario_bros", reason="the mario extra, which needs Python 3.13, is not installed")
    impala.train(impala.Config(**preset_layer("mario") | {"frames": 1}), run=tmp_path, serial=True)
    assert lines(tmp_path / "metrics.jsonl")[-1]["frames"] > 0
    mario = impala.load_policy(tmp_path).make_env()
    start = mario.reset(seed=0)[1]["x_pos"]
    assert [mario.step(10) for _ in range(10)][-1][4]["x_pos"] > start + 30
