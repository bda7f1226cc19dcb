"""The defaults for Atari, with stacked frames and all, on a toy that stands in for the emulator."""

from types import SimpleNamespace

import numpy as np
from ale_py import Action

import impala
from impala.envs.atari import vector as atari

CELLS = 6
CELL = 6  # In pixels.


class Catch:
    """A ball falls slantwise and bounces off the walls. It pays 1 if the paddle is under it at the end, and −1 if not.

    One frame does not show which way it goes. This has as much of ale-py's vector env as the package uses.
    """

    ale = SimpleNamespace(get_action_set=lambda: [Action.NOOP, Action.LEFT, Action.RIGHT])

    def __init__(self, rom, config, count, shape):
        self.row, self.ball, self.drift, self.paddle = np.zeros((4, count), int)
        self.info = {"lives": np.ones(count)}

    def reset(self, seed):
        self.random = np.random.default_rng(seed)
        self.serve(self.row >= 0)
        return self.screens(), self.info

    def step(self, action):
        restarts = self.row == CELLS - 1
        self.paddle = np.clip(self.paddle + action - 1, 0, CELLS - 1)
        ahead = self.ball + self.drift
        self.drift[(ahead < 0) | (ahead >= CELLS)] *= -1
        self.row += 1
        self.ball += self.drift
        self.serve(restarts)
        landed = self.row == CELLS - 1
        reward = landed * np.where(self.ball == self.paddle, 1.0, -1.0)
        return self.screens(), reward, landed, np.zeros_like(landed), self.info

    def serve(self, which):
        self.row[which] = 0
        self.paddle[which] = CELLS // 2
        self.ball[which] = self.random.integers(CELLS, size=which.sum())
        self.drift[which] = self.random.choice([-1, 1], which.sum())

    def screens(self):
        games = np.arange(len(self.row))
        cells = np.full((len(games), 1, CELLS, CELLS), 80, np.uint8)
        cells[games, 0, -1, self.paddle] = 150
        cells[games, 0, self.row, self.ball] = 240
        return cells.repeat(CELL, 2).repeat(CELL, 3)

    def close(self):
        pass


def test_the_atari_recipe_learns_to_catch_a_ball(tmp_path, monkeypatch):
    """Random play scores −2/3. Skiing is named because its three actions are the toy's."""
    monkeypatch.setattr(atari, "emulators", Catch)
    config = impala.Config(env="Skiing", atari={"screen_size": CELLS * CELL}, frames=300_000, stop_at_score=0.9)
    assert impala.train(config, run=tmp_path, serial=True)["status"] == "solved"
