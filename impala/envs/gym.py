"""Plain Gymnasium envs, several to a batch."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.atari.detect import atari_frame_skip
from impala.envs.base import EnvBatch, close, metadata, unpack_result
from impala.envs.masks import mask_source
from impala.envs.step_buffer import StepBuffer
from impala.spec import EnvSpec
from impala.unroll import Step

Env = gymnasium.Env[Any, Any]


class GymEnvs(EnvBatch):
    """A column for each env."""

    def __init__(self, envs: Sequence[Env], config: Config, spec: EnvSpec, seeds: Sequence[int]) -> None:
        self.spec = spec
        self.env_of_column = np.arange(len(envs))
        self.frames_per_second = metadata(envs[0]).get("render_fps")
        self._envs = envs
        self._env_name = config.env
        self._seeds: Sequence[int] | None = seeds
        self._buffer = StepBuffer(config, spec, envs[0].observation_space, envs[0].action_space, len(envs))
        self._buffer.step.real[:] = True
        is_atari = spec.is_atari and atari_frame_skip(envs[0]) is not None
        self._counts_lives = is_atari and config.atari.life_loss_terminal
        self._lives = np.zeros(len(envs))

    def reset(self) -> Step:
        for index in range(self.width):
            arguments = {} if self._seeds is None else {"seed": self._seeds[index]}
            self._start_episode(index, **arguments)
        self._seeds = None
        self._buffer.step.first[:] = True
        return self._buffer.checked()

    def step(self, action: NDArray[Any]) -> Step:
        buffer = self._buffer
        step = buffer.step
        step.first[:] = step.last
        actions = buffer.actions.to_env(action)
        for index, (env, has_ended) in enumerate(zip(self._envs, step.first.tolist(), strict=True)):
            if has_ended:
                buffer.check_for_mask(env)
                self._start_episode(index)
                continue
            result = env.step(actions[index])
            observation, reward, terminated, truncated, info = unpack_result(result, self._env_name, "step")
            buffer.set_obs(index, observation, info, env)
            buffer.set_reward(index, reward, terminated, truncated, info)
            if self._counts_lives:
                lives = info.get("lives", 0)
                step.terminal[index] |= lives < self._lives[index]
                self._lives[index] = lives
        return buffer.checked()

    def render(self) -> Any:
        return self._envs[0].render()

    def has_seen_mask(self) -> bool:
        return self._buffer.has_seen_mask or callable(mask_source(self._envs[0]))

    def close(self) -> None:
        for env in self._envs:
            close(env)

    def _start_episode(self, index: int, **arguments: Any) -> None:
        env = self._envs[index]
        observation, info = unpack_result(env.reset(**arguments), self._env_name, "reset")
        self._buffer.set_obs(index, observation, info, env)
        self._buffer.clear_reward(index)
        if self._counts_lives:
            self._lives[index] = info.get("lives", 0)
