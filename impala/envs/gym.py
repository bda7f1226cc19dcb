"""Any Gymnasium env, several to a batch."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.envs.spaces import MAX_CLASSES, observation_leaves
from impala.errors import UsageError
from impala.layout import Layout
from impala.trajectory import Step

Env = gymnasium.Env[Any, Any]


class GymEnvs:
    def __init__(self, factory: Callable[[], Env], seeds: list[int]) -> None:
        self._envs = [factory() for _ in seeds]
        self._seeds = seeds
        self._leaves = observation_leaves(self._envs[0].observation_space)
        actions = self._envs[0].action_space
        if not isinstance(actions, gymnasium.spaces.Discrete) or actions.n > MAX_CLASSES:
            self.close()
            raise UsageError(f"the env's actions are {actions}; only Discrete of up to {MAX_CLASSES} is supported")
        self._first_action = int(actions.start)
        self.layout = Layout(inputs={key: leaf.input for key, leaf in self._leaves.items()}, actions=int(actions.n))

        count = len(seeds)
        observation = {key: np.zeros((count, *item.shape), item.dtype) for key, item in self.layout.inputs.items()}
        self._step = Step(observation, np.zeros(count), *np.zeros((3, count), bool))

    def reset(self) -> Step:
        for index, (env, seed) in enumerate(zip(self._envs, self._seeds, strict=True)):
            self._keep(index, env.reset(seed=seed)[0], 0.0, False, False)
        self._step.first[:] = True
        return self._step

    def step(self, action: NDArray[Any]) -> Step:
        self._step.first[:] = self._step.last
        for index, (env, choice, ended) in enumerate(zip(self._envs, action.tolist(), self._step.first, strict=True)):
            if ended:
                self._keep(index, env.reset()[0], 0.0, False, False)
            else:
                self._keep(index, *env.step(self._first_action + choice)[:4])
        return self._step

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _keep(self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        """Copy at once: an env may go on mutating its arrays, and may even share them with other envs."""
        step = self._step
        for key, leaf in self._leaves.items():
            step.observation[key][index] = leaf.read(observation)
        step.reward[index] = reward if isinstance(reward, float | int) else np.asarray(reward).item()
        step.terminal[index] = bool(terminated)
        step.last[index] = bool(terminated) or bool(truncated)
