"""One Atari game as a Gymnasium env, with the preprocessing that it is trained with."""

from typing import Any

import ale_py
import gymnasium
import numpy as np

from impala.config.schema import AtariConfig
from impala.envs.atari.plain import PlainEmulators
from impala.envs.atari.vector import COLOUR, RAM, action_indexes, emulators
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
        self.render_mode, self.frame_skip = render_mode, config.frame_skip
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / config.frame_skip}
        self._games = [emulators(rom, config, 1, RAM if ram else (STACK, config.screen_size, config.screen_size))]
        if render_mode:
            # The vector env cannot render, but a twin with the same seed and actions stays in lockstep, in colour.
            self._games.append(PlainEmulators(rom, config, 1, COLOUR) if ram else emulators(rom, config, 1, COLOUR))
        self._indexes = action_indexes(self._games[0], all_eighteen)
        self.observation_space = self._games[0].single_observation_space
        self.action_space = gymnasium.spaces.Discrete(len(self._indexes))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = int(self.np_random.integers(2**31))
        results = [game.reset(seed=drawn) for game in self._games]
        self._screen = results[-1][0][0][-1]
        return results[0][0][0], _only(results[0][1])

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(int(action)):  # The emulator would hang.
            raise ValueError(f"the action {action} is not in {self.action_space}")
        results = [game.step(self._indexes[[int(action)]]) for game in self._games]
        self._screen = results[-1][0][0][-1]
        stack, reward, terminated, truncated, info = results[0]
        return stack[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _only(info)

    def render(self) -> Any:
        return self._screen.repeat(2, 0).repeat(2, 1) if self.render_mode else None


def frames_a_step(env: Any) -> int | None:
    """For an Atari game behind any wrappers. For another env, None."""
    game = env.unwrapped
    if not isinstance(game, AtariEnv | ale_py.env.AtariEnv):
        return None
    frames = 1 if isinstance(game, AtariEnv) else round(np.mean(game._frameskip))
    while True:  # The names are those of Gymnasium's wrappers, and of Stable-Baselines3's.
        frames *= next((vars(env)[name] for name in ("frame_skip", "skip", "_skip") if name in vars(env)), 1)
        if env is game or (env := getattr(env, "env", None)) is None:
            return int(frames)


def _only(info: dict[str, Any]) -> dict[str, Any]:
    return {key: values[0].item() for key, values in info.items()}
