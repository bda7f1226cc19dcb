import faulthandler
import gc
import logging
import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import settings

from impala.cli import main
from impala.system import redaction
from impala.system.processes import STOP_SIGNALS

gc.set_threshold(50_000)  # Otherwise the collector takes a tenth of the time, on what has been imported.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()  # Asked before any test hides the GPU, because CUDA reads its variables once.
LONGEST_FIRST = ("native/", "learner/test_fake_gpu.py", "end_to_end/", "learning/", "metrics/", "policy/")


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that no core is idle at the end while one of them runs."""

    def place(item):
        for index, path in enumerate(LONGEST_FIRST):
            if item.nodeid.startswith(f"tests/{path}"):
                return index
        return len(LONGEST_FIRST)

    items.sort(key=place)


def pytest_sessionstart(session):
    """Have each xdist worker write its stacks to a file if it crashes."""
    worker = getattr(session.config, "workerinput", None)
    if worker:
        stacks = session.config.cache.mkdir("crashes") / worker["workerid"]
        faulthandler.enable(stacks.open("w"))


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    """Put a crashed worker's stacks in the test's report."""
    stacks = report.node.config.cache.mkdir("crashes") / report.node.gateway.id
    report.longrepr += f"\n{stacks.read_text()}"


@pytest.fixture(autouse=True)
def a_gpu_only_where_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not HAS_GPU and os.environ.get("IMPALA_TEST_DEVICE") != "cpu":
        pytest.skip("there is no CUDA GPU here, so the GPU path is not checked")


@pytest.fixture(scope="session")
def config_home(tmp_path_factory):
    return tmp_path_factory.mktemp("config-home")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, caplog, config_home):
    for name in list(os.environ):
        if name.startswith("IMPALA_") and not name.startswith("IMPALA_TEST"):
            monkeypatch.delenv(name)
    # A learner creates its user's token file here, and tests must neither read nor write the real one.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(config_home))
    monkeypatch.setattr(redaction, "_patterns", {})  # One test's secrets must not be hidden in another's messages.
    caplog.set_level(logging.INFO, "impala")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command in this process, and return its exit code and what it wrote."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return code, out, err

    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    with mock.patch.dict(os.environ):  # A command may set variables, which later tests' processes would inherit.
        yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
