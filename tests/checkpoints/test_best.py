"""Which weights are kept as the best."""

import torch

from impala.checkpoints.best import Best, Estimate
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint
from impala.learner.interface import LearnerState, Roles
from impala.stats import Progress


def weights_of(update):
    return Checkpoint(None, None, Progress(updates=update), LearnerState({}, Roles()))


def offer(best, update, score, middle=None, margin=None):
    """Offer a training score, and return the update whose weights are then the best."""
    best.remember_version(update, age=0, live=lambda: weights_of(update))
    best.offer_estimate(
        Estimate(score, update if middle is None else middle, new_episodes=20, window=20, margin=margin)
    )
    return best.checkpoint().progress.updates


def test_a_score_is_credited_to_the_weights_in_the_middle_of_its_episodes(tmp_path):
    best = Best(RunFolder(tmp_path))
    for update in range(1, 6):
        offer(best, update, score=0)
    assert offer(best, 6, score=9, middle=2.2) == 2
    assert (best.record, best.measured_score) == (9, None)


def test_at_a_ceiling_the_best_is_of_the_longest_stretch_there(tmp_path):
    best = Best(RunFolder(tmp_path))
    scores = [9] * 6 + [5] + [9] * 4
    assert [offer(best, update, score) for update, score in enumerate(scores, 1)] == [1, 1, 3, 3, 5, 5, 5, 5, 5, 5, 5]


def test_with_a_margin_later_weights_win_a_near_tie_but_not_a_slow_decline(tmp_path):
    best = Best(RunFolder(tmp_path))
    scores = [10, 9.5, 9.1, 8.7, 8.3]
    assert [offer(best, update, score, margin=1) for update, score in enumerate(scores, 1)] == [1, 2, 3, 3, 3]


def test_a_measurement_replaces_an_estimate_so_that_later_weights_can_win(tmp_path):
    best = Best(RunFolder(tmp_path))
    offer(best, 1, score=1000)
    assert offer(best, 2, score=7) == 1

    best.offer_measured(best.checkpoint(), 5)
    assert best.measured_score == 5
    assert offer(best, 3, score=7) == 3
    assert best.measured_score is None


def test_going_back_forgets_a_best_whose_weights_had_diverged(tmp_path):
    best = Best(RunFolder(tmp_path))
    state = LearnerState({"weight": torch.tensor([torch.nan])}, Roles())
    best.remember_version(1, age=0, live=lambda: weights_of(1)._replace(state=state))
    best.offer_estimate(Estimate(1000, update=1, new_episodes=20, window=20))

    best.go_back()
    assert (best.record, best.checkpoint()) == (None, None)
    assert offer(best, 2, score=7) == 2

    best.go_back()
    assert best.record == 7


def test_measured_weights_come_back_if_the_estimate_that_displaced_them_was_luck(tmp_path):
    best = Best(RunFolder(tmp_path))
    best.offer_measured(weights_of(1), 50)
    assert offer(best, 2, score=900) == 2
    assert offer(best, 3, score=1000) == 3

    best.offer_measured(best.checkpoint(), 7)

    assert (best.checkpoint().progress.updates, best.measured_score) == (1, 50)
