"""One Atari game as a Gymnasium env, with the preprocessing that it is trained with."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.envs.atari.emulator import CONSOLE_FRAMES_PER_SECOND, RAM, Emulator
from impala.spec import STACK


class AtariEnv(gymnasium.Env[Any, Any]):
    """Observations are four grey frames, oldest first, or else the RAM. An episode is a whole game."""

    def __init__(
        self,
        rom: str,
        config: AtariConfig,
        render_mode: str | None = None,
        ram: bool = False,
        all_eighteen: bool = False,
    ) -> None:
        self.render_mode = render_mode
        self.frame_skip = config.frame_skip
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": CONSOLE_FRAMES_PER_SECOND / config.frame_skip}
        self._game = Emulator(rom, config, seed=0, all_eighteen=all_eighteen)
        self._is_seeded = False
        self._shows_ram = ram
        self._stack = np.zeros((STACK, config.screen_size, config.screen_size), np.uint8)

        self.action_names = self._game.action_names
        self.observation_space = gymnasium.spaces.Box(0, 255, RAM if ram else self._stack.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self.action_names))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or not self._is_seeded:
            self._game.seed(int(self.np_random.integers(2**31)))
            self._is_seeded = True
        self._game.start()
        self._stack = np.zeros_like(self._stack)
        return self._observe(), self._game.info()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(int(action)):
            raise ValueError(f"the action {action} is not in {self.action_space}")
        reward = self._game.step(int(action))
        terminated = self._game.has_terminated()
        truncated = self._game.is_over() and not terminated
        return self._observe(), float(reward), terminated, truncated, self._game.info()

    def render(self) -> Any:
        return self._game.render() if self.render_mode else None

    def _observe(self) -> NDArray[np.uint8]:
        if self._shows_ram:
            return self._game.ram()
        self._stack = np.concatenate([self._stack[1:], self._game.frame()[None]])
        return self._stack.copy()  # A wrapper may change what it is given.
