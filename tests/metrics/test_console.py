import time

import pytest

from impala.config.schema import Config
from impala.metrics.console import Display, trend
from impala.stats import Progress, Status
from impala.system import timeouts


def test_before_the_first_batch_the_display_shows_the_steps_that_have_been_played(monkeypatch, caplog):
    monkeypatch.setattr(timeouts, "PLAIN_LINE_EVERY", 0)
    status = Status(time=0, state="running", frames=0, frames_per_second=0, lag=None, score=None, steps_played=340)
    Display(Config(), time.monotonic()).show(status, Progress(seconds=70))
    assert "340 steps played" in caplog.text


@pytest.mark.parametrize(
    ("score", "shown"),
    [(-20.314, "-20.31"), (10_483.2, "10483"), (9_999.7, "10000"), (-1_234_567.8, "-1234568"), (1e30, "1e+30")],
)
def test_a_large_score_is_written_out(monkeypatch, caplog, score, shown):
    monkeypatch.setattr(timeouts, "PLAIN_LINE_EVERY", 0)
    status = Status(time=0, state="running", frames=0, frames_per_second=0, lag=None, score=score, steps_played=340)
    Display(Config(), time.monotonic()).show(status, Progress(seconds=70))
    assert f"score {shown} " in caplog.text


def test_a_trend_fits_a_line_and_ends_with_the_latest_score():
    assert trend([0, 7, 3]) == "▁█▄"
    long_trend = trend([*[0] * 500, 1])
    assert len(long_trend) <= 40
    assert long_trend.endswith("▁█")
