"""Lets a vector env or a PettingZoo env be played and filmed as one plain env is.

An episode is that of a vector env's first sub-env, or a whole game with its agents' mean score.
"""

from typing import Any

import gymnasium
import torch

from impala.envs.gym_family import Group
from impala.policy.load import Policy
from impala.unroll import Step


class GroupEnv(gymnasium.Env[Any, Any]):
    def __init__(self, group: Group) -> None:
        self._group, self.metadata = group, group.env.metadata

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._group.seed = self._group.seed + 1 if seed is None else seed
        return self._group.reset(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._group.step(action), *self._group.outcome(), False, {}

    def render(self) -> Any:
        return self._group.render()


class GroupPolicy:
    def __init__(self, policy: Policy) -> None:
        self._agent, self._generator, self.reset = policy._agent, policy._generator, policy.reset
        self._state = torch.zeros(1, self._agent.state_size)

    @torch.inference_mode()
    def act(self, step: Step, reward: float, greedy: bool) -> Any:
        observation = {key: torch.from_numpy(value) for key, value in step.observation.items()}
        state = self._state * ~torch.from_numpy(step.first)[:, None]
        row = self._agent.arranged_row(observation, torch.from_numpy(step.reward).float(), state)
        action, _, self._state = self._agent.choose(row, None if greedy else self._generator)
        return action.view(-1, *self._agent.inner.spec.actions.shape).numpy()
