"""Atari games on ale-py's plain emulator, for what its vector env lacks: modes, difficulties and the RAM.

`PlainEmulators` has the interface of that env, and the same preprocessing.
"""

from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, roms
from gymnasium import spaces
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.errors import UsageError

_MAX_NOOPS = 30


class PlainEmulators:
    def __init__(self, rom: str, config: AtariConfig, count: int, shape: tuple[int, ...]) -> None:
        """An observation has the `shape` (128,) for the RAM, or (frames, height, width) and perhaps 3 colours."""
        self._rom = rom
        self._config = config
        self._games = [ALEInterface() for _ in range(count)]
        first = self._games[0]
        self._load(first, seed=0)
        self.actions = first.getLegalActionSet() if config.full_action_space else first.getMinimalActionSet()
        self.single_action_space = spaces.Discrete(len(self.actions))
        self.single_observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._shows_ram = len(shape) == 1
        self._shows_grey = len(shape) == 3
        self._shown = np.zeros((count, *shape), np.uint8)
        self._is_over = np.zeros(count, bool)
        self._random = np.random.default_rng(0)
        if self._shows_grey:
            height, width = first.getScreenDims()
            self._row_weights = _area_weights(height, shape[1])
            self._column_weights = _area_weights(width, shape[2])

    def reset(self, seed: Any) -> tuple[NDArray[Any], dict[str, Any]]:
        self._random = np.random.default_rng(seed)
        for index, game in enumerate(self._games):
            self._load(game, int(self._random.integers(2**31)))
            self._start_game(index)
        self._is_over[:] = False
        return self._shown.copy(), self._info()

    def step(self, actions: NDArray[Any]) -> tuple[Any, ...]:
        rewards = np.zeros(len(actions))
        for index, (game, action) in enumerate(zip(self._games, actions, strict=True)):
            if self._is_over[index]:
                self._start_game(index)
                continue
            rewards[index] = sum(game.act(self.actions[action]) for _ in range(self._config.frame_skip - 1))
            before = self._screen(game) if self._config.frame_skip > 1 else None
            rewards[index] += game.act(self.actions[action])
            self._show(index, before)
        terminated = np.array([game.game_over(with_truncation=False) for game in self._games])
        truncated = np.array([game.game_truncated() for game in self._games]) & ~terminated
        self._is_over = terminated | truncated
        return self._shown.copy(), rewards, terminated, truncated, self._info()

    def close(self) -> None:
        self._games.clear()

    def _load(self, game: ALEInterface, seed: int) -> None:
        config = self._config
        game.setInt("random_seed", seed)
        game.setInt("max_num_frames_per_episode", config.max_game_frames)
        game.setFloat("repeat_action_probability", config.sticky)
        game.loadROM(str(roms.get_rom_path(self._rom)))
        if config.mode is not None:
            self._check_offered("mode", config.mode, game.getAvailableModes())
            game.setMode(config.mode)
        if config.difficulty is not None:
            self._check_offered("difficulty", config.difficulty, game.getAvailableDifficulties())
            game.setDifficulty(config.difficulty)

    def _check_offered(self, name: str, value: int, offered: list[int]) -> None:
        if value not in offered:
            raise UsageError(f"{self._rom} has no {name} {value}; choose from {', '.join(map(str, offered))}")

    def _start_game(self, index: int) -> None:
        game = self._games[index]
        game.reset_game()
        for _ in range(self._random.integers(_MAX_NOOPS + 1)):
            game.act(Action.NOOP)
        if self._config.fire_on_reset and Action.FIRE in self.actions:
            game.act(Action.FIRE)
        self._shown[index] = 0
        self._show(index, None)

    def _screen(self, game: ALEInterface) -> Any:
        if self._shows_ram:
            return None
        return game.getScreenGrayscale() if self._shows_grey else game.getScreenRGB()

    def _show(self, index: int, previous_screen: Any) -> None:
        """Update a game's observation. Two screens are max-pooled, because sprites flicker."""
        game = self._games[index]
        if self._shows_ram:
            self._shown[index] = game.getRAM()
            return
        screen = self._screen(game)
        if previous_screen is not None:
            screen = np.maximum(screen, previous_screen)
        stack = self._shown[index]
        stack[:-1] = stack[1:]
        if self._shows_grey:
            stack[-1] = (self._row_weights @ screen @ self._column_weights.T).round()
        else:
            stack[-1] = screen[: stack.shape[1]]  # A few games have taller screens.

    def _info(self) -> dict[str, Any]:
        return {
            "lives": np.array([game.lives() for game in self._games]),
            "frame_number": np.array([game.getFrameNumber() for game in self._games]),
            "episode_frame_number": np.array([game.getEpisodeFrameNumber() for game in self._games]),
        }


def _area_weights(old_size: int, new_size: int) -> NDArray[np.float32]:
    """Return how much of each new pixel each old one covers, along one side, as [new_size, old_size]."""
    edges = np.linspace(0, old_size, new_size + 1)[:, None]
    covered = np.diff(np.clip(edges - np.arange(old_size), 0, 1), axis=0)
    return (covered * new_size / old_size).astype(np.float32)
