import pytest

from impala.system.stopwatch import RecentShare


def test_a_share_follows_the_last_few_seconds():
    share = RecentShare()
    share.update(0, now=0)
    for second in range(1, 30):
        assert share.update(second / 4, now=second) == pytest.approx(0.25)
    for second in range(1, 15):
        share.update(29 / 4 + second, now=29 + second)
    assert share.value > 0.95
