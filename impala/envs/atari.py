"""Atari games on ale-py's C++ vector env."""

from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.layout import STACK, Input, Layout
from impala.trajectory import Step

_SCREEN = Input(kind="image", shape=(84, 84, STACK), dtype="uint8", stacked=True, span=255)


class AtariEnvs:
    def __init__(self, rom: str, config: AtariConfig, seeds: list[int]) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._games = AtariVectorEnv(
            rom,
            len(seeds),
            num_threads=1,  # It would take a thread for each of the host's cores.
            stack_num=1,  # The actor stacks frames, the way the learner will.
            frameskip=config.frame_skip,
            maxpool=config.frame_skip > 1,
            repeat_action_probability=config.sticky,
            full_action_space=config.full_action_space,
            max_num_frames_per_episode=config.max_game_frames,
            reward_clipping=False,  # Scores are raw.
            episodic_life=False,  # It would restart the whole game at each lost life.
        )
        self._seeds = np.array(seeds)
        self._life_loss_terminal = config.life_loss_terminal
        self._last = np.zeros(len(seeds), bool)
        self.info: dict[str, NDArray[Any]] = {}
        actions = len(self._games.ale.get_action_set())
        self.layout = Layout(inputs={"observation": _SCREEN}, actions=actions, frame_skip=config.frame_skip)

    def reset(self) -> Step:
        screens, self.info = self._games.reset(seed=self._seeds)
        self._last = no = np.zeros_like(self._last)
        return Step({"observation": screens[:, 0]}, np.zeros(len(no)), first=~no, terminal=no, last=no)

    def step(self, action: NDArray[Any]) -> Step:
        """Every action must be in range: the emulator hangs on any other, beyond the reach of signals."""
        first, lives = self._last, self.info["lives"]
        screens, reward, terminal, truncated, self.info = self._games.step(action)
        self._last = terminal | truncated
        if self._life_loss_terminal:
            terminal = terminal | ((self.info["lives"] < lives) & ~first)
        return Step({"observation": screens[:, 0]}, reward, first, terminal, self._last)

    def close(self) -> None:
        self._games.close()
