"""The defaults for Atari, with stacked frames and all, on a toy that stands in for the emulator."""

import numpy as np

import impala
from impala.envs.atari import single, vector

CELLS = 6
CELL = 6  # Pixels.


class Catch:
    """A ball falls slantwise and bounces off the walls: +1 if the paddle is under it at the end, and else −1.

    One frame does not show which way it goes. It has as much of `Emulator`'s interface as training uses.
    """

    action_names = ("NOOP", "RIGHT", "LEFT")

    def __init__(self, rom, config, seed, all_eighteen=False):
        self.seed(seed)

    def seed(self, seed):
        self.chance = np.random.default_rng(seed)

    def start(self):
        self.row = 0
        self.paddle = CELLS // 2
        self.ball = int(self.chance.integers(CELLS))
        self.drift = int(self.chance.choice([-1, 1]))

    def step(self, action):
        self.paddle = min(CELLS - 1, max(0, self.paddle + action - 1))
        if not 0 <= self.ball + self.drift < CELLS:
            self.drift *= -1
        self.row += 1
        self.ball += self.drift
        if not self.is_over():
            return 0
        return 1 if self.ball == self.paddle else -1

    def is_over(self):
        return self.row == CELLS - 1

    has_terminated = is_over

    def lives(self):
        return 1

    def info(self):
        return {}

    def frame(self):
        cells = np.full((CELLS, CELLS), 80, np.uint8)
        cells[-1, self.paddle] = 150
        cells[self.row, self.ball] = 240
        return cells.repeat(CELL, 0).repeat(CELL, 1)


def test_the_atari_recipe_learns_to_catch_a_ball(tmp_path, monkeypatch):
    """Random play scores −2/3. Skiing is named because its three actions are the toy's."""
    monkeypatch.setattr(vector, "Emulator", Catch)
    monkeypatch.setattr(single, "Emulator", Catch)
    config = impala.Config(env="Skiing", atari={"screen_size": CELLS * CELL}, frames=300_000, stop_at_score=0.9)
    assert impala.train(config, run=tmp_path, serial=True)["status"] == "solved"
