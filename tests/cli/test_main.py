import subprocess
import sys
from importlib import metadata

import pytest

from tests.builders import toy


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["trian"], "did you mean train"),
        (["train", "--frams", "5"], "did you mean --frames"),
        (["train", "--optim.max_grad_nrm=5"], "did you mean --optim.max-grad-norm"),
        (["train", "--env", "CartPole-v1", "--loss.discont", "0.9"], "did you mean loss.discount"),
        (["status", "run", "--loss.discount", "0.9"], "unknown argument '--loss.discount'"),
        (["train", "--preset", "nope"], "paper"),
        (["train", "--config", "missing.toml"], "missing.toml"),
        (["train", "--actors", "0"], "auto or from 1"),
        (["train", "--env-arg", "x"], "KEY=VALUE"),
        (["train", "--env-arg", "frameskip=2"], "--atari"),
        (["train", "--env", "CartPole-v1", "--env-arg", "colour=1"], "colour"),
        (["train", "--env", "CartPole-v1", "--model.torso", "deep"], "needs images"),
        (["train", "--env", "CartPole-v1", "--run", "/dev/null/x"], "cannot use"),
        (["train", "--env", "Pendulum-v1", "--algo", "sarsa"], "use --algo impala, "),
        (["train", "--env", "no_such_module:make"], "cannot import"),
        (["train", "--env", toy("Countr")], "did you mean Counter"),
        (["train", "--env", toy("not_an_env")], "gymnasium.Env"),
        (["train", "--fleet.unroll", "4096", "--fleet.envs", "99"], "limit"),
        (["learner", "--listen", "localhost:99999"], "65535"),
        (["actor", "--connect", "47000"], "HOST:PORT"),
        (["train", "--env", toy("Faulty"), "--env-arg", "fault=dependency"], "not installed here"),
        (["train", "--env", "CartPole-v1", "--run", "x" * 300], "cannot use"),
        (["status", "~nobody-at-all/run"], "status.json"),
        (["status", "nowhere"], "status.json"),
    ],
)
def test_a_mistake_exits_2_with_one_line(cli, arguments, hint):
    code, _, err = cli(*arguments)
    assert code == 2
    assert hint in err
    assert len(err.splitlines()) == 1


def test_the_version_is_that_of_the_installed_package(cli):
    assert cli("--version") == (0, f"impala {metadata.version('impala-rl')}\n", "")


def test_native_windows_is_told_in_one_line_to_use_wsl():
    script = """
import argparse, runpy, signal, sys
sys.platform = "win32"
del signal.SIGHUP
sys.modules.update(fcntl=None, resource=None)
runpy.run_module("impala")
"""
    done = subprocess.run([sys.executable, "-c", script, "train"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "WSL" in done.stderr
    assert len(done.stderr.splitlines()) == 1
