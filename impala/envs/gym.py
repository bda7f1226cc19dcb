"""Any Gymnasium env, several to a batch."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from impala.apart import apart
from impala.envs.actions import ActionMap
from impala.envs.space_json import spaces_to_json
from impala.envs.spaces import observation_leaves
from impala.errors import UsageError
from impala.layout import Layout
from impala.trajectory import Envs, Step

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


class GymEnvs:
    def __init__(self, factory: Callable[[], Env], seeds: list[int], log_info: Sequence[str] = ()) -> None:
        self._envs = [factory() for _ in seeds]
        self._seeds = seeds
        self._log_info = log_info
        self._leaves = observation_leaves(self._envs[0].observation_space)
        self._actions = ActionMap(self._envs[0].action_space)
        self.layout = Layout(
            inputs={key: leaf.input for key, leaf in self._leaves.items()},
            actions=self._actions.layout,
            frame_skip=self._envs[0].metadata.get("frame_skip", 1),
            spaces=spaces_to_json(self._envs[0].observation_space, self._envs[0].action_space),
        )

        count = len(seeds)
        observation = {key: np.zeros((count, *item.shape), item.dtype) for key, item in self.layout.inputs.items()}
        first, terminal, last = np.zeros((3, count), bool)
        self._step = Step(observation, np.zeros(count), first, terminal, last, np.zeros((count, len(log_info))))

    def reset(self) -> Step:
        for index, (env, seed) in enumerate(zip(self._envs, self._seeds, strict=True)):
            result = env.reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise UsageError("reset() should return an observation and an info dict")
            self._keep(index, result[0], 0.0, False, False, {})
        self._step.first[:] = True
        return self._step

    def step(self, action: NDArray[Any]) -> Step:
        self._step.first[:] = self._step.last
        choices = self._actions.to_env(action)
        for index, (env, choice, ended) in enumerate(zip(self._envs, choices, self._step.first, strict=True)):
            if ended:
                self._keep(index, env.reset()[0], 0.0, False, False, {})
            else:
                result = env.step(choice)
                if len(result) != 5:
                    raise UsageError("step() should return observation, reward, terminated, truncated and info")
                self._keep(index, *result)
        return self._step

    def close(self) -> None:
        for env in self._envs:
            close(env)

    def _keep(self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Copy at once: an env may go on mutating its arrays, and may even share them with other envs."""
        step = self._step
        for key, leaf in self._leaves.items():
            try:
                step.observation[key][index] = leaf.read(observation)
            except (ValueError, TypeError, LookupError) as error:
                raise UsageError(f"the env's {key} does not fit its space, {leaf.space}: {error}") from None
        step.reward[index] = reward if isinstance(reward, float | int) else np.asarray(reward).item()
        step.terminal[index] = bool(terminated)
        step.last[index] = last = bool(terminated) or bool(truncated)
        if last:
            step.info[index] = [_number(info.get(key)) for key in self._log_info]


def close(env: Env | Envs) -> None:
    """A failure here must neither leave other envs open nor cost a result."""
    try:
        with apart():
            env.close()
    except Exception as error:
        log.warning("the env failed to close: %s: %s", type(error).__name__, error)


def _number(value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        return np.nan
