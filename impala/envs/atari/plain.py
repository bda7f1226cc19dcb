"""Atari games on ale-py's plain emulator, for what its vector env lacks: modes, difficulties and the RAM.

It answers as that env does, with the same preprocessing.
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
        self._rom, self._config = rom, config
        self._games = [ALEInterface() for _ in range(count)]
        self._load(first := self._games[0], 0)
        self.actions = first.getLegalActionSet() if config.full_action_space else first.getMinimalActionSet()
        self.single_action_space = spaces.Discrete(len(self.actions))
        self.single_observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._shown, self._is_over = np.zeros((count, *shape), np.uint8), np.zeros(count, bool)
        self._random = np.random.default_rng(0)
        if len(shape) == 3:
            self._down, self._across = map(_area_weights, first.getScreenDims(), shape[1:])

    def reset(self, seed: Any) -> tuple[NDArray[Any], dict[str, Any]]:
        self._random = np.random.default_rng(seed)
        for index, game in enumerate(self._games):
            self._load(game, int(self._random.integers(2**31)))
            self._begin(index)
        self._is_over[:] = False
        return self._shown.copy(), self._info()

    def step(self, actions: NDArray[Any]) -> tuple[Any, ...]:
        rewards = np.zeros(len(actions))
        for index, (game, action) in enumerate(zip(self._games, actions, strict=True)):
            if self._is_over[index]:
                self._begin(index)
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
        for name, offered, choose in (
            ("mode", game.getAvailableModes(), game.setMode),
            ("difficulty", game.getAvailableDifficulties(), game.setDifficulty),
        ):
            if (value := getattr(config, name)) is not None:
                if value not in offered:
                    raise UsageError(f"{self._rom} has no {name} {value}; choose from {', '.join(map(str, offered))}")
                choose(value)

    def _begin(self, index: int) -> None:
        (game := self._games[index]).reset_game()
        fire = [Action.FIRE] * (self._config.fire_on_reset and Action.FIRE in self.actions)
        for action in [Action.NOOP] * int(self._random.integers(_MAX_NOOPS + 1)) + fire:
            game.act(action)
        self._shown[index] = 0
        self._show(index, None)

    def _screen(self, game: ALEInterface) -> Any:
        axes = self._shown.ndim
        return None if axes == 2 else game.getScreenGrayscale() if axes == 4 else game.getScreenRGB()

    def _show(self, index: int, before: Any) -> None:
        if (screen := self._screen(self._games[index])) is None:
            self._shown[index] = self._games[index].getRAM()
            return
        screen = screen if before is None else np.maximum(screen, before)
        stack = self._shown[index]
        stack[:-1] = stack[1:]
        stack[-1] = (self._down @ screen @ self._across.T).round() if screen.ndim == 2 else screen[: stack.shape[1]]

    def _info(self) -> dict[str, Any]:
        rows = [(game.lives(), game.getFrameNumber(), game.getEpisodeFrameNumber()) for game in self._games]
        return dict(zip(("lives", "frame_number", "episode_frame_number"), np.array(rows).T, strict=True))


def _area_weights(before: int, after: int) -> NDArray[np.float32]:
    """How much of each new pixel each old one covers, along one side."""
    edges = np.linspace(0, before, after + 1)[:, None]
    covered = np.diff(np.clip(edges - np.arange(before), 0, 1), axis=0)
    return (covered * after / before).astype(np.float32)
