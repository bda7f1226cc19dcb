"""Atari games on ale-py's C++ vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.errors import UsageError
from impala.layout import STACK, Actions, Input, Layout
from impala.trajectory import Step

INFO_KEYS = ("lives", "frame_number", "episode_frame_number")


def emulators(rom: str, config: AtariConfig, count: int, **screen: Any) -> AtariVectorEnv:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    screen = {"img_height": config.screen_size, "img_width": config.screen_size} | screen
    return AtariVectorEnv(
        rom,
        count,
        num_threads=1,  # It would take a thread for each of the host's cores.
        frameskip=config.frame_skip,
        maxpool=config.frame_skip > 1,
        repeat_action_probability=config.sticky,
        full_action_space=config.full_action_space,
        max_num_frames_per_episode=config.max_game_frames,
        reward_clipping=False,  # Scores are raw.
        episodic_life=False,  # It would restart the whole game at each lost life.
        **screen,
    )


class AtariEnvs:
    def __init__(self, rom: str, config: AtariConfig, seeds: list[int], log_info: Sequence[str] = ()) -> None:
        if unknown := [key for key in log_info if key not in INFO_KEYS]:
            raise UsageError(f"Atari's info has no {unknown[0]!r}; --log-info takes {', '.join(INFO_KEYS)}")
        self._games = emulators(rom, config, len(seeds), stack_num=1)  # The actor stacks, the way the learner will.
        self._seeds = np.array(seeds)
        self._life_loss_terminal = config.life_loss_terminal
        self._log_info = log_info
        self._logged = np.zeros((len(seeds), len(log_info)))
        self._last = np.zeros(len(seeds), bool)
        self.info: dict[str, NDArray[Any]] = {}
        side = config.screen_size
        self.layout = Layout(
            inputs={
                "observation": Input(kind="image", shape=(side, side, STACK), dtype="uint8", stacked=True, span=255)
            },
            actions=Actions(kind="Discrete", sizes=(len(self._games.ale.get_action_set()),)),
            frame_skip=config.frame_skip,
        )

    def reset(self) -> Step:
        screens, self.info = self._games.reset(seed=self._seeds)
        self._last = no = np.zeros_like(self._last)
        return Step({"observation": screens[:, 0]}, np.zeros(len(no)), ~no, no, no, self._logged)

    def step(self, action: NDArray[Any]) -> Step:
        """Every action must be in range: the emulator hangs on any other, beyond the reach of signals."""
        first, lives = self._last, self.info["lives"]
        screens, reward, terminal, truncated, self.info = self._games.step(action)
        self._last = terminal | truncated
        if self._life_loss_terminal:
            terminal = terminal | ((self.info["lives"] < lives) & ~first)
        for column, key in enumerate(self._log_info):
            self._logged[:, column] = self.info[key]
        return Step({"observation": screens[:, 0]}, reward, first, terminal, self._last, self._logged)

    def close(self) -> None:
        self._games.close()
