"""A trained agent, on its own."""

import contextlib
import math
import os
import warnings
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from impala.algorithms.q_learning import action_values
from impala.checkpoints.format import Checkpoint, agent_tensors, best_checkpoint, check_fit, find_checkpoint
from impala.config.schema import Config
from impala.envs import factory as envs
from impala.envs.actions import ActionMap
from impala.envs.gym import Env
from impala.envs.multitask import task_names
from impala.envs.space_json import forms, spaces_from_json
from impala.envs.spaces import observation_leaves
from impala.envs.step_buffer import find_mask
from impala.errors import UsageError
from impala.nets.agent import Agent
from impala.nets.heads import EpsilonGreedy
from impala.policy.env_agent import EnvAgent
from impala.system.seeds import seeded
from impala.system.text import user_path

_EPSILON = 0.01  # How a Q agent plays when it is not greedy.


class Policy:
    """Takes one observation, or a batch of them along a first axis, and answers in kind.

    Call `reset` before each episode. A batch of a Dict space is a dict of batches, as a Gymnasium vector env gives it.
    """

    def __init__(self, checkpoint: Checkpoint, task: int = 0) -> None:
        # Always in fp32, so that it plays the same on any machine and after export.
        model = checkpoint.config.model.model_copy(update={"precision": "fp32"})
        own = {"model": model, "env": task_names(checkpoint.config.env)[task]}
        self._config, self._spec = checkpoint.config.model_copy(update=own), checkpoint.spec
        self._trained = self._config
        saved = agent_tensors(checkpoint)
        with seeded(0):
            agent = Agent(self._spec, model, torch.device("cpu"), epsilon_greedy="policy.annealed" in saved)
        check_fit(saved, agent.state_dict())
        agent.load_state_dict(saved)
        if isinstance(agent.policy, EpsilonGreedy):
            agent.policy.annealed.fill_(1)
            agent.policy.final_epsilon = torch.tensor([[_EPSILON]])
        if self._spec.spaces:
            observations, actions = spaces_from_json(self._spec.spaces)
        else:  # Atari, which is always installed, or the checkpoint of an earlier release.
            with contextlib.closing(self._checked_env()) as env:
                observations, actions = env.observation_space, env.action_space
        leaves = observation_leaves(observations, self._spec.edition)
        self._agent = EnvAgent(agent.for_acting(), leaves, ActionMap(actions, self._spec.edition), task)
        self._generator = torch.Generator()
        self._generator.seed()
        self._state: Tensor | None = None
        self._shown: Shown | None = None
        self._is_alone = False  # Whether what it is given can never be a batch.

    def make_env(self, render_mode: str | None = None) -> Any:
        """Build the env that it was trained on, with the same preprocessing."""
        env = self._checked_env(render_mode)
        may_mask = self._spec.masked or (self._config != self._trained and self._spec.actions.discrete)
        if may_mask and isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv):
            env = self._shown = Shown(env)
        return env

    def reset(self, seed: int | None = None, where: Any = None) -> None:
        """Forget the last episode: in a batch, only `where` is true. A seed makes the next actions repeatable."""
        if where is None or self._state is None:
            self._state = None
        elif self._agent.inner.state_size:
            self._state = self._state * ~torch.as_tensor(np.asarray(where, bool)).view(-1, 1)
        if seed is not None:
            self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(self, observation: Any, reward: Any = 0.0, greedy: bool = False, *, mask: Any = None) -> Any:
        """Return an action for the env, given its observation and the reward that came with it.

        A `mask` is needed only if the env has one, the observation does not hold it, and `make_env` did not build it.
        """
        given, is_batch = self._read(observation, reward, mask)
        parts, _, self._state = self._agent(*given, None if greedy else self._generator)
        actions = self._agent.actions
        batches = [batch.numpy().astype(part.space.dtype) for batch, part in zip(parts, actions.parts, strict=True)]
        return actions.nest(batches, None if is_batch else 0)

    @torch.inference_mode()
    def value(self, observation: Any, reward: Any = 0.0, *, mask: Any = None) -> Any:
        """Return the discounted return that it expects, of rewards as training clipped them. It remembers nothing."""
        agent = self._agent.inner
        is_q = isinstance(agent.policy, EpsilonGreedy)
        given, is_batch = self._read(observation, reward, mask, needs_mask=is_q)
        row = self._agent.row(*given)
        value = action_values(agent, row).amax(-1) if is_q else agent(row).value
        return value[0].numpy() if is_batch else float(value)

    @torch.inference_mode()
    def probabilities(self, observation: Any, reward: Any = 0.0, *, mask: Any = None) -> Any:
        """Return the chance of each action, with those of several choices end to end. It remembers nothing.

        For a Box there follow the Gaussian's means and then its deviations, in the env's units and before its bounds.
        """
        given, is_batch = self._read(observation, reward, mask)
        agent, actions = self._agent.inner, self._agent.actions
        logits = agent.policy.behaviour(agent.policy_logits(self._agent.row(*given))[0], self._generator)[0]
        choices, amounts = actions.spec.discrete, actions.spec.continuous
        *options, mean, log_std = logits.split([*choices, amounts, amounts], -1)
        parts = [part.softmax(-1).numpy() for part in options]
        if amounts:
            offset, scale = actions.offset[-amounts:], actions.scale[-amounts:]
            parts += [offset + scale * mean.numpy(), scale * log_std.exp().numpy()]
        result = np.concatenate(parts, -1)
        return result if is_batch else result[0]

    def _checked_env(self, render_mode: str | None = None) -> Any:
        ours, like = self._spec, self._spec.reading
        found = envs.probe_task(self._config, like._replace(group=1))
        if (found.inputs, found.actions) != (ours.inputs, ours.actions):
            raise UsageError(
                f"the checkpoint is for {ours.beside(found)}, but {self._config.env} has {found.beside(ours)}"
            )
        if ours.spaces and found.spaces and forms(found) != forms(ours):
            raise UsageError(f"the checkpoint is for {forms(ours)}, but {self._config.env} has {forms(found)}")
        return envs.make_env(self._config, render_mode, like)

    def _legal(self, observation: Any, mask: Any, count: int, is_needed: bool) -> Tensor | None:
        if mask is None and self._shown and self._shown.shows(observation):
            mask = self._shown.mask
        elif mask is None and self._spec.masked and (mask := find_mask(observation, None)) is None and is_needed:
            warnings.warn("this policy was trained with a mask and was given none; pass mask=", stacklevel=5)
        return None if mask is None else torch.from_numpy(self._agent.actions.read_mask(mask, count))

    def _read(
        self, observation: Any, reward: Any, mask: Any, needs_mask: bool = True
    ) -> tuple[tuple[list[Tensor], Tensor, Tensor, Tensor | None], bool]:
        """Return the arrays, rewards, state and mask of a batch, and whether a batch is what was given."""
        arrays, batches = [], set()
        for key, leaf in self._agent.leaves.items():
            array, shape = leaf.find(observation), leaf.space.shape or ()
            if array.shape != shape and (
                self._is_alone or (array.size == math.prod(shape) and array.shape[1:] != shape)
            ):
                array = leaf.conformed(array, shape)
            array = np.array(array, leaf.input.dtype, order="C")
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
        return (arrays, paid, state, self._legal(observation, mask, count, needs_mask)), batches != {None}


class Shown(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps the mask that came with the latest observation, so that a policy needs only the observation."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.mask = self._observation = None

    def shows(self, observation: Any) -> bool:
        return observation is self._observation

    def action_masks(self) -> Any:
        return self.mask

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._note(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._note(self.env.step(action))

    def _note(self, result: Any) -> Any:
        self._observation, self.mask = result[0], find_mask(result[0], result[-1], self.env)
        return result


def load_policy(run: str | os.PathLike[str], *, best: bool = False, env: str | None = None) -> Policy:
    """Load a checkpoint, or a run folder's policy or its best one. Raises ValueError if there is none.

    Of a run with several tasks, `env` is the one that `make_env` builds and `value` is for; by default, the first.
    """
    checkpoint = (best_checkpoint if best else find_checkpoint)(user_path(run))
    if env is None:
        return Policy(checkpoint)
    if (task := find_task(checkpoint.config, env)) is None:
        raise UsageError(f"{env!r} is not among the tasks of this run, which are {checkpoint.config.env}")
    return Policy(checkpoint, task)


def find_task(config: Config, env: str) -> int | None:
    wanted, *own = (envs.identify(name)[1]["env"] for name in (env.strip(), *task_names(config.env)))
    return own.index(wanted) if wanted in own else None
