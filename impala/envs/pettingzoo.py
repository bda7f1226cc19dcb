"""A PettingZoo parallel env: a column for each agent, which idles while that agent is not in the game."""

import sys
from collections.abc import Mapping
from inspect import signature
from typing import Any

from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.gym import close
from impala.envs.step_buffer import MASK_KEY, Rows, unpacked
from impala.errors import UsageError
from impala.spec import Reading
from impala.unroll import Step


def is_pettingzoo(env: object, kind: str) -> bool:
    """If the package has not been imported, no env can be one of its own."""
    return "pettingzoo" in sys.modules and isinstance(env, getattr(sys.modules["pettingzoo"], kind))


class ParallelEnvs:
    def __init__(self, env: Any, config: Config, seed: int, like: Reading) -> None:
        self.env, self.seed, self._name = env, seed, config.env
        self._columns = {agent: column for column, agent in enumerate(getattr(env, "possible_agents", ()))}
        if not self._columns:
            raise UsageError(f"{config.env} should list its agents in `possible_agents`")
        self.width, first = len(self._columns), env.possible_agents[0]
        each = {
            agent: Rows(config, (env.observation_space(agent), env.action_space(agent)), self.width, like)
            for agent in self._columns
        }
        self.rows, self.spec = each[first], each[first].spec
        for agent, rows in each.items():
            if rows.spec != self.spec or rows.actions.space != self.rows.actions.space:
                ours, theirs = (f"{each[name].spec}, as {each[name].actions.space}" for name in (first, agent))
                raise UsageError(
                    f"the agents of {config.env} share one policy, but {first} has {ours} and {agent} has {theirs}; "
                    "pad them with an --env-wrapper, such as SuperSuit's"
                )
        self._playing: set[Any] = set()  # Those whose episodes go on.
        self._cast: set[Any] = set()  # Those who have played in this game.

    def reset(self) -> Step:
        self._total = self._mean = 0.0
        return self._begin(seed=self.seed)

    def step(self, action: NDArray[Any]) -> Step:
        if not self._playing:
            return self._begin()
        rows, choices = self.rows, self.rows.actions.to_env(action)
        result = self.env.step({agent: choices[self._column(agent)] for agent in self.env.agents})
        observations, rewards, terminations, truncations, infos = unpacked(result, self._name, "step")
        if not all(isinstance(part, Mapping) for part in result[:4]):
            raise UsageError(f"the step() of {self._name} should return dicts, with an entry for each agent")
        present, before = set(self.env.agents), self._playing
        self._show(observations, infos, before | present)
        self._playing = present - before
        for agent in before:
            column, truncated = self._columns[agent], truncations.get(agent, False)
            terminated = terminations.get(agent, False) or not (truncated or agent in present)
            rows.step.first[column] = False
            rows.pay(column, rewards.get(agent, 0.0), terminated, truncated, infos.get(agent))
            self._playing |= set() if rows.step.last[column] else {agent}
        # An env may keep listing an agent that has ended, and go on saying that it has.
        self._playing -= {agent for agent in present if terminations.get(agent) or truncations.get(agent)}
        self._cast |= self._playing
        return rows.checked()

    def outcome(self) -> tuple[float, bool]:
        """What the last step added to the mean score of the game's agents, and whether the game is over."""
        self._total, before = self._total + float(self.rows.step.reward.sum()), self._mean
        self._mean = self._total / len(self._cast)
        return self._mean - before, not self._playing

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        close(self.env)

    def _begin(self, **seed: int) -> Step:
        observations, infos = unpacked(self.env.reset(**seed), self._name, "reset")
        self._playing, self._cast = set(self.env.agents), set(self.env.agents)
        if not self._playing:
            raise UsageError(f"{self._name} has no agents after its reset()")
        self._show(observations, infos, self._playing)
        return self.rows.checked()

    def _show(self, observations: Any, infos: Any, agents: set[Any]) -> None:
        self.rows.pay_nothing(...)
        self.rows.step.first[:] = True
        for agent in agents:
            if agent in observations:
                self.rows.see(self._column(agent), observations[agent], self._info(infos, agent))
            elif agent in self.env.agents:
                raise UsageError(f"{self._name} gave no observation for {agent}, who is in the game")

    def _info(self, infos: Any, agent: Any) -> Any:
        """With the mask from the env's method, which takes an agent or else answers for all."""
        info = (infos or {}).get(agent) or {}
        method = getattr(self.env.unwrapped, "action_masks", None) if self.rows.is_masked else None
        if method is None or agent not in self.env.agents:
            return info
        mask = method(agent) if signature(method).parameters else method()
        return {MASK_KEY: mask[agent] if isinstance(mask, Mapping) and agent in mask else mask, **info}

    def _column(self, agent: Any) -> int:
        if agent not in self._columns:
            raise UsageError(f"{agent} is in a game of {self._name}, but not among its `possible_agents`")
        return self._columns[agent]
