"""One game of a PettingZoo env as a sequence of turns, whether its agents move in turn or all at once."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from impala.envs.base import unpack_result
from impala.envs.masks import mask_source
from impala.envs.pettingzoo import is_pettingzoo, step_all, with_mask
from impala.errors import UsageError


class Turn(NamedTuple):
    """What one agent is shown. It then moves, unless the game has ended for it."""

    agent: Any
    observation: Any  # It may be None at the end.
    reward: Any  # All that the agent has received since its previous turn.
    terminated: bool
    truncated: bool
    info: Any

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


Turns = Generator[Turn, Any, None]
"""Send it the action for each turn, or None for an agent's last."""


def play_turns(env: Any, env_name: str, seed: int | None, on_move: Callable[[], None]) -> Turns:
    """Reset the env, and play one game. `on_move` is called after the reset, and whenever the env has been stepped."""
    arguments = {} if seed is None else {"seed": seed}
    result = env.reset(**arguments)
    if not env.agents:
        raise UsageError(f"{env_name} has no agents after its reset()")
    on_move()
    if is_pettingzoo(env, "AECEnv"):
        return _one_by_one(env, on_move)
    observations, infos = unpack_result(result, env_name, "reset")
    return _all_at_once(env, env_name, observations, infos or {}, on_move)


def _one_by_one(env: Any, on_move: Callable[[], None]) -> Turns:
    masks = mask_source(env)
    ended = set()
    while env.agents:
        agent = env.agent_selection
        observation, reward, terminated, truncated, info = env.last()
        if not (terminated or truncated):
            action = yield Turn(agent, observation, reward, False, False, with_mask(info, agent, masks))
            env.step(action)
            on_move()
        elif agent not in ended:
            ended.add(agent)
            yield Turn(agent, observation, reward, bool(terminated), bool(truncated), info)
            env.step(None)  # This is how PettingZoo removes an agent.
        elif ended.issuperset(env.agents):
            return  # The env does not remove them.
        else:
            env.step(None)


def _all_at_once(env: Any, env_name: str, observations: Any, infos: Any, on_move: Callable[[], None]) -> Turns:
    """Every agent chooses before any choice reaches the env, so none sees another's."""
    playing = list(env.agents)
    rewards: Any = {}
    while playing:
        masks = mask_source(env)
        actions = {}
        for agent in playing:
            if agent not in observations:
                raise UsageError(f"{env_name} gave no observation for {agent}, who is in the game")
            info = with_mask(infos.get(agent), agent, masks)
            actions[agent] = yield Turn(agent, observations[agent], rewards.get(agent, 0.0), False, False, info)
        # An env may keep listing an agent that has ended, and expect an action for it.
        actions |= {agent: env.action_space(agent).sample() for agent in env.agents if agent not in actions}
        observations, rewards, terminations, truncations, infos = step_all(env, env_name, actions)
        on_move()

        for agent in playing:
            truncated = bool(truncations.get(agent))
            has_vanished = not truncated and agent not in env.agents
            terminated = bool(terminations.get(agent)) or has_vanished
            if terminated or truncated:
                reward = rewards.get(agent, 0.0)
                yield Turn(agent, observations.get(agent), reward, terminated, truncated, infos.get(agent))
        playing = [agent for agent in env.agents if not (terminations.get(agent) or truncations.get(agent))]
