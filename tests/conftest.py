import logging
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, caplog):
    for name in [name for name in os.environ if name.startswith("IMPALA_") and not name.startswith("IMPALA_TEST")]:
        monkeypatch.delenv(name)
    caplog.set_level(logging.INFO, "impala")
