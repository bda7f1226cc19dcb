import pytest

from impala.system import timeouts


@pytest.fixture(autouse=True)
def no_reports_by_the_clock(monkeypatch):
    """So that a run's rows are the same on any machine."""
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1e9)
