"""One Atari game on ale-py's plain emulator.

ale-py's vector env is not used, because it is slower, has a thread that spins, and lacks modes, difficulties, the RAM
and rendering. A game starts and steps here as it does there.
"""

from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.envs.atari.frames import make_frames
from impala.errors import UsageError

INFO_KEYS = ("lives", "frame_number", "episode_frame_number")
CONSOLE_FRAMES_PER_SECOND = 60
JOYSTICK = tuple(Action.__members__)[:18]
"""The names of all the actions of one player."""

RAM = (128,)
"""The shape of an observation of the console's memory."""

_MAX_NOOPS = 30


class Emulator:
    """With `all_eighteen`, the agent has every action of the joystick, even in a game that offers fewer."""

    def __init__(self, rom: str, config: AtariConfig, seed: int, all_eighteen: bool = False) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._rom = rom
        self._config = config
        self._ale = ALEInterface()
        self.seed(seed)
        self._frames = make_frames(self._ale, config.screen_size)

        offered = self._ale.getLegalActionSet() if config.full_action_space else self._ale.getMinimalActionSet()
        self._fires_on_start = config.fire_on_reset and Action.FIRE in offered
        by_name = {action.name: action for action in offered}
        self.action_names = JOYSTICK if all_eighteen else tuple(by_name)
        # A game with no button ignores a press of it.
        self._actions = [by_name[name if name in by_name else _without_button(name)] for name in self.action_names]

    def seed(self, seed: int) -> None:
        """This loads the ROM again, which takes a tenth of a second."""
        config = self._config
        ale = self._ale
        self._random = np.random.default_rng(seed)
        ale.setInt("random_seed", seed)
        ale.setInt("max_num_frames_per_episode", config.max_game_frames)
        ale.setFloat("repeat_action_probability", config.sticky)
        ale.loadROM(str(roms.get_rom_path(self._rom)))
        if config.mode is not None:
            self._check_offered("mode", config.mode, ale.getAvailableModes())
            ale.setMode(config.mode)
        if config.difficulty is not None:
            self._check_offered("difficulty", config.difficulty, ale.getAvailableDifficulties())
            ale.setDifficulty(config.difficulty)

    def start(self) -> None:
        """Start a game, and let a random number of frames pass so that no two games are alike."""
        ale = self._ale
        ale.reset_game()
        idle_frames = int(self._random.integers(_MAX_NOOPS))
        if self._fires_on_start:
            ale.act(Action.FIRE)
            idle_frames -= 1
        for _ in range(idle_frames):
            ale.act(Action.NOOP)
            if ale.game_over():
                ale.reset_game()
        self._frames.capture(0)
        self._frames.capture(1)

    def step(self, index: int) -> int:
        """Hold an action for `frame_skip` frames, and return the raw reward. Nothing moves once the game is over."""
        act = self._ale.act
        action = self._actions[index]
        reward = 0
        for _ in range(self._config.frame_skip - 1):
            reward += act(action)
        self._frames.capture(0)
        reward += act(action)
        self._frames.capture(1)
        if self._config.frame_skip == 1:  # With no frame skipped, there is no flicker to make up for.
            self._frames.capture(0)
        return reward

    def is_over(self) -> bool:
        """Say whether the game has ended, by its rules or by the time limit."""
        return self._ale.game_over()

    def has_terminated(self) -> bool:
        """Say whether the game has ended by its rules."""
        return self._ale.game_over(with_truncation=False)

    def lives(self) -> int:
        return self._ale.lives()

    def frame(self) -> NDArray[np.uint8]:
        """Return the preprocessed screen, which holds until the next call."""
        return self._frames.frame()

    def ram(self) -> NDArray[np.uint8]:
        return self._ale.getRAM()

    def info(self) -> dict[str, Any]:
        values = (self._ale.lives(), self._ale.getFrameNumber(), self._ale.getEpisodeFrameNumber())
        return dict(zip(INFO_KEYS, values, strict=True))

    def render(self) -> NDArray[np.uint8]:
        """Return the screen in colour, at twice its size."""
        return self._ale.getScreenRGB().repeat(2, 0).repeat(2, 1)

    def _check_offered(self, name: str, value: int, offered: list[int]) -> None:
        if value not in offered:
            raise UsageError(f"{self._rom} has no {name} {value}; choose from {', '.join(map(str, offered))}")


def _without_button(name: str) -> str:
    return name.removesuffix("FIRE") or "NOOP"
