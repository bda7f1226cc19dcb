import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.config.test_secrets import LOCKED, SECRET, files_with_the_secret


def command_lines(process):
    lines = []
    for member in [process, *process.children(recursive=True)]:
        lines.append(" ".join(member.cmdline()))
    return lines


def test_a_secret_reaches_a_fleet_and_shows_in_no_process_file_or_log(tmp_path):
    command = [sys.executable, "-m", "impala", "train", "--actors", "1", "--run", tmp_path, "--env", LOCKED]
    command += ["--env-arg", f"api_key={SECRET}", "--frames", "1B", "--max-time", "2m", "--checkpoint-every", "1"]
    root = Path(__file__).parents[2]
    with psutil.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as train:
        try:
            wait_for_an_episode(train, tmp_path)
            seen = command_lines(train)
        finally:
            train.terminate()
        log, _ = train.communicate()

    assert len(seen) > 2
    assert SECRET not in f"{seen} {log}"
    assert files_with_the_secret(tmp_path) == []


def wait_for_an_episode(train, run):
    """The env can only be built with the secret, so an episode shows that an actor has it."""
    episodes = run / "episodes.jsonl"
    while not (episodes.exists() and episodes.stat().st_size):
        assert train.poll() is None, train.stdout.read()
        time.sleep(0.1)
