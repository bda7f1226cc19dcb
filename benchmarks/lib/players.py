"""Reference players for PettingZoo's board games, and a game whose equilibrium is known.

The players draw evenly from their best moves, so that they test a policy on many lines.
"""

import random
from functools import cache

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def _best_of(values: dict[int, int]) -> int:
    highest = max(values.values())
    return random.choice([move for move, value in values.items() if value == highest])


def perfect_tictactoe(observation: dict) -> int:
    """Play by minimax."""
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., plane]).tolist()) for plane in (0, 1))
    return _best_of(_move_values(own, other))


@cache
def _move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    values = {}
    for square in sorted(set(range(9)) - own - other):
        after = own | {square}
        if any(after.issuperset(line) for line in _LINES):
            values[square] = 1
        else:
            values[square] = -max(_move_values(other, after).values(), default=0)
    return values


def connect_four_two_ahead(observation: dict) -> int:
    """Look at its own move and the reply: win if it can, and otherwise avoid any move that lets the other side win."""
    planes = observation["observation"]
    board = (planes[..., 0] - planes[..., 1]).tolist()  # 1 for its own discs, and −1 for the other side's.
    values = {}
    for row, column in _drops(board):
        if _makes_four(board, row, column, 1):
            values[column] = 1
            continue
        board[row][column] = 1
        values[column] = -any(_makes_four(board, *reply, -1) for reply in _drops(board))
        board[row][column] = 0
    return _best_of(values)


def _drops(board: list[list[int]]) -> list[tuple[int, int]]:
    """List the places where a disc can land. Row 0 is the top."""
    free = [sum(not row[column] for row in board) for column in range(7)]
    return [(count - 1, column) for column, count in enumerate(free) if count]


def _makes_four(board: list[list[int]], row: int, column: int, side: int) -> bool:
    def run(down: int, right: int) -> int:
        length = 0
        y = row + down
        x = column + right
        while 0 <= y < 6 and 0 <= x < 7 and board[y][x] == side:
            length += 1
            y += down
            x += right
        return length

    return any(run(down, right) + run(-down, -right) >= 3 for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)))


PAYOFFS = np.array([[0, -0.25, 0.5], [0.25, 0, -0.05], [-0.5, 0.05, 0]])
"""What the row's move wins from the column's, for rock, paper and scissors. The equilibrium is 1/16, 10/16 and 5/16."""


class BiasedRockPaperScissors(ParallelEnv):
    """One round, with the stakes of `PAYOFFS`."""

    possible_agents = ["left", "right"]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(1)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions: dict) -> tuple:
        payoff = PAYOFFS[actions["left"], actions["right"]]
        observations = dict.fromkeys(self.agents, 0)
        terminations = dict.fromkeys(self.agents, True)
        self.agents = []
        return observations, {"left": payoff, "right": -payoff}, terminations, {}, {}


def exploitability(probabilities: np.ndarray) -> float:
    """Return what the best reply wins from a strategy in a round. It is 0 only at the equilibrium."""
    return float((PAYOFFS @ probabilities).max())
