"""Small envs of every kind, whose every step carries its own identity and a scripted reward.

Each is built from `Player`s. A player takes a serial number, shows it in its observations, and writes each step that
it plays to a journal. So a test can say which env played any row of a batch, and with which action.
"""

import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv
from pettingzoo import AECEnv, ParallelEnv

JOURNAL_VARIABLE = "MATRIX_JOURNAL"
"""Names the folder that the players of every process write to."""

OPTIONS = 4
AGENT_STEPS = {"stays": range(4), "leaves": range(2), "joins": range(1, 4)}  # The steps of a game that each plays.

_opponents_steps = set()  # These are left out of the journal, because nothing should train on them.


class Identity(NamedTuple):
    """An observation. Serial numbers start at 1, so that a row of zeros is nobody's."""

    player: int
    task: int
    seat: int  # The index of a sub-env, or of a game's agent.
    episode: int
    t: int


def scripted_score(task, seat):
    return 100.0 * task + 10.0 * seat * seat + 7


def scripted_length(seat, episode, is_game):
    if is_game:
        return len(list(AGENT_STEPS.values())[seat])
    return 1 + (seat + episode) % 4


def scripted_reward(at, length):
    """The reward for the step from `at`. Every step pays, and the last one makes up the score."""
    if at.t < length - 1:
        return (at.t + 1) / 4
    return scripted_score(at.task, at.seat) - sum((t + 1) / 4 for t in range(at.t))


def is_truncated(at):
    return at.episode % 3 == 2


def legal_options(at):
    """Half of the options are legal at each step."""
    return (np.arange(OPTIONS) + at.t + at.episode) % 4 < 2


def as_vector(at):
    return np.array(at, np.float32)


def as_nested(at):
    return {"who": as_vector(at), "more": (at.t, {"parity": np.array([at.episode % 2], np.int8)})}


def as_varied(at):
    cells = (np.arange(12, dtype=np.uint8).reshape(3, 4, 1) * at.t) % 5
    return {"who": as_vector(at), "cells": cells, "mission": "go" * at.t, "steps": tuple(range(1, at.t + 1))}


def read_journal(folder):
    """Return the steps that were played, by their identity."""
    steps = {}
    for line in (folder / "steps").read_text().split("\n")[:-1]:
        step = json.loads(line)
        steps[Identity(*step["at"])] = step
    return steps


def _append(name, text):
    """Append to a file that other processes append to, and return its length after that."""
    descriptor = os.open(Path(os.environ[JOURNAL_VARIABLE], name), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, text.encode())
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


class Player(gymnasium.Env):
    observation_space = spaces.Box(0, np.inf, (len(Identity._fields),))
    action_space = spaces.Discrete(OPTIONS, start=1)
    task = 0

    def __init__(self, seat=0, is_game=False):
        self.at = Identity(_append("serial-numbers", "."), self.task, seat, episode=-1, t=0)
        self.is_game = is_game

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.at._replace(episode=self.at.episode + 1, t=0)
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        step = {"at": self.at, "action": action, "luck": self.np_random.random()}
        if self.at not in _opponents_steps:
            _append("steps", json.dumps(step, default=lambda array: array.tolist()) + "\n")
        length = scripted_length(self.at.seat, self.at.episode, self.is_game)
        reward = scripted_reward(self.at, length)
        self.at = self.at._replace(t=self.at.t + 1)
        is_over = self.at.t == length
        observation, info = self.show()
        return observation, reward, is_over and not is_truncated(self.at), is_over and is_truncated(self.at), info

    def show(self):
        return as_vector(self.at), {"player": self.at.player, "episode": self.at.episode}


class Task1(Player):
    task = 1


class Task2(Player):
    task = 2


class Task3(Player):
    task = 3


class Task4(Player):
    task = 4


class Masked(Player):
    def show(self):
        observation, info = super().show()
        return observation, info | {"action_mask": legal_options(self.at)}


class Nested(Player):
    """Its players list the keys of their spaces in different orders, as they would if those came from a set."""

    def __init__(self):
        super().__init__()
        order = 1 if self.at.player % 2 else -1
        more = spaces.Tuple([spaces.Discrete(5), spaces.Dict(parity=spaces.MultiBinary(1))])
        self.observation_space = spaces.Dict([("who", Player.observation_space), ("more", more)][::order])
        hands = [("left", Player.action_space), ("right", Player.action_space)]
        self.action_space = spaces.Dict([*hands, ("reach", spaces.Box(-1, 3, (1,)))][::order])

    def show(self):
        return as_nested(self.at), super().show()[1]


class Varied(Player):
    observation_space = spaces.Dict(
        who=Player.observation_space,
        cells=spaces.Box(0, 4, (3, 4, 1), np.uint8),
        mission=spaces.Text(8),
        steps=spaces.Sequence(spaces.Discrete(5, start=1)),
    )

    def show(self):
        return as_varied(self.at), super().show()[1]


class Encoder(torch.nn.Module):
    """A user's encoder for `Varied`."""

    def __init__(self, space):
        super().__init__()
        self.codes = torch.nn.Embedding(256, 4)
        self.linear = torch.nn.Linear(space["who"].shape[0] + 3 * 4, 16)

    def forward(self, observation):
        steps, mask = observation["steps"]
        parts = [
            observation["who"].sin(),
            self.codes(observation["cells"].long()).mean((1, 2, 3)),
            self.codes(observation["mission"].long()).mean(1),
            (self.codes(steps) * mask.unsqueeze(-1)).sum(1),
        ]
        return self.linear(torch.cat(parts, 1)).tanh()


class Mapped(Player):
    observation_space = spaces.Dict(who=Player.observation_space, map=spaces.Graph(spaces.Discrete(2), None))


class Disguised(Player):
    """It follows the script only inside `Doubled` and then `Restored`, in that order."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, (reward - 1) / 2, *rest

    def show(self):
        observation, info = super().show()
        return observation[::-1], info


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Restored(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation[::-1]

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 1, *rest


def vector(num_envs, mode):
    return SyncVectorEnv([lambda seat=seat: Player(seat) for seat in range(num_envs)], autoreset_mode=mode)


def four_sub_envs(mode):
    return vector(4, mode)


class Unstated(VectorEnv):
    """It resets within a step, and says so only by giving `final_obs`."""

    def __init__(self):
        self._inner = four_sub_envs("SameStep")
        self.metadata = {}
        self.num_envs = self._inner.num_envs
        self.single_observation_space = self._inner.single_observation_space
        self.single_action_space = self._inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self._inner.reset(seed=seed, options=options)

    def step(self, actions):
        return self._inner.step(actions)


class Game(ParallelEnv):
    """One agent leaves early, and one joins late. The masks come from a method."""

    possible_agents = list(AGENT_STEPS)
    metadata = {}

    def __init__(self):
        self.players = {agent: Player(seat, is_game=True) for seat, agent in enumerate(AGENT_STEPS)}

    def observation_space(self, agent):
        return Player.observation_space

    def action_space(self, agent):
        return Player.action_space

    def action_masks(self, agent):
        return legal_options(self.players[agent].at)

    def reset(self, seed=None, options=None):
        for seat, player in enumerate(self.players.values()):
            player.reset(seed=None if seed is None else seed + seat)
        self.t = 0
        self.agents = self._present()
        return self._by_field({agent: self.players[agent].show() for agent in self.agents})

    def step(self, actions):
        results = {agent: self.players[agent].step(actions[agent]) for agent in self.agents}
        self.t += 1
        self.agents = self._present()
        for agent in self.agents:
            if agent not in results:
                observation, info = self.players[agent].show()
                results[agent] = observation, 0.0, False, False, info
        return self._by_field(results)

    def _present(self):
        return [agent for agent, steps in AGENT_STEPS.items() if self.t in steps]

    @staticmethod
    def _by_field(results):
        return tuple(dict(zip(results, field, strict=True)) for field in zip(*results.values(), strict=True))


class Turns(AECEnv):
    """Four players. The first moves twice in a row, and half of each reward comes only with the game's next move."""

    possible_agents = ["north", "east", "south", "west"]
    metadata = {}

    def __init__(self):
        self.players = {agent: Masked(seat) for seat, agent in enumerate(self.possible_agents)}

    def observation_space(self, agent):
        return Player.observation_space

    def action_space(self, agent):
        return Player.action_space

    def observe(self, agent):
        return self.players[agent].show()[0]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.infos = {}
        for seat, (agent, player) in enumerate(self.players.items()):
            _, self.infos[agent] = player.reset(seed=None if seed is None else seed + seat)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.order = itertools.cycle(["north", *self.possible_agents])
        self.agent_selection = next(self.order)
        self.owed = {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        _, reward, terminated, truncated, self.infos[agent] = self.players[agent].step(action)
        self.terminations[agent] = terminated
        self.truncations[agent] = truncated
        playing = [other for other in self.agents if not (self.terminations[other] or self.truncations[other])]
        if playing:
            self.agent_selection = next(other for other in self.order if other in playing)

        self._cumulative_rewards[agent] = 0.0
        self.rewards = dict.fromkeys(self.agents, 0.0) | self.owed
        can_wait = agent in playing and self.agent_selection != agent
        self.owed = {agent: reward / 2} if can_wait else {}
        self.rewards[agent] += reward - sum(self.owed.values())
        self._accumulate_rewards()
        self._deads_step_first()


def opponent(observation, mask):
    _opponents_steps.add(Identity(*map(int, observation)))
    return 1 + mask.argmax()
