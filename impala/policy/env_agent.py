"""The agent as one module, from observations as the env gives them to actions as the env takes them."""

import math
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from impala.envs.actions import ActionMap
from impala.envs.observations import ObservationReader
from impala.nets.acting import acting_row, choose_action
from impala.nets.agent import Agent
from impala.spec import ILLEGAL, MASK
from impala.unroll import Unroll


class EnvStep(NamedTuple):
    """One step of a batch of envs, in the envs' own shapes."""

    observation: dict[str, Tensor]  # [B, ...] for each part, by its name
    reward: Tensor  # [B]
    state: Tensor  # [B, EnvAgent.state_size]
    legal: Tensor | None  # [B, options]


class EnvAgent(nn.Module):
    """Wraps an agent in the conversions that training uses.

    Its state is all that it remembers: the core's state, the last action, and a 1. So zeros start an episode.
    """

    def __init__(self, agent: Agent, task: int) -> None:
        super().__init__()
        self.agent = agent
        self.observations = ObservationReader(agent.spec)
        self.actions = ActionMap(agent.spec)
        self.is_recurrent = agent.state_size > 0
        self._task = task
        self._action_size = math.prod(agent.spec.actions.shape)
        self._state_sizes = [agent.state_size, self._action_size, 1]
        self.state_size = sum(self._state_sizes)

    def forward(self, step: EnvStep, generator: torch.Generator | None = None) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return each part of the action, the logits and the next state. With no generator, the action is the best."""
        logits, core_state = self.policy_logits(step)
        action = choose_action(self.agent, logits, generator).reshape(-1, self._action_size)
        has_begun = torch.ones_like(action[:, :1]).float()
        state = torch.cat([core_state, action.float(), has_begun], -1)
        return self._env_action(action), logits[0], state

    def policy_logits(self, step: EnvStep) -> tuple[Tensor, Tensor]:
        """Return the logits, as [1, B, A], and the core's next state."""
        row = self.row(step)
        logits, core_state = self.agent.policy_logits(row)
        if step.legal is not None and not self.agent.spec.masked:
            # The agent was trained without masks, so it does not apply this one itself.
            logits = logits.where(row.observation[MASK], ILLEGAL)
        return logits, core_state

    def row(self, step: EnvStep) -> Unroll:
        """Convert a step to what the agent takes."""
        spec = self.agent.spec
        observation = {name: part.arrange(step.observation[name]) for name, part in self.observations.parts.items()}
        if step.legal is not None:
            # The logits of continuous values follow those of the options, and are never masked.
            observation[MASK] = functional.pad(step.legal, (0, spec.actions.logits - step.legal.shape[1]), value=True)
        elif spec.masked:
            observation[MASK] = torch.ones_like(step.state[:, :1], dtype=torch.bool)

        core_state, previous_action, has_begun = step.state.split(self._state_sizes, -1)
        action_dtype = torch.float32 if spec.actions.continuous else torch.int64
        previous_action = previous_action.reshape(-1, *spec.actions.shape).to(action_dtype)
        return acting_row(observation, step.reward, has_begun[:, 0] == 0, previous_action, core_state, self._task)

    def _env_action(self, action: Tensor) -> list[Tensor]:
        parts = []
        for values, part in zip(self.actions.rescale(action), self.actions.parts, strict=True):
            parts.append(values if isinstance(part.space, spaces.Box) else values.long())
        return parts
