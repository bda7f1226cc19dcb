"""Runs `fake_gpu_cases.py` apart from the other tests, since a process that has held fake tensors can crash later."""

import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("fake_gpu_cases.py")


def test_an_update_is_fit_for_a_gpu():
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", CASES]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    if "skipped" in result.stdout.splitlines()[-1]:
        pytest.skip(result.stdout)
