"""The ways of training: one column of the matrix each."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import tomli_w

from impala.checkpoints.format import Checkpoint, load_checkpoint
from impala.config.defaults import merge
from tests import forks
from tests.builders import lines
from tests.matrix import spy
from tests.matrix.kinds import UNROLL, Kind
from tests.matrix.scripted import JOURNAL_VARIABLE, read_journal

ROOT = Path(__file__).parents[2]
PATIENCE = 90  # Seconds for a run that takes about one.
DELIVERIES = 4  # A start trains on the frames of this many full ones, which takes a few updates.

FLAGS = {
    "serial": ["--serial"],
    "resume": ["--serial", "--eval.every", "0.001", "--eval.episodes", "4"],
    "fleet": ["--actors", "2"],
    "two-learners": ["--actors", "2", "--learners", "2"],
}


class Start(NamedTuple):
    """What happened in one start of a run."""

    kind: Kind
    run: Path
    played: dict  # The envs' journal.
    learners: list[list[spy.Update]]
    checkpoint: Checkpoint
    summary: dict
    episodes: list[dict]  # The lines that it added to episodes.jsonl.
    earlier: "Start | None"  # The start that it resumed.

    @property
    def updates(self):
        """Those in which a learner had something to train on."""
        return [update for updates in self.learners for update in updates if update.minibatches]


def settings_for(kind):
    """With one pass and no replay, each step is trained on once. In fp32, actors compute what the learner does."""
    common = {
        "env": ",".join(kind.tasks),
        "log_info": ["player", "episode"],
        "model": {"precision": "fp32", "width": 16, "normalize_input": True, "center_features": True},
        "optim": {"passes": 1, "segment": 8, "minibatch": UNROLL * kind.columns, "lr": 0.01},
        "fleet": {"envs": kind.columns, "batch": 2 * kind.columns, "unroll": UNROLL, "weights": "fp32"},
    }
    return merge(common, kind.settings)


def train(kind, path, folder, earlier=None):
    """Run `impala train` in a process of its own, and return its exit code and what it wrote."""
    if not forks.FORKS_CHILDREN:
        pytest.skip("the spy reaches a command's children only where they are forks, which needs Linux")
    journal = folder / "journal"
    journal.mkdir()
    frames = DELIVERIES * UNROLL * kind.columns
    flags = ["--run", str(folder / "run"), "--trust", *FLAGS[path]]
    if earlier:
        shutil.copytree(earlier.run, folder / "run")
        # The serial numbers go on, so that no identity repeats in the run's logs.
        shutil.copy(earlier.run.parent / "journal/serial-numbers", journal)
        frames += earlier.summary["frames"]
    else:
        (folder / "settings.toml").write_text(tomli_w.dumps(settings_for(kind)))
        flags += ["--config", str(folder / "settings.toml")]

    command = ["train", "--frames", str(frames), *flags]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("IMPALA_")}
    variables |= {JOURNAL_VARIABLE: str(journal), "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    process = forks.start(command, folder / "log", Path.cwd(), variables, prepare=spy.install)
    process.join(PATIENCE)
    process.kill()
    process.join()
    return process.exitcode, (folder / "log").read_text()


def read_start(kind, folder, earlier):
    run = folder / "run"
    earlier_episodes = len(earlier.episodes) if earlier else 0
    return Start(
        kind=kind,
        run=run,
        played=read_journal(folder / "journal"),
        learners=spy.read_updates(folder / "journal"),
        checkpoint=load_checkpoint(run, trust=True),
        summary=json.loads((run / "summary.json").read_text()),
        episodes=lines(run / "episodes.jsonl")[earlier_episodes:],
        earlier=earlier,
    )
