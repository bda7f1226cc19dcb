"""A trained agent, on its own."""

import contextlib
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from impala import envs
from impala.algorithms.q_learning import action_values
from impala.envs.actions import ActionMap
from impala.envs.gym import Env
from impala.envs.space_json import spaces_from_json
from impala.envs.spaces import Leaf, observation_leaves
from impala.errors import UsageError
from impala.nets.agent import Agent
from impala.nets.heads import EpsilonGreedy
from impala.run.checkpoints import Checkpoint, agent_tensors, best_checkpoint, check_fit, find_checkpoint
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
        policy = self.inner.policy
        logits, core_state = self.inner.think(self.row(arrays, reward, state))
        action = policy.sample(policy.behaviour(logits, generator), generator) if generator else policy.best(logits)
        flat = action.reshape(-1, self._parts[1])
        memory = [core_state, flat.float(), torch.ones_like(state[:, -1:])]
        return self._for_env(flat), logits[0], torch.cat(memory, -1)

    def row(self, arrays: list[Tensor], reward: Tensor, state: Tensor) -> Unroll:
        actions = self.inner.layout.actions
        core_state, previous, begun = state.split(self._parts, -1)
        previous = previous.reshape(-1, *actions.shape).to(torch.float32 if actions.kind == "Box" else torch.int64)
        first = begun.T == 0
        observation = {key: self._arrange(key, array)[None] for key, array in zip(self.leaves, arrays, strict=True)}
        unused = dict.fromkeys(("terminal", "logits", "score", "length", "info"), first)
        before = {"action": previous[None], "previous_action": previous, "state": core_state}
        return Unroll(observation, reward[None], first, **before, **unused)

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
    """Takes one observation, or a batch of them along a first axis, and answers in kind.

    Call `reset` before each episode. A batch of a Dict space is a dict of batches, as a Gymnasium vector env gives it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Always in fp32, so that it plays the same on any machine and after export.
        model = checkpoint.config.model.model_copy(update={"precision": "fp32"})
        self._config, self._layout = checkpoint.config.model_copy(update={"model": model}), checkpoint.layout
        saved = agent_tensors(checkpoint)
        with seeded(0):
            agent = Agent(self._layout, model, torch.device("cpu"), epsilon_greedy="policy.annealed" in saved)
        check_fit(saved, agent.state_dict())
        agent.load_state_dict(saved)
        if isinstance(agent.policy, EpsilonGreedy):
            agent.policy.annealed.fill_(1)
            agent.policy.final_epsilon = torch.tensor([[_EPSILON]])
        if self._layout.spaces:
            observations, actions = spaces_from_json(self._layout.spaces)
        else:  # Atari, which is always installed, or the checkpoint of an earlier release.
            with contextlib.closing(self.make_env()) as env:
                observations, actions = env.observation_space, env.action_space
        self._agent = EnvAgent(agent.for_acting(), observation_leaves(observations), ActionMap(actions))
        self._generator = torch.Generator()
        self._generator.seed()
        self._state: Tensor | None = None

    def make_env(self, render_mode: str | None = None) -> Env:
        """Build the env that it was trained on, with the same preprocessing."""
        if (layout := envs.probe(self._config)).model_copy(
            update={"frame_skip": self._layout.frame_skip}
        ) != self._layout:
            raise UsageError(f"the checkpoint is for {self._layout}, but {self._config.env} has {layout}")
        return envs.make_env(self._config, render_mode)

    def reset(self, seed: int | None = None, where: Any = None) -> None:
        """Forget the last episode: in a batch, only `where` is true. A seed makes the next actions repeatable."""
        if where is None or self._state is None:
            self._state = None
        elif self._agent.inner.state_size:
            self._state = self._state * ~torch.as_tensor(np.asarray(where, bool)).view(-1, 1)
        if seed is not None:
            self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(self, observation: Any, reward: Any = 0.0, greedy: bool = False) -> Any:
        """Return an action for the env, given its observation and the reward that came with it."""
        given, is_batch = self._read(observation, reward)
        action, _, self._state = self._agent(*given, None if greedy else self._generator)
        actions = action.numpy().astype(self._agent.actions.space.dtype)
        return actions if is_batch else int(actions[0]) if self._layout.actions.kind == "Discrete" else actions[0]

    @torch.inference_mode()
    def value(self, observation: Any, reward: Any = 0.0) -> Any:
        """Return the discounted return that it expects, of rewards as training clipped them. It remembers nothing."""
        given, is_batch = self._read(observation, reward)
        agent, row = self._agent.inner, self._agent.row(*given)
        value = action_values(agent, row).amax(-1) if isinstance(agent.policy, EpsilonGreedy) else agent(row).value
        return value[0].numpy() if is_batch else float(value)

    @torch.inference_mode()
    def probabilities(self, observation: Any, reward: Any = 0.0) -> Any:
        """Return the chance of each action, with those of several choices end to end. It remembers nothing.

        For a Box, return the Gaussian's means and then its deviations, in the env's units and before its bounds.
        """
        given, is_batch = self._read(observation, reward)
        agent, actions = self._agent.inner, self._agent.actions
        logits = agent.policy.behaviour(agent.think(self._agent.row(*given))[0], self._generator)[0]
        if actions.layout.kind == "Box":
            mean, log_std = np.split(logits.numpy(), 2, -1)
            result = np.concatenate([actions.offset + actions.scale * mean, actions.scale * np.exp(log_std)], -1)
        else:
            result = torch.cat([part.softmax(-1) for part in logits.split(list(actions.layout.sizes), -1)], -1).numpy()
        return result if is_batch else result[0]

    def _read(self, observation: Any, reward: Any) -> tuple[tuple[list[Tensor], Tensor, Tensor], bool]:
        """Return the arrays, rewards and state of a batch, and whether a batch is what was given."""
        arrays, batches = [], set()
        for key, leaf in self._agent.leaves.items():
            array, shape = np.array(leaf.find(observation), leaf.input.dtype, order="C"), leaf.space.shape or ()
            if shape not in (array.shape, array.shape[1:]) or not array.size:
                raise ValueError(f"{key} should have the shape {shape}, or be a batch of those, not {array.shape}")
            batches.add(None if array.shape == shape else len(array))
            arrays.append(torch.from_numpy(array).view(-1, *shape))
        if len(batches) > 1:
            raise ValueError(f"the parts of a batch of observations should be equally many, not {batches}")
        count, state = len(arrays[0]), self._state
        if state is None or not self._agent.inner.state_size:
            state = torch.zeros(count, self._agent.state_size, dtype=torch.float32)
        elif len(state) != count:
            raise ValueError(f"it remembers {len(state)} episodes and was given {count}; call reset() first")
        paid = torch.from_numpy(np.broadcast_to(np.ravel(reward), count).astype(np.float32))
        return (arrays, paid, state), batches != {None}


def load_policy(run: str | os.PathLike[str], *, best: bool = False) -> Policy:
    """Load a checkpoint, or a run folder's policy or its best one. Raises ValueError if there is none."""
    return Policy((best_checkpoint if best else find_checkpoint)(user_path(run)))
