"""Atari games on ale-py's C++ vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.envs.atari.plain import PlainEmulators
from impala.errors import UsageError
from impala.spec import STACK, Actions, EnvSpec, Input
from impala.unroll import Step

INFO_KEYS = ("lives", "frame_number", "episode_frame_number")
RAM, COLOUR = (128,), (1, 210, 160, 3)  # The shapes of two other observations.


def emulators(rom: str, config: AtariConfig, count: int, shape: tuple[int, ...]) -> AtariVectorEnv | PlainEmulators:
    """`shape` is that of an observation: RAM, COLOUR, or frames by height by width."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    if shape == RAM or config.mode is not None or config.difficulty is not None:
        return PlainEmulators(rom, config, count, shape)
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
        use_fire_reset=config.fire_on_reset,
        stack_num=shape[0],
        img_height=shape[1],
        img_width=shape[2],
        grayscale=shape != COLOUR,
    )


def action_names(games: AtariVectorEnv | PlainEmulators, all_eighteen: bool) -> tuple[str, ...]:
    own = games.actions if isinstance(games, PlainEmulators) else games.ale.get_action_set()
    return tuple(Action.__members__)[:18] if all_eighteen else tuple(action.name for action in own)


def action_indexes(games: AtariVectorEnv | PlainEmulators, all_eighteen: bool) -> NDArray[Any]:
    """The game's own index for each of the agent's actions. In a game that has no button, a press is left out."""
    own, names = action_names(games, False), action_names(games, all_eighteen)
    return np.array([own.index(name if name in own else name.removesuffix("FIRE") or "NOOP") for name in names])


class AtariEnvs:
    def __init__(
        self, rom: str, config: AtariConfig, seeds: list[int], log_info: Sequence[str] = (), all_eighteen: bool = False
    ) -> None:
        if unknown := [key for key in log_info if key not in INFO_KEYS]:
            raise UsageError(f"Atari's info has no {unknown[0]!r}; --log-info takes {', '.join(INFO_KEYS)}")
        side = config.screen_size
        self._games = emulators(rom, config, len(seeds), (1, side, side))  # The actor stacks, the way the learner will.
        self._indexes = action_indexes(self._games, all_eighteen)
        self._seeds = np.array(seeds)
        self._life_loss_terminal = config.life_loss_terminal
        self._log_info = log_info
        self._logged = np.zeros((len(seeds), len(log_info)))
        self._last = np.zeros(len(seeds), bool)
        self.info: dict[str, NDArray[Any]] = {}
        self.spec = EnvSpec(
            inputs={
                "observation": Input(kind="image", shape=(side, side, STACK), dtype="uint8", stacked=True, span=255)
            },
            actions=Actions(kind="Discrete", sizes=(len(self._indexes),)),
            frame_skip=config.frame_skip,
            is_atari=True,
            joystick=action_names(self._games, all_eighteen),
        )

    def reset(self) -> Step:
        screens, self.info = self._games.reset(seed=self._seeds)
        self._last = no = np.zeros_like(self._last)
        return Step({"observation": screens[:, 0]}, np.zeros(len(no)), ~no, no, no, self._logged)

    def step(self, action: NDArray[Any]) -> Step:
        first, lives = self._last, self.info["lives"]
        screens, reward, terminal, truncated, self.info = self._games.step(self._indexes[action])
        self._last = terminal | truncated
        if self._life_loss_terminal:
            terminal = terminal | ((self.info["lives"] < lives) & ~first)
        for column, key in enumerate(self._log_info):
            self._logged[:, column] = self.info[key]
        return Step({"observation": screens[:, 0]}, reward, first, terminal, self._last, self._logged)

    def close(self) -> None:
        self._games.close()
