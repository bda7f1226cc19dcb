import pytest

from impala.sweep import scheduler


@pytest.fixture(autouse=True)
def no_pause_between_polls(monkeypatch):
    monkeypatch.setattr(scheduler, "_POLL_SECONDS", 0)
