"""A PettingZoo parallel env with no opponent: a column for each agent, which idles while it is not in the game."""

import sys
from collections.abc import Mapping
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.base import EnvBatch, close, metadata, unpack_result
from impala.envs.masks import MASK_KEY, mask_source
from impala.envs.step_buffer import StepBuffer
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.unroll import Step


def is_pettingzoo(env: object, kind: str) -> bool:
    """`kind` is ParallelEnv or AECEnv. If the package has not been imported, no env can be one of its own."""
    return "pettingzoo" in sys.modules and isinstance(env, getattr(sys.modules["pettingzoo"], kind))


def is_game(env: object) -> bool:
    return is_pettingzoo(env, "ParallelEnv") or is_pettingzoo(env, "AECEnv")


def needs_opponents(env: object, config: Config) -> bool:
    """Say whether the policy takes one seat of each game, and not all of them."""
    return is_pettingzoo(env, "AECEnv") or (is_pettingzoo(env, "ParallelEnv") and config.opponent != "none")


def step_all(env: Any, env_name: str, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
    """Step a parallel env, and check the form of what it returns."""
    observations, rewards, terminations, truncations, infos = unpack_result(env.step(actions), env_name, "step")
    if not all(isinstance(part, Mapping) for part in (observations, rewards, terminations, truncations)):
        raise UsageError(f"the step() of {env_name} should return dicts, with an entry for each agent")
    return observations, rewards, terminations, truncations, infos or {}


def with_mask(info: Any, agent: Any, masks: Any) -> Any:
    """Return an agent's info, with the mask from the env's `action_masks` if it has that and the info has none."""
    info = info or {}
    if masks is None or info.get(MASK_KEY) is not None:
        return info
    return {**info, MASK_KEY: _mask_of(agent, masks)}


class ParallelEnvs(EnvBatch):
    """One game. Its columns are in the order of the spec's `agents`, however this process lists them."""

    def __init__(self, env: Any, config: Config, spec: EnvSpec, seed: int) -> None:
        agents = list(env.possible_agents)
        if spec.agents:
            agents.sort(key=lambda agent: spec.agents.index(str(agent)))
        self.spec = spec
        self.env_of_column = np.zeros(len(agents), np.int64)
        self.frames_per_second = metadata(env).get("render_fps")
        self._env = env
        self._env_name = config.env
        self._seed: int | None = seed
        self._columns = {agent: column for column, agent in enumerate(agents)}
        self._buffer = StepBuffer(
            config, spec, env.observation_space(agents[0]), env.action_space(agents[0]), len(agents)
        )
        self._playing: set[Any] = set()  # The agents whose episodes go on.

    def reset(self) -> Step:
        arguments = {} if self._seed is None else {"seed": self._seed}
        observations, infos = unpack_result(self._env.reset(**arguments), self._env_name, "reset")
        self._seed = None
        self._playing = set(self._env.agents)
        if not self._playing:
            raise UsageError(f"{self._env_name} has no agents after its reset()")
        self._set_obs(observations, infos, self._playing)
        return self._buffer.checked()

    def step(self, action: NDArray[Any]) -> Step:
        if not self._playing:
            return self.reset()
        actions = self._buffer.actions.to_env(action)
        by_agent = {agent: actions[self._column(agent)] for agent in self._env.agents}
        observations, rewards, terminations, truncations, infos = step_all(self._env, self._env_name, by_agent)

        listed = set(self._env.agents)
        self._set_obs(observations, infos, self._playing | listed)
        step = self._buffer.step
        for agent in self._playing:
            column = self._columns[agent]
            truncated = truncations.get(agent, False)
            has_vanished = not truncated and agent not in listed
            terminated = terminations.get(agent, False) or has_vanished
            step.first[column] = False
            self._buffer.set_reward(column, rewards.get(agent, 0.0), terminated, truncated, infos.get(agent))

        # An env may keep listing an agent that has ended, and go on saying that it has.
        ended = {agent for agent in listed if terminations.get(agent) or truncations.get(agent)}
        for agent in ended - self._playing:
            step.real[self._columns[agent]] = False
        self._playing = listed - ended
        return self._buffer.checked()

    def render(self) -> Any:
        return self._env.render()

    def has_seen_mask(self) -> bool:
        return self._buffer.has_seen_mask or callable(mask_source(self._env))

    def close(self) -> None:
        close(self._env)

    def _set_obs(self, observations: Any, infos: Any, agents: set[Any]) -> None:
        """Start a row in which only `agents` are shown."""
        self._buffer.set_all_idle()
        masks = mask_source(self._env) if self.spec.masked else None
        for agent in agents:
            column = self._column(agent)
            is_in_game = agent in self._env.agents
            if agent not in observations:
                if is_in_game:
                    raise UsageError(f"{self._env_name} gave no observation for {agent}, who is in the game")
                continue
            info = with_mask((infos or {}).get(agent), agent, masks if is_in_game else None)
            self._buffer.set_obs(column, observations[agent], info)
            self._buffer.step.real[column] = True

    def _column(self, agent: Any) -> int:
        if agent not in self._columns:
            raise UsageError(f"{agent} is in a game of {self._env_name}, but not among its `possible_agents`")
        return self._columns[agent]


def _mask_of(agent: Any, source: Any) -> Any:
    """An env's `action_masks` takes an agent, or else answers for all agents."""
    mask = source
    if callable(source):
        mask = source(agent) if signature(source).parameters else source()
    if isinstance(mask, Mapping) and agent in mask:
        return mask[agent]
    return mask
