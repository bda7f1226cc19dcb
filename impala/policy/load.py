"""A trained agent, on its own."""

import contextlib
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from impala import envs
from impala.algorithms import make_agent
from impala.envs.actions import ActionMap
from impala.envs.gym import Env
from impala.envs.spaces import Leaf, observation_leaves
from impala.errors import UsageError
from impala.nets.agent import Agent
from impala.nets.heads import EpsilonGreedy
from impala.run.checkpoints import Checkpoint, agent_tensors, check_fit, find_checkpoint
from impala.seeds import seeded
from impala.text import user_path
from impala.trajectory import Unroll

_EPSILON = 0.01  # How a Q agent plays when it is not greedy.


class EnvAgent(nn.Module):
    """The agent, from observations as the env gives them to actions as the env takes them, for a batch.

    Its state is all that it remembers: the core's state, the last action, and a 1. Zeros start an episode.
    """

    def __init__(self, agent: Agent, leaves: dict[str, Leaf], actions: ActionMap) -> None:
        super().__init__()
        self.inner = agent
        self.leaves = leaves
        self.actions = actions
        self._parts = [agent.state_size, math.prod(agent.layout.actions.shape), 1]
        self.state_size = sum(self._parts)

    def forward(
        self, arrays: list[Tensor], reward: Tensor, state: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the logits and the next state. With no generator, the action is the best one."""
        policy, actions = self.inner.policy, self.inner.layout.actions
        core_state, previous, begun = state.split(self._parts, -1)
        previous = previous.reshape(-1, *actions.shape).to(torch.float32 if actions.kind == "Box" else torch.int64)
        first = begun.T == 0
        observation = {key: self._arrange(key, array)[None] for key, array in zip(self.leaves, arrays, strict=True)}
        unused = dict.fromkeys(("terminal", "logits", "score", "length", "info"), first)
        before = {"action": previous[None], "previous_action": previous, "state": core_state}
        row = Unroll(observation, reward[None], first, **before, **unused)

        logits, core_state = self.inner.think(row)
        action = policy.sample(policy.behaviour(logits, generator), generator) if generator else policy.best(logits)
        flat = action.reshape(-1, self._parts[1])
        return self._for_env(flat), logits[0], torch.cat([core_state, flat.float(), torch.ones_like(begun)], -1)

    def _arrange(self, key: str, array: Tensor) -> Tensor:
        leaf, item = self.leaves[key], self.inner.layout.inputs[key]
        if leaf.channel_axis is not None:
            array = array.movedim(leaf.channel_axis + 1, -1)
            return array.flip(-1) if item.stacked else array
        array = array.reshape(-1, *item.shape)
        return array if leaf.start is None else array - torch.from_numpy(leaf.start)

    def _for_env(self, flat: Tensor) -> Tensor:
        bounds = self.actions.offset, self.actions.scale, self.actions.low, self.actions.high
        offset, scale, low, high = (torch.from_numpy(values).to(flat.dtype) for values in bounds)
        action = (offset + scale * flat).clamp(low, high)
        if flat.is_floating_point() and self.actions.is_whole:
            action = action.round()
        return action.reshape(-1, *self.actions.space.shape or ())


class Policy:
    """Plays one episode at a time. Call `reset` before each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Always in fp32, so that it plays the same on any machine and after export.
        model = checkpoint.config.model.model_copy(update={"precision": "fp32"})
        self._config = config = checkpoint.config.model_copy(update={"model": model})
        if (layout := envs.probe(config)) != checkpoint.layout:
            raise UsageError(f"the checkpoint is for {checkpoint.layout}, but {config.env} now has {layout}")
        with seeded(0):
            agent = make_agent(config, layout)
        check_fit(saved := agent_tensors(checkpoint), agent.state_dict())
        agent.load_state_dict(saved)
        if isinstance(agent.policy, EpsilonGreedy):
            agent.policy.annealed.fill_(1)
            agent.policy.final_epsilon = torch.tensor([[_EPSILON]])
        with contextlib.closing(self.make_env()) as env:
            leaves, actions = observation_leaves(env.observation_space), ActionMap(env.action_space)
        self._agent = EnvAgent(agent.for_acting(), leaves, actions)
        self._generator = torch.Generator()
        self._generator.seed()
        self.reset()

    def make_env(self, render_mode: str | None = None) -> Env:
        """Build the env that it was trained on, with the same preprocessing."""
        return envs.make_env(self._config, render_mode)

    def reset(self, seed: int | None = None) -> None:
        """Forget the last episode. A seed makes the actions that follow repeatable."""
        self._state = torch.zeros(1, self._agent.state_size)
        if seed is not None:
            self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(self, observation: Any, reward: float = 0.0, greedy: bool = False) -> Any:
        """Return an action for the env, given its observation and the reward that came with it."""
        arrays = []
        for key, leaf in self._agent.leaves.items():
            array = np.array(leaf.find(observation), leaf.input.dtype, order="C")
            if array.shape != leaf.space.shape:
                raise ValueError(f"{key} should have the shape {leaf.space.shape}, not {array.shape}")
            arrays.append(torch.from_numpy(array)[None])
        paid = torch.tensor([np.asarray(reward).item()], dtype=torch.float32)
        action, _, self._state = self._agent(arrays, paid, self._state, None if greedy else self._generator)
        actions = self._agent.actions
        return int(action) if actions.layout.kind == "Discrete" else action[0].numpy().astype(actions.space.dtype)


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """Load a checkpoint, or a run folder's policy, with its normaliser. Raises ValueError if there is none."""
    return Policy(find_checkpoint(user_path(run)))
