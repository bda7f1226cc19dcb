from itertools import pairwise

import pytest

from impala.checkpoints.save_timer import SaveTimer


def saves(update, save, interval=30, seconds=600):
    """List when each save began and ended, in a run whose updates and saves take so long."""
    timer = SaveTimer(interval, 0)
    now = 0
    spans = []
    while now < seconds:
        now += update
        if timer.is_due(now):
            spans.append((now, now + save))
            timer.saved(now, now + save)
            now += save
    return spans


@pytest.mark.parametrize(("update", "save"), [(0.5, 0.1), (7, 0.1), (0.5, 8), (11, 4)])
def test_a_kill_as_a_save_ends_loses_no_more_than_the_interval(update, save):
    assert max(end - before for (_, before), (_, end) in pairwise(saves(update, save))) <= 30


@pytest.mark.parametrize(("save", "least"), [(0.1, 26), (14, 15), (60, 15)])
def test_saves_do_not_crowd_out_training(save, least):
    assert min(began - before for (_, before), (began, _) in pairwise(saves(0.5, save))) >= least
