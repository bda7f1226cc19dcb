"""`load_policy`, and the `Policy` that it returns."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from impala.checkpoints.format import Checkpoint, load_checkpoint
from impala.config.defaults import Layer, merge
from impala.config.layers import validate
from impala.config.schema import Config
from impala.envs import factory
from impala.envs.actions import ActionMap
from impala.envs.masks import find_mask
from impala.envs.multitask import task_names
from impala.envs.observations import check_finite
from impala.errors import UsageError
from impala.nets.heads import EpsilonGreedy
from impala.policy.env_agent import EnvAgent, EnvStep
from impala.policy.frozen import frozen_agent
from impala.system.text import user_path

_NOT_GIVEN: Any = object()


def load_policy(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> "Policy":
    """Load a checkpoint, hf://USER/NAME, or a run folder's policy or its best one. Raises ValueError if there is none.

    For a run with several tasks, `env` is the one to play. With `model.per_task` it must be given, and otherwise it is
    the first by default.
    `env_args` are laid over the stored ones, which is how `make_env` gets a secret. With `trust`, the checkpoint may
    name any code to run, so use it only for files from people whom you trust.
    """
    named: Layer = {"env_args": dict(env_args or {})}
    if env is not None:
        named["env"] = env
    checkpoint = load_checkpoint(user_path(run), best=best, trust=trust, named=named)
    checkpoint = checkpoint._replace(config=with_env_args(checkpoint.config, named["env_args"]))
    return Policy(checkpoint, choose_task(checkpoint, env, "env="))


def choose_task(checkpoint: Checkpoint, env: str | None, option: str) -> int:
    """Return the index of the task to play. `option` is how the user names it."""
    config = checkpoint.config
    if env is None:
        if needs_task(checkpoint):
            raise UsageError(f"this policy must be told its task; give {option} one of {config.env}")
        return 0
    task = find_task(config, env)
    if task is None:
        raise UsageError(f"{env!r} is not among the tasks of this run, which are {config.env}")
    return task


def needs_task(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.model.per_task and checkpoint.spec.tasks > 1


def find_task(config: Config, env: str) -> int | None:
    """Return the index of the run's task that `env` names, in any spelling."""
    wanted = _usual_name(env.strip())
    names = [_usual_name(name) for name in task_names(config.env)]
    return names.index(wanted) if wanted in names else None


def with_env_args(config: Config, env_args: Layer) -> Config:
    """Lay arguments over those that the env was trained with."""
    return validate(Config, merge(config.model_dump(), {"env_args": env_args}))


def _usual_name(env: str) -> str:
    _, implied_settings = factory.identify(env)
    return str(implied_settings["env"])


class Policy:
    """A trained agent. It takes one observation, or a batch of them along a first axis, and answers in kind.

    Call `reset` before each episode. A batch of a Dict space is a dict of batches, as a Gymnasium vector env gives it.
    """

    def __init__(self, checkpoint: Checkpoint, task: int = 0) -> None:
        self._config = checkpoint.config.model_copy(update={"env": task_names(checkpoint.config.env)[task]})
        self._spec = checkpoint.spec
        self._agent = frozen_agent(checkpoint)
        self._env_agent = EnvAgent(self._agent, task)
        self._generator = torch.Generator()
        self._generator.seed()
        self._state: Tensor | None = None
        self._mask_recorder: MaskRecorder | None = None
        self._mask_reader = self._env_agent.actions

    def make_env(self, render_mode: str | None = None) -> Any:
        """Build the env that the policy was trained on, with the same preprocessing."""
        env = factory.make_env(self._config, self._spec, render_mode)
        # A flat mask follows the order of this env's action keys, which may not be the order of training.
        self._mask_reader = ActionMap(self._spec, _action_space(env))
        if self._spec.masked and isinstance(env, gymnasium.Env):
            self._mask_recorder = MaskRecorder(env)
            return self._mask_recorder
        return env

    def reset(self, seed: int | None = None, where: Any = None) -> None:
        """Forget the last episode: in a batch, only where `where` is true. A seed makes the next actions repeatable."""
        if where is None or self._state is None:
            self._state = None
        elif self._env_agent.is_recurrent:
            is_over = torch.as_tensor(np.asarray(where, bool)).view(-1, 1)
            self._state = self._state * ~is_over
        if seed is not None:
            self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(self, observation: Any, reward: Any = 0.0, greedy: bool = False, *, mask: Any = _NOT_GIVEN) -> Any:
        """Return an action for the env, given its observation and the reward that came with it.

        A `mask` is needed only if the env has one, the observation does not hold it, and `make_env` did not build it.
        Without it this raises ValueError, because the action could be illegal. `mask=None` allows every action.
        """
        step, is_batch = self._read(observation, reward, mask)
        values, _, self._state = self._env_agent(step, None if greedy else self._generator)
        actions = self._env_agent.actions
        batches = [batch.numpy().astype(part.space.dtype) for batch, part in zip(values, actions.parts, strict=True)]
        return actions.nest(batches, None if is_batch else 0)

    @torch.inference_mode()
    def value(self, observation: Any, reward: Any = 0.0, *, mask: Any = _NOT_GIVEN) -> Any:
        """Return the expected discounted return, of rewards as training clipped them. The memory does not move on."""
        is_q_agent = isinstance(self._agent.policy, EpsilonGreedy)
        step, is_batch = self._read(observation, reward, mask, needs_mask=is_q_agent)
        row = self._env_agent.row(step)
        value = self._agent.action_values(row).amax(-1) if is_q_agent else self._agent(row).value
        return value[0].numpy() if is_batch else float(value)

    @torch.inference_mode()
    def probabilities(self, observation: Any, reward: Any = 0.0, *, mask: Any = _NOT_GIVEN) -> Any:
        """Return the chance of each action, with those of several choices end to end. The memory does not move on.

        For a Box there follow the Gaussian's means and then its deviations, in the env's units and before its bounds.
        """
        step, is_batch = self._read(observation, reward, mask)
        logits, _ = self._env_agent.policy_logits(step)
        logits = self._agent.policy.behaviour(logits, self._generator)[0]
        continuous = self._spec.actions.continuous
        *choices, mean, log_std = logits.split([*self._spec.actions.discrete, continuous, continuous], -1)
        parts = [choice.softmax(-1).numpy() for choice in choices]
        if continuous:
            offset = self._env_agent.actions.offset[-continuous:]
            scale = self._env_agent.actions.scale[-continuous:]
            parts.append(offset + scale * mean.numpy())
            parts.append(scale * log_std.exp().numpy())
        result = np.concatenate(parts, -1)
        return result if is_batch else result[0]

    def _read(self, observation: Any, reward: Any, mask: Any, needs_mask: bool = True) -> tuple[EnvStep, bool]:
        """Check and convert what the caller gave. Also return whether it was a batch."""
        tensors = {}
        batch_sizes: set[int | None] = set()
        for name, part in self._env_agent.observations.parts.items():
            array, is_batch = part.read_one_or_many(observation)
            part.check(part.arrange(array), self._config.env)
            batch_sizes.add(len(array) if is_batch else None)
            tensors[name] = torch.from_numpy(array)
        if len(batch_sizes) > 1:
            raise ValueError(f"the parts of a batch of observations should be equally many, not {batch_sizes}")
        (batch_size,) = batch_sizes
        count = batch_size or 1

        rewards = np.broadcast_to(np.ravel(reward), count).astype(np.float32)
        if self._env_agent.is_recurrent:  # No other agent reads the reward.
            check_finite("reward", rewards, self._config.env)
        legal = self._read_mask(observation, mask, count, needs_mask)
        return EnvStep(tensors, torch.from_numpy(rewards), self._state_for(count), legal), batch_size is not None

    def _state_for(self, count: int) -> Tensor:
        if self._state is None or not self._env_agent.is_recurrent:
            return torch.zeros(count, self._env_agent.state_size, dtype=torch.float32)
        if len(self._state) != count:
            raise ValueError(f"the policy remembers {len(self._state)} episodes and was given {count}; call reset()")
        return self._state

    def _read_mask(self, observation: Any, mask: Any, count: int, is_needed: bool) -> Tensor | None:
        is_given = mask is not _NOT_GIVEN
        if not is_given:
            mask = None
        if mask is None and self._mask_recorder and self._mask_recorder.is_latest(observation):
            mask = self._mask_recorder.action_masks()
        elif mask is None and self._spec.masked:
            mask = find_mask(observation, None)
            if mask is None and is_needed and not is_given:
                raise ValueError(
                    "this policy was trained with action masks, so without one it may choose an illegal action; "
                    "pass the env's mask as mask=, or mask=None if every action is legal"
                )
        if mask is None:
            return None
        return torch.from_numpy(self._mask_reader.read_mask(mask, count))


def _action_space(env: Any) -> gymnasium.Space[Any]:
    """Return the action space of a plain env, of one sub-env, or of one agent."""
    space: gymnasium.Space[Any]
    if isinstance(env, VectorEnv):
        space = env.single_action_space
    elif isinstance(env, gymnasium.Env):
        space = env.action_space
    else:
        space = env.action_space(env.possible_agents[0])
    return space


class MaskRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps the mask that came with the latest observation, so that a policy needs only the observation."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._mask: Any = None
        self._observation: Any = None

    def is_latest(self, observation: Any) -> bool:
        return observation is self._observation

    def action_masks(self) -> Any:
        return self._mask

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._record(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._record(self.env.step(action))

    def _record(self, result: Any) -> Any:
        observation, *_, info = result
        self._observation = observation
        self._mask = find_mask(observation, info, self.env)
        return result
