"""Super Mario Bros. as the curiosity paper plays it: 14 actions, each held for 6 frames, seen as 42×42×4 in grey."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.spec import STACK
from impala.system.plugins import require

_SIDE = 42
_REPEAT = 6
_BUTTONS = [
    ["NOOP"],
    ["up"],
    ["down"],
    ["A"],
    ["B"],
    ["A", "B"],
    ["left"],
    ["left", "A"],
    ["left", "B"],
    ["left", "A", "B"],
    ["right"],
    ["right", "A"],
    ["right", "B"],
    ["right", "A", "B"],
]


class Mario(gymnasium.Env[Any, Any]):
    """An episode is one life on one stage. `info["x_pos"]` is the distance covered."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / _REPEAT, "frame_skip": _REPEAT}

    def __init__(self, stage: str = "1-1", render_mode: str | None = None) -> None:
        require("mario", "gym_super_mario_bros")
        from nes_py.wrappers import JoypadSpace

        self.render_mode = render_mode
        self._game = JoypadSpace(gymnasium.make(f"SuperMarioBros-{stage}-v0", disable_env_checker=True), _BUTTONS)
        self._frames: deque[NDArray[np.uint8]] = deque(maxlen=STACK)
        self.observation_space = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE, STACK), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(_BUTTONS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        screen, info = self._game.reset(seed=seed)
        self._frames.extend([np.zeros((_SIDE, _SIDE), np.uint8)] * STACK)
        return self._observe(screen), info

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(_REPEAT):
            screen, reward, terminated, truncated, info = self._game.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return self._observe(screen), total, terminated, truncated, info

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        self._game.close()

    def _observe(self, screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
        self._screen = screen.copy()  # The emulator reuses its buffer.
        # The middle 210 × 252 pixels, averaged in blocks of 5 × 6.
        blocks = screen[15:225, 2:254].reshape(_SIDE, 5, _SIDE, 6, 3)
        self._frames.appendleft(blocks.mean((1, 3, 4)).astype(np.uint8))
        return np.stack(self._frames, -1)
