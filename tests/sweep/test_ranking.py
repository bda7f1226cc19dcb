"""Settings are ranked within each env."""

import pytest

from impala.sweep.ranking import find_env_keys, overall_winner, rank
from impala.sweep.space import Dimension
from impala.sweep.state import Trial


def point(env, rate, *scores, status="finished"):
    settings = {"env": env, "optim.lr": rate}
    return [Trial(run="", settings=settings, seed=0, point=0, score=score, status=status) for score in scores]


def rates(ranking):
    return [trials[0].settings["optim.lr"] for trials in ranking.points]


def test_one_lucky_seed_in_four_does_not_win():
    (ranking,) = rank([point("A", 1, 1, 1, 1, 100), point("A", 2, 2, 2, 2, 2)], [])
    assert rates(ranking) == [2, 1]


def test_points_are_ranked_by_their_scores_and_those_that_did_not_finish_come_last():
    points = [point("A", 1, None, status="failed"), point("A", 2, 99, status="pruned")]
    points += [point("A", 3, 0, 10), point("A", 4, 6, 6)]
    (ranking,) = rank(points, [])
    assert rates(ranking) == [4, 3, 2, 1]
    assert overall_winner([ranking]) is points[3]
    assert overall_winner(rank(points[:1], [])) is None


def test_an_env_with_large_scores_does_not_decide_for_the_others():
    scores = {"Large": [900, 800, 100], "Small": [1, 3, 2], "Negative": [-30, -10, -20]}
    points = [point(env, rate, score) for env, own in scores.items() for rate, score in enumerate(own)]
    rankings = rank(points, ["env"])
    assert [ranking.env["env"] for ranking in rankings] == ["Large", "Small", "Negative"]
    assert [rates(ranking) for ranking in rankings] == [[0, 1, 2], [1, 2, 0], [1, 2, 0]]
    assert overall_winner(rankings)[0].settings == {"env": "Large", "optim.lr": 1}


def test_opponents_are_compared_only_if_their_scores_are_against_the_same_reference():
    assert find_env_keys([Dimension("opponent", ["pool", "self", "random"], False)], False) == []
    assert find_env_keys([Dimension("opponent", ["pool", "runs/strong"], False)], False) == ["opponent"]


@pytest.mark.parametrize(
    ("lists", "ranges", "draws_from_ranges", "expected"),
    [
        (["env"], [], False, ["env"]),
        (["env", "env_args.size"], [], False, ["env"]),
        (["env_args.size"], [], False, []),
        (["env_wrapper", "atari.mode", "atari.screen_size"], [], False, ["env_wrapper", "atari.mode"]),
        (["env_args.size"], ["optim.lr"], True, ["env_args.size"]),
        (["algo"], ["env_args.size"], False, ["env_args.size"]),
        (["algo"], ["env_args.size"], True, []),
    ],
)
def test_what_may_change_the_rewards_counts_as_another_env(lists, ranges, draws_from_ranges, expected):
    space = [Dimension(key, [1, 2], key in ranges) for key in lists + ranges]
    assert find_env_keys(space, draws_from_ranges) == expected
