"""Tiny PettingZoo games, and players for them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


def game(name):
    return f"{__name__}:{name}"


class TurnBased(AECEnv):
    """The bookkeeping that every turn-based game needs. A subclass has `start` and `move`."""

    possible_agents = ["a", "b"]
    metadata = {}

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.moves], np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.moves = 0
        self.start()

    def start(self):
        pass

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.moves += 1
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self.move(agent, action)
        self._accumulate_rewards()
        self._deads_step_first()

    def end(self, **rewards):
        self.rewards |= rewards
        self.terminations = dict.fromkeys(self.agents, True)


class Nim(TurnBased):
    """Take one to three of seven stones. Whoever takes the last wins, which the first player can force."""

    def __init__(self, render_mode=None):
        pass

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(8), action_mask=spaces.MultiBinary(3))

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": (np.arange(3) < self.stones).astype(np.int8)}

    def start(self):
        self.stones = 7

    def move(self, agent, action):
        assert action < self.stones
        self.stones -= action + 1
        if not self.stones:
            self.end(**{agent: 1, self.agent_selection: -1})

    def render(self):
        return np.full((16, 16, 3), 30 * self.stones, np.uint8)


def perfect_nim(observation):
    return max(1, observation["observation"] % 4) - 1


def takes_one(observation):
    return 0


def takes_three(observation):
    return 2


class Fold(TurnBased):
    """The first player gives up at once, so the second wins without a move."""

    def move(self, agent, action):
        self.end(a=-1, b=1)


class Knockout(TurnBased):
    """The first of three is out after one move, with nothing. Only later does the third win."""

    possible_agents = ["a", "b", "c"]

    def move(self, agent, action):
        self.terminations["a" if self.moves == 1 else agent] = self.moves == 1
        if self.moves == 5:
            self.end(c=1)


class Raffle(TurnBased):
    """Each of three players moves once, and whatever they do, each is equally likely to win."""

    possible_agents = ["a", "b", "c"]

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        super().reset()

    def move(self, agent, action):
        if self.moves == 3:
            self.end(**{self.agents[self.random.integers(3)]: 1})


class Monologue(TurnBased):
    """The second player keeps the turn for ever."""

    def move(self, agent, action):
        self.agent_selection = "b"


class EmptyChair(Fold):
    possible_agents = ["a", "b", "absent"]

    def start(self):
        self.agents.remove("absent")
        for by_agent in (self.rewards, self.terminations):
            del by_agent["absent"]


class Choir(TurnBased):
    """Both players earn 1 if they choose alike."""

    def move(self, agent, action):
        if agent == "a":
            self.note = action
        else:
            self.end(a=int(action == self.note), b=int(action == self.note))


class TwoChoices(Choir):
    """A move has two choices, and the second may not be its last option."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 3])

    def start(self):
        self.infos = {agent: {"action_mask": np.array([1, 1, 1, 1, 0], np.int8)} for agent in self.agents}

    def move(self, agent, action):
        super().move(agent, tuple(action))


class Ledger(TurnBased):
    """Each player moves three times, and every move is kept."""

    def start(self):
        self.history = []

    def move(self, agent, action):
        self.history.append((agent, action))
        self.rewards[agent] = action / 2
        if self.moves == 6:
            self.end()


class Higher(ParallelEnv):
    """Both choose a number at once, and the higher one wins."""

    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        lead = int(np.sign(actions["a"] - actions["b"]))
        everyone = self.agents
        self.agents = []
        return dict.fromkeys(everyone, 0), {"a": lead, "b": -lead}, dict.fromkeys(everyone, True), {}, {}
