"""Atari games on ale-py's C++ vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.envs.atari.plain import PlainEmulators
from impala.envs.base import EnvBatch
from impala.spec import STACK, EnvSpec
from impala.unroll import Step

INFO_KEYS = ("lives", "frame_number", "episode_frame_number")
CONSOLE_FRAMES_PER_SECOND = 60
JOYSTICK = tuple(Action.__members__)[:18]
"""The names of all the actions of one player."""

RAM = (128,)
"""The shape of an observation of the console's memory."""

COLOUR = (1, 210, 160, 3)
"""The shape of an observation of the whole screen, in colour."""

Emulators = AtariVectorEnv | PlainEmulators


def emulators(rom: str, config: AtariConfig, count: int, shape: tuple[int, ...]) -> Emulators:
    """Build `count` games. `shape` is that of an observation: RAM, COLOUR, or (frames, height, width)."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    if shape == RAM or config.mode is not None or config.difficulty is not None:
        return PlainEmulators(rom, config, count, shape)
    return AtariVectorEnv(
        rom,
        count,
        num_threads=1,  # By default it takes a thread for each of the host's cores.
        frameskip=config.frame_skip,
        maxpool=config.frame_skip > 1,
        repeat_action_probability=config.sticky,
        full_action_space=config.full_action_space,
        max_num_frames_per_episode=config.max_game_frames,
        reward_clipping=False,  # Scores are raw.
        episodic_life=False,  # That would restart the whole game at each lost life.
        use_fire_reset=config.fire_on_reset,
        stack_num=shape[0],
        img_height=shape[1],
        img_width=shape[2],
        grayscale=shape != COLOUR,
    )


def action_names(games: Emulators, all_eighteen: bool) -> tuple[str, ...]:
    """Name the agent's actions."""
    if all_eighteen:
        return JOYSTICK
    actions = games.actions if isinstance(games, PlainEmulators) else games.ale.get_action_set()
    return tuple(action.name for action in actions)


def action_indexes(games: Emulators, all_eighteen: bool) -> NDArray[Any]:
    """Return the game's own index for each of the agent's actions. A game with no button ignores a press of it."""
    own = action_names(games, all_eighteen=False)
    indexes = []
    for name in action_names(games, all_eighteen):
        without_button = name.removesuffix("FIRE") or "NOOP"
        indexes.append(own.index(name if name in own else without_button))
    return np.array(indexes)


def enlarge(screen: NDArray[Any]) -> NDArray[Any]:
    """Double a screen's size, for a video."""
    return screen.repeat(2, 0).repeat(2, 1)


class AtariEnvs(EnvBatch):
    """Games that give only their newest frame. The actor stacks the frames, in the way that the learner will."""

    def __init__(
        self,
        rom: str,
        config: AtariConfig,
        spec: EnvSpec,
        seeds: Sequence[int],
        log_info: Sequence[str] = (),
        all_eighteen: bool = False,
        render: bool = False,
    ) -> None:
        count = len(seeds)
        side = config.screen_size
        self._games = emulators(rom, config, count, (1, side, side))
        self._indexes = action_indexes(self._games, all_eighteen)
        # The vector env cannot render, but a twin with the same seeds and actions stays in lockstep, in colour.
        # Plain emulators share one random stream, so their twin must have as many games.
        self._twin_count = count if isinstance(self._games, PlainEmulators) else 1
        self._twin = emulators(rom, config, self._twin_count, COLOUR) if render else None
        self._screen: NDArray[Any] | None = None

        self.spec = spec
        self.env_of_column = np.arange(count)
        self.frames_per_second = CONSOLE_FRAMES_PER_SECOND / config.frame_skip
        self.observation_space = spaces.Box(0, 255, (STACK, side, side), np.uint8)  # As a policy is shown it.
        self.action_space = spaces.Discrete(len(self._indexes))
        self.info: dict[str, NDArray[Any]] = {}

        self._seeds = np.array(seeds)
        self._life_loss_terminal = config.life_loss_terminal
        self._log_info = log_info
        self._logged = np.zeros((count, len(log_info)))
        self._last = np.zeros(count, bool)
        self._real = np.ones(count, bool)

    def reset(self) -> Step:
        screens, self.info = self._games.reset(seed=self._seeds)
        if self._twin is not None:
            self._screen = self._twin.reset(seed=self._seeds[: self._twin_count])[0][0, 0]
        # An emulator that is reset with no seed takes one from the clock, so the next seeds follow from these.
        self._seeds = np.random.default_rng(self._seeds).integers(2**31, size=self.width)
        self._last = np.zeros(self.width, bool)
        return Step(
            observation={"observation": screens[:, 0]},
            reward=np.zeros(self.width),
            first=np.ones(self.width, bool),
            terminal=self._last,
            last=self._last,
            info=self._logged,
            real=self._real,
        )

    def step(self, action: NDArray[Any]) -> Step:
        first = self._last
        lives = self.info["lives"]
        own_action = self._indexes[action]
        screens, reward, terminal, truncated, self.info = self._games.step(own_action)
        if self._twin is not None:
            self._screen = self._twin.step(own_action[: self._twin_count])[0][0, 0]
        self._last = terminal | truncated
        if self._life_loss_terminal:
            terminal = terminal | ((self.info["lives"] < lives) & ~first)
        for column, key in enumerate(self._log_info):
            self._logged[:, column] = self.info[key]
        return Step({"observation": screens[:, 0]}, reward, first, terminal, self._last, self._logged, self._real)

    def render(self) -> Any:
        return None if self._screen is None else enlarge(self._screen)

    def has_seen_mask(self) -> bool:
        return False

    def close(self) -> None:
        self._games.close()
        if self._twin is not None:
            self._twin.close()
