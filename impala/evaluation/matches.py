"""The fixed opponent that a policy is evaluated against, and the tally of their games."""

import math
from collections.abc import Sequence

import torch

from impala.checkpoints.format import Checkpoint
from impala.config.schema import opponent_kind
from impala.envs.games import Games, Opponent
from impala.errors import UsageError
from impala.evaluation.episodes import EpisodeResult
from impala.nets.agent import Agent
from impala.opponents.players import FunctionOpponent, NetworkOpponent, build_opponent_agent
from impala.stats import FIXED, Tally

_Z_95 = 1.959964


def seat_reference(games: Games, checkpoint: Checkpoint, agent: Agent, greedy: bool, seed: int) -> None:
    """Give the other seats to the run's own opponent if that is fixed. Otherwise they go on playing at random."""
    opponent = _reference(games, checkpoint, agent, greedy, seed)
    if opponent is not None:
        games.play_against(lambda: opponent)


def _reference(games: Games, checkpoint: Checkpoint, agent: Agent, greedy: bool, seed: int) -> Opponent | None:
    config = checkpoint.config
    generator = torch.Generator().manual_seed(seed + 1)
    match opponent_kind(config.opponent):
        case "none":
            return NetworkOpponent(agent, config, games.width, None if greedy else generator, number=None)
        case "function":
            return FunctionOpponent(config.opponent, games.spec)
        case "run":
            pool = checkpoint.state.pool
            if pool is None or pool.members[0].architecture is None:
                raise UsageError(f"the checkpoint holds no copy of its opponent, {config.opponent}; use --against")
            # It always draws its actions, because two greedy policies would play the same few games over and over.
            network = build_opponent_agent(pool.members[0].architecture, games.spec)
            opponent = NetworkOpponent(network, config, games.width, generator, FIXED)
            opponent.become(pool.members[0])
            return opponent
    return None


def match_results(episodes: Sequence[EpisodeResult], agents: Sequence[str]) -> dict[str, object]:
    """Return the fields of an `Evaluation` that describe games. A game that was cut short counts as a draw."""
    games = [episode.game for episode in episodes if episode.game]
    wins = sum(game.outcome > 0 for game in games)
    losses = sum(game.outcome < 0 for game in games)
    seats = {}
    for seat, agent in enumerate(agents):
        outcomes = [game.outcome for game in games if game.seat == seat]
        seats[agent] = Tally(wins=outcomes.count(1), draws=outcomes.count(0), losses=outcomes.count(-1))
    return {
        "wins": wins,
        "draws": len(episodes) - wins - losses,
        "losses": losses,
        "win_rate": wins / len(episodes),
        "win_rate_interval": wilson_interval(wins, len(episodes)),
        "seats": seats,
    }


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a rate. Unlike a standard error, it holds at rates near 0 and 1 too."""
    middle = count + _Z_95**2 / 2
    reach = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4)
    scale = total + _Z_95**2
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)
