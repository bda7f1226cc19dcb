"""Plain Gymnasium envs, several to a batch."""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.atari.single import frames_a_step
from impala.envs.isolation import isolated
from impala.envs.step_buffer import Rows, unpacked
from impala.spec import Reading
from impala.unroll import Step

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


class GymEnvs:
    def __init__(self, envs: Sequence[Env], config: Config, seeds: list[int], like: Reading) -> None:
        self._envs, self._seeds, self._name = envs, seeds, config.env
        atari_skip = None if like.edition == 1 else frames_a_step(envs[0])
        self.rows = Rows(config, (envs[0].observation_space, envs[0].action_space), len(envs), like, bool(atari_skip))
        frame_skip = atari_skip or envs[0].metadata.get("frame_skip", 1)
        self.spec = self.rows.spec.model_copy(update={"frame_skip": frame_skip})
        self._lives = np.zeros(len(envs)) if atari_skip and config.atari.life_loss_terminal else None

    def reset(self) -> Step:
        for index, seed in enumerate(self._seeds):
            self._begin(index, seed=seed)
        self.rows.step.first[:] = True
        return self.rows.checked()

    def step(self, action: NDArray[Any]) -> Step:
        rows = self.rows
        rows.step.first[:] = rows.step.last
        choices = rows.actions.to_env(action)
        for index, (env, choice, ended) in enumerate(zip(self._envs, choices, rows.step.first, strict=True)):
            if ended:
                self._begin(index)
                continue
            observation, reward, terminated, truncated, info = unpacked(env.step(choice), self._name, "step")
            rows.see(index, observation, info, env)
            rows.pay(index, reward, terminated, truncated, info)
            if self._lives is not None:
                rows.step.terminal[index] |= (lives := info.get("lives", 0)) < self._lives[index]
                self._lives[index] = lives
        return rows.checked()

    def close(self) -> None:
        for env in self._envs:
            close(env)

    def _begin(self, index: int, **seed: Any) -> None:
        observation, info = unpacked(self._envs[index].reset(**seed), self._name, "reset")
        self.rows.see(index, observation, info, self._envs[index])
        self.rows.pay_nothing(index)
        if self._lives is not None:
            self._lives[index] = info.get("lives", 0)


def close(env: Any) -> None:
    """A failure here must neither leave other envs open nor cost a result."""
    try:
        with isolated():
            env.close()
    except Exception as error:
        log.warning("the env failed to close: %s: %s", type(error).__name__, error)
