"""`impala sweep`, with real trials."""

import itertools
import signal
import tomllib
from pathlib import Path

import pytest

from tests.end_to_end.harness import FEW, living, until
from tests.sweep.formula import stored_trials as trials

SECRET = "a-secret-that-no-file-may-hold"
# A function outside the working directory, which only a user who names it lets run.
ENV = f"""
import gymnasium

def make(pay, api_key):
    if api_key != {SECRET[::-1]!r}[::-1] or pay < 0:
        raise ValueError(f"no env for {{api_key}}")
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: pay * reward)
"""


def start_sweep(python, tmp_path, *flags):
    library = tmp_path / "site-packages"
    library.mkdir(exist_ok=True)
    (library / "paying.py").write_text(ENV)
    shared = ["--env", "paying:make", "--env-arg", f"api_key={SECRET}", "--run", tmp_path / "my sweep", *FEW]
    return python("-m", "impala", "sweep", *shared, *flags, PYTHONPATH=str(library))


def files_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.extended
def test_a_killed_grid_repeats_no_finished_trial_and_ranks_those_that_did_not_fail(python, tmp_path):
    folder = tmp_path / "my sweep"
    flags = ["--frames", 600, "--vary", "env_args.pay=1.0,-1.0,100.0"]
    first = start_sweep(python, tmp_path, *flags)
    done, *_ = until(lambda: [trial for trial in trials(folder) if trial["status"] == "finished"])
    started = first.children(recursive=True)
    first.kill()
    until(lambda: not living(started))
    log = Path(f"{done['run']}.log").read_text()

    second = start_sweep(python, tmp_path, *flags)
    assert second.wait() == 0
    assert Path(f"{done['run']}.log").read_text() == log
    assert [trial["status"] for trial in trials(folder)] == ["finished", "failed", "finished"]
    assert "no env for <secret>" in trials(folder)[1]["error"]

    first_place = next(line for line in second.log.splitlines() if line.startswith("   1"))
    assert "env_args.pay=100.0" in first_place
    assert tomllib.loads((folder / "config.toml").read_text())["env_args"] == {"pay": 100.0, "api_key": "<secret>"}
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert SECRET not in first.log + second.log
    assert files_with_the_secret(folder) == []


@pytest.mark.extended
def test_an_interrupted_population_goes_on_and_its_members_take_each_others_weights(python, tmp_path):
    folder = tmp_path / "my sweep"
    flags = ["--frames", 1200, "--env-arg", "pay=1.0", "--vary", "optim.lr=1e-9,1e-3", "--method", "pbt"]
    first = start_sweep(python, tmp_path, *flags)
    until(lambda: any(len(trial["lineage"] or []) > 2 for trial in trials(folder)))
    assert not any(SECRET in " ".join(child.cmdline()) for child in first.children(recursive=True))
    first.send_signal(signal.SIGINT)
    assert first.wait() == 130

    assert start_sweep(python, tmp_path, *flags).wait() == 0
    copies = []
    for trial in trials(folder):
        last = trial["lineage"][-1]
        assert (trial["status"], last["run"]) == ("finished", trial["run"])
        assert last["frames"] >= 1200
        config = tomllib.loads(Path(trial["run"], "config.toml").read_text())
        assert config["optim"]["lr"] == last["settings"]["optim.lr"]
        copies += [pair for pair in itertools.pairwise(trial["lineage"]) if pair[0]["run"] != pair[1]["run"]]
    assert copies
    assert all(parent["settings"] != child["settings"] for parent, child in copies)
    assert any("is from outside this run" in log.read_text() for log in folder.glob("trials/*.log"))
    assert files_with_the_secret(folder) == []
    assert not list(folder.glob("trials/*.safetensors"))
