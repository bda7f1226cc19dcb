"""The agent, from observations as the env gives them to actions as the env takes them, as one module."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from impala.envs.actions import ActionMap, is_whole
from impala.envs.spaces import Leaf
from impala.nets.agent import Agent
from impala.spec import ILLEGAL, MASK, TASK
from impala.unroll import Unroll


class EnvAgent(nn.Module):
    """For a batch. Its state is all that it remembers: the core's, the last action, and a 1. Zeros start an episode."""

    def __init__(self, agent: Agent, leaves: dict[str, Leaf], actions: ActionMap, task: int) -> None:
        super().__init__()
        self.inner = agent
        self.leaves = leaves
        self.actions = actions
        self._task = task
        self._parts = [agent.state_size, math.prod(agent.spec.actions.shape), 1]
        self.state_size = sum(self._parts)

    def forward(
        self,
        arrays: list[Tensor],
        reward: Tensor,
        state: Tensor,
        legal: Tensor | None,
        generator: torch.Generator | None = None,
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return each part of the action, the logits and the next state. With no generator, the action is the best."""
        row = self.row(arrays, reward, state, legal)
        flat, logits, state = self.choose(row, generator)
        return self._for_env(flat), logits, state

    def choose(self, row: Unroll, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """As `forward`, from the agent's own form of a row to its own form of an action, flat."""
        policy = self.inner.policy
        logits, core_state = self.inner.policy_logits(row)
        if MASK in row.observation and not self.inner.spec.masked:  # It was trained with none, and is given one.
            logits = logits.where(row.observation[MASK], ILLEGAL)
        action = policy.sample(policy.behaviour(logits, generator), generator) if generator else policy.best(logits)
        flat = action.reshape(-1, self._parts[1])
        return flat, logits[0], torch.cat([core_state, flat.float(), torch.ones_like(flat[:, :1]).float()], -1)

    def row(self, arrays: list[Tensor], reward: Tensor, state: Tensor, legal: Tensor | None) -> Unroll:
        observation = {key: self._arrange(key, array) for key, array in zip(self.leaves, arrays, strict=True)}
        spec = self.inner.spec
        if legal is not None:
            observation[MASK] = functional.pad(legal, (0, spec.actions.logits - legal.shape[1]), value=True)
        elif spec.masked:
            observation[MASK] = torch.ones_like(state[:, :1], dtype=torch.bool)
        return self.arranged_row(observation, reward, state)

    def arranged_row(self, observation: dict[str, Tensor], reward: Tensor, state: Tensor) -> Unroll:
        actions = self.inner.spec.actions
        core_state, previous, begun = state.split(self._parts, -1)
        previous = previous.reshape(-1, *actions.shape).to(torch.float32 if actions.continuous else torch.int64)
        first = begun.T == 0
        rows = {key: value[None] for key, value in observation.items()}
        rows[TASK] = torch.full_like(first, self._task, dtype=torch.int64)
        unused = dict.fromkeys(("terminal", "logits", "score", "length", "info"), first)
        before = {"action": previous[None], "previous_action": previous, "state": core_state}
        return Unroll(rows, reward[None], first, **before, **unused)

    def _arrange(self, key: str, array: Tensor) -> Tensor:
        leaf, item = self.leaves[key], self.inner.spec.inputs[key]
        array = (array.permute(0, *(axis % array.ndim for axis in leaf.axes)) if leaf.axes else array).reshape(
            -1, *item.shape
        )
        if leaf.start is not None:
            return array - torch.from_numpy(leaf.start)
        return array.flip(-1) if item.stacked or item.flipped else array

    def _for_env(self, flat: Tensor) -> list[Tensor]:
        bounds = self.actions.offset, self.actions.scale, self.actions.low, self.actions.high
        offset, scale, low, high = (torch.from_numpy(values).to(flat.dtype) for values in bounds)
        action, parts = (offset + scale * flat).clamp(low, high), []
        for _, space, span, _ in self.actions.parts:
            part = action[:, span].reshape(-1, *space.shape or ())
            parts.append(
                part.long() if not isinstance(space, spaces.Box) else part.round() if is_whole(space) else part
            )
        return parts
