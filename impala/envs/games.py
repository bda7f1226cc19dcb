"""PettingZoo games in which the policy takes one seat, and opponents take the others.

Each column has a game of its own, and each of its rows is a turn of that seat. The opponents move within `step`, so to
the actor a game is a plain env, however many players it has and in whatever order they move.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.actions import ActionMap
from impala.envs.base import EnvBatch, close, metadata
from impala.envs.masks import find_mask, mask_source
from impala.envs.step_buffer import StepBuffer, read_reward
from impala.envs.turns import Turn, Turns, play_turns
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.stats import RANDOM, GameResult
from impala.unroll import Step

MAX_MOVES_OF_OTHERS = 10_000
"""A game is cut short once the other seats have made this many moves in a row."""


class Seat:
    """An agent in one game."""

    def __init__(self, env: Any, turn: Turn) -> None:
        self.observation_space = env.observation_space(turn.agent)
        self.action_space = env.action_space(turn.agent)
        self.turn = turn  # Its latest.
        self.score = 0.0
        self.memory: Any = None  # For its player to keep anything in, from one turn to the next.


class Opponent(Protocol):
    number: int | None  # What its games are logged under. With None it is a partner, and games have no winner.

    def act(self, seats: Sequence[Seat]) -> list[Any]:
        """Return an action, as the env takes it, for the latest turn of each seat."""


class RandomOpponent:
    """Takes each legal option equally often, and draws continuous values evenly from between their bounds."""

    number: int | None = RANDOM

    def __init__(self, spec: EnvSpec, seed: int) -> None:
        self._spec = spec
        self._random = np.random.default_rng(seed)
        self._actions: ActionMap | None = None

    def act(self, seats: Sequence[Seat]) -> list[Any]:
        if self._actions is None:
            self._actions = ActionMap(self._spec, seats[0].action_space)
        sizes = self._spec.actions.discrete
        draws = self._random.random((len(seats), sum(sizes)))
        for row, seat in enumerate(seats):
            mask = find_mask(seat.turn.observation, seat.turn.info) if sizes else None
            if mask is not None:
                draws[row] += self._actions.read_mask(mask)[0]

        ends = np.cumsum(sizes, dtype=int)
        entries = [draws[:, end - size : end].argmax(1) for size, end in zip(sizes, ends, strict=True)]
        entries += list(self._random.uniform(-1, 1, (self._spec.actions.continuous, len(seats))))
        return self._actions.to_env(np.stack(entries, 1).reshape(len(seats), *self._spec.actions.shape))


class _Game:
    """One game from its reset to its end. It waits either for an opponent's move, or for the policy."""

    def __init__(self, env: Any, env_name: str, turns: Turns, own_agent: Any, opponent: Opponent) -> None:
        self.own_agent = own_agent
        self.opponent = opponent
        self.seats: dict[Any, Seat] = {}
        self.mover: Seat | None = None  # It is None once the game is over.
        self.reward = 0.0  # What the policy's seat has received and no row has shown yet.
        self.is_cut_short = False
        self._env = env
        self._env_name = env_name
        self._turns = turns
        self._moves_of_others = 0
        self.play(None)

    @property
    def awaits_opponent(self) -> bool:
        return self.mover is not None and self.mover.turn.agent != self.own_agent

    def play(self, action: Any) -> None:
        """Make the mover's move, and go on to the next turn that needs one."""
        self._moves_of_others = self._moves_of_others + 1 if self.awaits_opponent else 0
        self.mover = None
        if self._moves_of_others > MAX_MOVES_OF_OTHERS:
            self.is_cut_short = True
            return
        while self.mover is None:
            try:
                turn = self._turns.send(action)
            except StopIteration:
                return
            action = None
            seat = self._take(turn)
            if not turn.is_last:
                self.mover = seat

    def outcome(self) -> int:
        """Return −1 if another seat has scored more than the policy's, 0 if all have scored alike, and otherwise 1."""
        own_score = self.seats[self.own_agent].score
        leads = [round(own_score - seat.score, 9) for seat in self.seats.values()]
        if min(leads) < 0:
            return -1
        return int(max(leads) > 0)

    def _take(self, turn: Turn) -> Seat:
        if turn.agent not in self.seats:
            self.seats[turn.agent] = Seat(self._env, turn)
        seat = self.seats[turn.agent]
        seat.turn = turn
        reward = read_reward(turn.reward, self._env_name)
        seat.score += reward
        if turn.agent == self.own_agent:
            self.reward += reward
        return seat


class Games(EnvBatch):
    """A column for each env. The policy takes the seats in turn, in the order of the spec's `agents`."""

    def __init__(self, envs: Sequence[Any], config: Config, spec: EnvSpec, seeds: Sequence[int]) -> None:
        self.spec = spec
        self.env_of_column = np.arange(len(envs))
        self.frames_per_second = metadata(envs[0]).get("render_fps")
        self._envs = envs
        self._env_name = config.env
        self._seeds: list[int | None] = list(seeds)
        self._agents = sorted(envs[0].possible_agents, key=lambda agent: spec.agents.index(str(agent)))
        spaces = envs[0].observation_space(self._agents[0]), envs[0].action_space(self._agents[0])
        self._buffer = StepBuffer(config, spec, *spaces, len(envs))
        self._games: dict[int, _Game] = {}  # By column, until their last row has been shown.
        self._next_seats = list(range(len(envs)))

        random_opponent = RandomOpponent(spec, seeds[0])
        self._choose_opponent: Callable[[], Opponent | None] = lambda: random_opponent
        self._on_first_envs_move: Callable[[], None] = _do_nothing

    def play_against(self, choose: Callable[[], Opponent | None]) -> None:
        """Call `choose` for each new game, instead of playing against random moves. With None, the column idles."""
        self._choose_opponent = choose

    def watch(self, on_move: Callable[[], None]) -> None:
        """Call `on_move` for every position of the first env, because one `step` passes through several."""
        self._on_first_envs_move = on_move

    def opponents_at_play(self) -> set[Opponent]:
        return {game.opponent for game in self._games.values()}

    def result_as_draw(self, column: int) -> GameResult:
        """Return the result of a game that is still going on, for a caller that stops it here."""
        game = self._games[column]
        return GameResult(self._agents.index(game.own_agent), game.opponent.number, 0)

    def reset(self) -> Step:
        self._games.clear()
        return self._advance()

    def step(self, action: NDArray[Any]) -> Step:
        actions = self._buffer.actions.to_env(action)
        for column, game in self._games.items():
            if game.mover is not None:
                game.play(actions[column])
        return self._advance()

    def render(self) -> Any:
        return self._envs[0].render()

    def has_seen_mask(self) -> bool:
        return self._buffer.has_seen_mask or callable(mask_source(self._envs[0]))

    def close(self) -> None:
        for env in self._envs:
            close(env)

    def _advance(self) -> Step:
        """Start a game in each free column, and play every game on to the policy's next turn."""
        free = [column for column in range(self.width) if column not in self._games]
        starting = free
        while True:
            for column in starting:
                self._start(column)
            self._let_opponents_move()
            # A game need not have all of the possible agents. If it never had the policy's, the next seat is tried.
            starting = [column for column, game in self._games.items() if game.own_agent not in game.seats]
            if not starting:
                break

        self._buffer.set_all_idle()
        for column, game in list(self._games.items()):
            self._show(column, game, is_first=column in free)
        return self._buffer.checked()

    def _start(self, column: int) -> None:
        self._games.pop(column, None)
        opponent = self._choose_opponent()
        if opponent is None:
            return
        env = self._envs[column]
        on_move = self._on_first_envs_move if column == 0 else _do_nothing
        turns = play_turns(env, self._env_name, self._seeds[column], on_move)
        self._seeds[column] = None
        for agent in env.agents:
            if agent not in self._agents:
                raise UsageError(f"{agent} is in a game of {self._env_name}, but not among its `possible_agents`")
        own_agent = self._agents[self._next_seats[column] % len(self._agents)]
        self._next_seats[column] += 1
        self._games[column] = _Game(env, self._env_name, turns, own_agent, opponent)

    def _let_opponents_move(self) -> None:
        """Each opponent chooses its moves in all of its games at once."""
        waiting = list(self._games.values())
        while waiting:
            waiting = [game for game in waiting if game.awaits_opponent]
            by_opponent = defaultdict(list)
            for game in waiting:
                by_opponent[game.opponent].append(game)
            for opponent, games in by_opponent.items():
                actions = opponent.act([game.mover for game in games if game.mover is not None])
                for game, action in zip(games, actions, strict=True):
                    game.play(action)

    def _show(self, column: int, game: _Game, is_first: bool) -> None:
        buffer = self._buffer
        turn = game.seats[game.own_agent].turn
        is_over = game.mover is None
        buffer.step.real[column] = True
        if turn.observation is not None or not is_over:
            buffer.set_obs(column, turn.observation, turn.info)
        if is_first:
            # A game that has ended before the policy's first move gets this row too, so that its result counts.
            return

        buffer.step.first[column] = False
        truncated = turn.truncated or game.is_cut_short
        has_vanished = is_over and not truncated
        buffer.set_reward(column, game.reward, turn.terminated or has_vanished, truncated, turn.info)
        game.reward = 0.0
        if is_over:
            seat = self._agents.index(game.own_agent)
            buffer.set_result(column, GameResult(seat, game.opponent.number, game.outcome()))
            del self._games[column]


def _do_nothing() -> None:
    pass
