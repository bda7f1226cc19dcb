"""The learner's pool of opponents."""

import math
from collections import Counter

import numpy as np
import pytest

from impala.opponents import pool as pools
from impala.opponents.pool import Pool
from impala.stats import RANDOM, SELF, GameResult


def games(opponent, *outcomes):
    return [GameResult(0, opponent, outcome) for outcome in outcomes]


def test_a_full_pool_keeps_its_newest_member_and_spans_the_whole_run():
    pool = Pool()
    for frames in range(1, 1001):
        pool = pool.with_member(frames, b"weights")
    numbers = [member.number for member in pool.members]
    assert len(numbers) == 32
    assert numbers[-1] == 1000
    assert np.diff([0, *numbers]).max() <= 2 * 1000 / 32


@pytest.mark.parametrize(("size", "members"), [(30, 3), (500, 2)])
def test_a_pool_of_large_networks_has_fewer_members(monkeypatch, size, members):
    monkeypatch.setattr(pools, "MAX_BYTES", 100)
    pool = Pool()
    for frames in range(1, 10):
        pool = pool.with_member(frames, bytes(size))
    assert len(pool.members) == members


def test_members_that_win_are_met_most_and_beaten_ones_are_still_met():
    pool = Pool().with_member(1, b"w").with_member(2, b"w").with_member(3, b"w")
    pool = pool.with_results(games(1, 1) * 999 + games(2, 0) * 999 + games(3, -1) * 999)
    random = np.random.default_rng(0)
    drawn = Counter(pool.draw(random).number for _ in range(1000))
    assert drawn[3] > 3 * drawn[2] > 30 * drawn[1] > 0


def test_the_rating_is_on_the_elo_scale_and_builds_on_the_members_ratings():
    three_to_one = 400 * math.log10(3)
    pool = Pool()
    for _ in range(100):
        pool = pool.with_results(games(RANDOM, 1, 1, 1, -1) * 4 + games(SELF, 1) * 4)
    assert pool.rating == pytest.approx(three_to_one, abs=15)

    pool = pool.with_member(5, b"w")
    for _ in range(100):
        pool = pool.with_results(games(5, 1, 0) * 8)  # A draw is half a win.
    assert pool.rating == pytest.approx(2 * three_to_one, abs=25)
