"""One Atari game as a Gymnasium env, with the preprocessing that it is trained with."""

from typing import Any

import gymnasium
import numpy as np

from impala.config.schema import AtariConfig
from impala.envs.atari import emulators
from impala.layout import STACK


class AtariEnv(gymnasium.Env[Any, Any]):
    """Observations are four grey frames, oldest first. An episode is a whole game."""

    def __init__(self, rom: str, config: AtariConfig, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / config.frame_skip}
        self._games = [emulators(rom, config, 1, stack_num=STACK)]
        if render_mode:
            # The vector env cannot render, but a twin with the same seed and actions stays in lockstep, in colour.
            self._games.append(emulators(rom, config, 1, stack_num=1, grayscale=False, img_height=210, img_width=160))
        self.observation_space = self._games[0].single_observation_space
        self.action_space = self._games[0].single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = int(self.np_random.integers(2**31))
        results = [game.reset(seed=drawn) for game in self._games]
        self._screen = results[-1][0][0, -1]
        return results[0][0][0], _only(results[0][1])

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(int(action)):  # The emulator would hang.
            raise ValueError(f"the action {action} is not in {self.action_space}")
        results = [game.step(np.array([int(action)])) for game in self._games]
        self._screen = results[-1][0][0, -1]
        stack, reward, terminated, truncated, info = results[0]
        return stack[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _only(info)

    def render(self) -> Any:
        return self._screen.repeat(2, 0).repeat(2, 1) if self.render_mode else None


def _only(info: dict[str, Any]) -> dict[str, Any]:
    return {key: values[0].item() for key, values in info.items()}
