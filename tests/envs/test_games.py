"""Games in which the policy takes one seat."""

import math
from collections import Counter

import numpy as np
import pytest

from impala.episode_info import read_episode
from impala.errors import UsageError
from impala.stats import RANDOM, GameResult
from tests.envs.builders import envs_of, spec_of
from tests.games import game


def finished_games(envs, count, action=0):
    """Play one action in a single column, and return that many episodes."""
    episodes = []
    score = 0
    length = 0
    step = envs.reset()
    while len(episodes) < count:
        step = envs.step(np.array([action]))
        score += step.reward[0]
        length += not step.first[0]
        if step.last[0]:
            episodes.append(read_episode(envs.spec, score, length, step.info[0].tolist()))
            score = 0
            length = 0
    return episodes


def test_a_game_that_ends_before_the_policys_first_move_still_counts():
    as_first, as_second = finished_games(envs_of(game("Fold")), 2)
    assert (as_first.score, as_first.game) == (-1, GameResult(0, RANDOM, -1))
    assert (as_second.score, as_second.game) == (1, GameResult(1, RANDOM, 1))


def test_a_player_that_is_out_early_has_lost_to_the_later_winner():
    episodes = finished_games(envs_of(game("Knockout")), 3)
    assert [(episode.score, episode.length, episode.game.outcome) for episode in episodes] == [
        (0, 1, -1),
        (0, 2, -1),
        (1, 2, 1),
    ]


def test_a_seat_that_is_not_in_the_game_is_passed_over():
    assert [episode.game.seat for episode in finished_games(envs_of(game("EmptyChair")), 4)] == [0, 1, 0, 1]


def test_a_game_whose_turn_never_comes_back_is_cut_short(monkeypatch):
    monkeypatch.setattr("impala.envs.games.MAX_MOVES_OF_OTHERS", 20)
    envs = envs_of(game("Monologue"))
    envs.reset()
    step = envs.step(np.array([0]))
    assert (step.last[0], step.terminal[0]) == (True, False)


def test_random_play_takes_each_option_equally_often_in_a_parallel_game():
    outcomes = Counter(
        e.game.outcome for e in finished_games(envs_of(game("Higher"), opponent="random"), 600, action=1)
    )
    assert outcomes == pytest.approx({-1: 200, 0: 200, 1: 200}, abs=40)


def test_a_parallel_game_has_a_column_for_each_agent_unless_it_has_an_opponent():
    assert spec_of(game("Higher")).group == 2
    assert spec_of(game("Higher"), opponent="self").group == 1


def test_a_game_cannot_be_one_of_several_tasks():
    with pytest.raises(UsageError, match="one of several tasks"):
        spec_of(f"{game('Fold')},{game('Choir')}")


@pytest.mark.parametrize("result", [(2, 0, 1), (-1, 0, 1), (math.nan, 0, 1), (math.inf, 0, 1), (0, 0, 7)])
def test_an_impossible_result_from_an_actor_is_left_out(result):
    assert read_episode(spec_of(game("Fold")), 1.0, 1, [math.nan, *result]).game is None
