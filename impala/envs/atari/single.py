"""One Atari game as a Gymnasium env, with the preprocessing that it is trained with."""

from typing import Any

import gymnasium

from impala.config.schema import AtariConfig
from impala.envs.atari.plain import PlainEmulators
from impala.envs.atari.vector import (
    COLOUR,
    CONSOLE_FRAMES_PER_SECOND,
    RAM,
    action_indexes,
    action_names,
    emulators,
    enlarge,
)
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
        shape = RAM if ram else (STACK, config.screen_size, config.screen_size)
        self._game = emulators(rom, config, 1, shape)
        # The vector env cannot render, but a twin with the same seed and actions stays in lockstep, in colour.
        self._twin = None
        if render_mode:
            self._twin = PlainEmulators(rom, config, 1, COLOUR) if ram else emulators(rom, config, 1, COLOUR)
        self._screen = None

        self.action_names = action_names(self._game, all_eighteen)
        self._indexes = action_indexes(self._game, all_eighteen)
        self.observation_space = self._game.single_observation_space
        self.action_space = gymnasium.spaces.Discrete(len(self._indexes))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = int(self.np_random.integers(2**31))
        observations, info = self._game.reset(seed=game_seed)
        if self._twin is not None:
            self._screen = self._twin.reset(seed=game_seed)[0][0, 0]
        return observations[0], _first_of_each(info)

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(int(action)):  # The emulator would hang.
            raise ValueError(f"the action {action} is not in {self.action_space}")
        own_action = self._indexes[[int(action)]]
        observations, reward, terminated, truncated, info = self._game.step(own_action)
        if self._twin is not None:
            self._screen = self._twin.step(own_action)[0][0, 0]
        return observations[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _first_of_each(info)

    def render(self) -> Any:
        return None if self._screen is None else enlarge(self._screen)


def _first_of_each(info: dict[str, Any]) -> dict[str, Any]:
    return {key: values[0].item() for key, values in info.items()}
