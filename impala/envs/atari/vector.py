"""A batch of Atari games, as an actor steps them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from impala.config.schema import AtariConfig
from impala.envs.atari.emulator import CONSOLE_FRAMES_PER_SECOND, Emulator
from impala.envs.base import EnvBatch
from impala.spec import STACK, EnvSpec
from impala.unroll import Step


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
    ) -> None:
        count = len(seeds)
        side = config.screen_size
        self.games = [Emulator(rom, config, seed, all_eighteen) for seed in seeds]
        self.spec = spec
        self.env_of_column = np.arange(count)
        self.frames_per_second = CONSOLE_FRAMES_PER_SECOND / config.frame_skip
        self.observation_space = spaces.Box(0, 255, (STACK, side, side), np.uint8)  # As a policy is shown it.
        self.action_space = spaces.Discrete(len(self.games[0].action_names))

        self._life_loss_terminal = config.life_loss_terminal
        self._log_info = log_info
        self._frames = np.zeros((count, side, side), np.uint8)
        self._step = Step(
            observation={"observation": self._frames},
            reward=np.zeros(count),
            first=np.ones(count, bool),
            terminal=np.zeros(count, bool),
            last=np.zeros(count, bool),
            info=np.zeros((count, len(log_info))),
            real=np.ones(count, bool),
        )

    def reset(self) -> Step:
        for column, game in enumerate(self.games):
            self._start(column, game)
        return self._step

    def step(self, action: NDArray[Any]) -> Step:
        step = self._step
        for column, (game, index) in enumerate(zip(self.games, action.tolist(), strict=True)):
            if step.last[column]:
                self._start(column, game)
                continue
            lives = game.lives()
            step.reward[column] = game.step(index)
            step.first[column] = False
            step.terminal[column] = self._life_loss_terminal and game.lives() < lives
            self._frames[column] = game.frame()
            if game.is_over():
                self._end(column, game)
        return step

    def render(self) -> Any:
        return self.games[0].render()

    def has_seen_mask(self) -> bool:
        return False

    def close(self) -> None:
        self.games.clear()

    def _start(self, column: int, game: Emulator) -> None:
        game.start()
        self._frames[column] = game.frame()
        self._step.reward[column] = 0
        self._step.first[column] = True
        self._step.terminal[column] = False
        self._step.last[column] = False

    def _end(self, column: int, game: Emulator) -> None:
        self._step.last[column] = True
        self._step.terminal[column] |= game.has_terminated()
        info = game.info()
        self._step.info[column] = [info[key] for key in self._log_info]
